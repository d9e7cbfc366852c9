kind: ConfigMap
metadata: {name: calico-config}
data: {calico_backend: bird, veth_mtu: "0"}
---
kind: DaemonSet
metadata: {name: calico-node}
spec:
  template:
    spec:
      initContainers: [{name: first, image: "quay.io/calico/cni:v1"}]
      containers:
      - name: calico-node
        image: quay.io/calico/node:v1
        env:
        - {name: IP, value: autodetect}
        - {name: CALICO_IPV4POOL_IPIP, value: Always}
        - {name: CALICO_IPV4POOL_VXLAN, value: Never}
        livenessProbe: {exec: {command: [probe, -felix-live, -bird-live]}}
        readinessProbe: {exec: {command: [probe, -felix-ready, -bird-ready]}}
