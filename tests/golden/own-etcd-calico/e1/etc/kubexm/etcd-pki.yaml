{
  "apiVersion": "kubeadm.k8s.io/v1beta3",
  "kind": "InitConfiguration",
  "localAPIEndpoint": {
    "advertiseAddress": "192.0.2.11",
    "bindPort": 6443
  },
  "nodeRegistration": {
    "name": "e1",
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
  "apiVersion": "kubeadm.k8s.io/v1beta3",
  "kind": "ClusterConfiguration",
  "kubernetesVersion": "v1.30.3",
  "etcd": {
    "local": {
      "dataDir": "/var/lib/etcd"
    }
  }
}
