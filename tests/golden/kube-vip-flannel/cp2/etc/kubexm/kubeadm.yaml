{
  "apiVersion": "kubeadm.k8s.io/v1beta4",
  "kind": "InitConfiguration",
  "localAPIEndpoint": {
    "advertiseAddress": "192.0.2.12",
    "bindPort": 6443
  },
  "nodeRegistration": {
    "name": "cp2",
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
    "external": {
      "endpoints": [
        "https://192.0.2.11:2379",
        "https://192.0.2.12:2379",
        "https://192.0.2.13:2379"
      ],
      "caFile": "/etc/kubernetes/pki/etcd/ca.crt",
      "certFile": "/etc/kubernetes/pki/apiserver-etcd-client.crt",
      "keyFile": "/etc/kubernetes/pki/apiserver-etcd-client.key"
    }
  },
  "dns": {
    "imageRepository": "registry.k8s.io/coredns",
    "imageTag": "v1.12.1"
  },
  "apiServer": {
    "certSANs": [
      "127.0.0.1",
      "192.0.2.100",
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
