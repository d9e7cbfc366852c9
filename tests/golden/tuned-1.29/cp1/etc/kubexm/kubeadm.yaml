{
  "apiVersion": "kubeadm.k8s.io/v1beta3",
  "kind": "InitConfiguration",
  "localAPIEndpoint": {
    "advertiseAddress": "192.0.2.11",
    "bindPort": 6443
  },
  "nodeRegistration": {
    "name": "cp1",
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
  "kubernetesVersion": "v1.29.4",
  "clusterName": "other",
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
        "https://192.0.2.11:2379"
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
      "*.example.com",
      "127.0.0.1",
      "192.0.2.11",
      "203.0.113.5",
      "api.kubexm.internal",
      "cp1",
      "localhost"
    ],
    "extraArgs": {
      "feature-gates": "RotateKubeletServerCertificate=true,A=true",
      "oidc-username-prefix": "$(a) 'b': #",
      "shutdown-delay-duration": "5s",
      "shutdown-send-retry-after": "true"
    }
  },
  "controllerManager": {
    "extraArgs": {
      "bind-address": "0.0.0.0",
      "feature-gates": "RotateKubeletServerCertificate=true",
      "node-cidr-mask-size": "25"
    }
  },
  "scheduler": {
    "extraArgs": {
      "feature-gates": "RotateKubeletServerCertificate=true",
      "secure-port": "10269"
    }
  }
}
---
{
  "apiVersion": "kubelet.config.k8s.io/v1beta1",
  "kind": "KubeletConfiguration",
  "cgroupDriver": "systemd",
  "resolvConf": "/etc/kubexm/resolv.conf",
  "maxPods": 100,
  "featureGates": {
    "RotateKubeletServerCertificate": true
  },
  "failSwapOn": false,
  "systemReserved": {
    "cpu": "100m"
  }
}
---
{
  "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
  "kind": "KubeProxyConfiguration",
  "mode": "ipvs",
  "featureGates": {
    "RotateKubeletServerCertificate": true
  },
  "iptables": {
    "masqueradeAll": true
  },
  "ipvs": {
    "strictARP": true
  }
}
