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
  "clusterName": "golden",
  "controlPlaneEndpoint": "api.kubexm.internal:6443",
  "imageRepository": "registry.k8s.io",
  "networking": {
    "podSubnet": "10.244.0.0/16",
    "serviceSubnet": "10.96.0.0/16",
    "dnsDomain": "cluster.local"
  },
  "etcd": {
    "local": {
      "imageRepository": "registry.k8s.io",
      "imageTag": "3.5.30-0",
      "dataDir": "/data/etcd",
      "extraArgs": [
        {
          "name": "snapshot-count",
          "value": "5000"
        }
      ]
    }
  },
  "dns": {
    "imageRepository": "registry.k8s.io/coredns",
    "imageTag": "v1.12.1"
  },
  "apiServer": {
    "certSANs": [
      "127.0.0.1",
      "192.0.2.11",
      "192.0.2.12",
      "192.0.2.13",
      "api.kubexm.internal",
      "cp1",
      "cp2",
      "cp3",
      "localhost"
    ],
    "extraArgs": [
      {
        "name": "shutdown-delay-duration",
        "value": "5s"
      },
      {
        "name": "shutdown-send-retry-after",
        "value": "true"
      }
    ]
  },
  "controllerManager": {
    "extraArgs": [
      {
        "name": "node-cidr-mask-size",
        "value": "24"
      }
    ]
  },
  "scheduler": {}
}
---
{
  "apiVersion": "kubelet.config.k8s.io/v1beta1",
  "kind": "KubeletConfiguration",
  "cgroupDriver": "systemd",
  "resolvConf": "/etc/kubexm/resolv.conf"
}
---
{
  "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
  "kind": "KubeProxyConfiguration",
  "mode": "iptables"
}
