{
  "apiVersion": "v1",
  "kind": "Pod",
  "metadata": {
    "name": "kube-vip",
    "namespace": "kube-system"
  },
  "spec": {
    "hostNetwork": true,
    "priorityClassName": "system-node-critical",
    "terminationGracePeriodSeconds": 1,
    "hostAliases": [
      {
        "ip": "127.0.0.1",
        "hostnames": [
          "kubernetes"
        ]
      }
    ],
    "containers": [
      {
        "name": "kube-vip",
        "imagePullPolicy": "IfNotPresent",
        "image": "ghcr.io/kube-vip/kube-vip:v1.2.3",
        "args": [
          "manager"
        ],
        "env": [
          {
            "name": "address",
            "value": "192.0.2.100"
          },
          {
            "name": "port",
            "value": "6443"
          },
          {
            "name": "vip_interface",
            "value": "eth0"
          },
          {
            "name": "vip_arp",
            "value": "true"
          },
          {
            "name": "cp_enable",
            "value": "true"
          },
          {
            "name": "cp_namespace",
            "value": "kube-system"
          },
          {
            "name": "vip_leaderelection",
            "value": "true"
          },
          {
            "name": "vip_nodename",
            "value": "cp2"
          },
          {
            "name": "vip_subnet",
            "value": "32"
          }
        ],
        "securityContext": {
          "capabilities": {
            "add": [
              "NET_ADMIN",
              "NET_RAW"
            ]
          }
        },
        "volumeMounts": [
          {
            "name": "settings",
            "mountPath": "/etc/kubernetes/admin.conf",
            "readOnly": true
          }
        ]
      }
    ],
    "volumes": [
      {
        "name": "settings",
        "hostPath": {
          "path": "/etc/kubernetes/admin.conf",
          "type": "File"
        }
      }
    ]
  }
}
