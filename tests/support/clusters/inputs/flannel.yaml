kind: ConfigMap
metadata: {name: kube-flannel-cfg}
data:
  net-conf.json: '{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}'
---
kind: DaemonSet
metadata: {name: kube-flannel-ds}
spec:
  template:
    spec:
      containers:
      - {name: kube-flannel, image: "ghcr.io/flannel-io/flannel:v1", args: [--ip-masq], env: []}
