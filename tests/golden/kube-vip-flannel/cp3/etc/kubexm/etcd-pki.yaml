{
  "apiVersion": "kubeadm.k8s.io/v1beta4",
  "kind": "InitConfiguration",
  "localAPIEndpoint": {
    "advertiseAddress": "192.0.2.13",
    "bindPort": 6443
  },
  "nodeRegistration": {
    "name": "cp3",
    "criSocket": "unix:///run/containerd/containerd.sock",
    "taints": [
      {
        "key": "node-role.kubernetes.io/control-plane",
        "effect": "NoSchedule"
      }
    ],
    "imagePullPolicy": "Never"
  },
  "bootstrapTokens": [
    {
      "description": "made by kubexm",
      "ttl": "10m"
    }
  ]
}
---
{
  "apiVersion": "kubeadm.k8s.io/v1beta4",
  "kind": "ClusterConfiguration",
  "kubernetesVersion": "v1.34.3",
  "etcd": {
    "local": {
      "dataDir": "/var/lib/etcd"
    }
  }
}
