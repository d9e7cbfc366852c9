{
  "apiVersion": "v1",
  "kind": "Pod",
  "metadata": {
    "name": "haproxy",
    "namespace": "kube-system"
  },
  "spec": {
    "hostNetwork": true,
    "priorityClassName": "system-node-critical",
    "terminationGracePeriodSeconds": 1,
    "containers": [
      {
        "name": "haproxy",
        "imagePullPolicy": "IfNotPresent",
        "image": "docker.io/library/haproxy:3.2",
        "securityContext": {
          "runAsUser": 0
        },
        "command": [
          "haproxy",
          "-W",
          "-db",
          "-f",
          "/etc/kubexm/haproxy/haproxy.cfg"
        ],
        "volumeMounts": [
          {
            "name": "settings",
            "mountPath": "/etc/kubexm/haproxy",
            "readOnly": true
          }
        ]
      }
    ],
    "volumes": [
      {
        "name": "settings",
        "hostPath": {
          "path": "/etc/kubexm/haproxy",
          "type": "Directory"
        }
      }
    ]
  }
}
