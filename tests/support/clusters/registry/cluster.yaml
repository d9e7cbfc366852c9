apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
    - {name: w1, address: 192.0.2.12, roles: [worker]}
  controlPlaneEndpoint: {internalLoadbalancer: haproxy}
  registry:
    privateRegistry: hub.example.com/k8s
    containerdDataDir: /data/containerd
    registryMirrors: ["https://mirror.example.com"]
    insecureRegistries: [old.example.com]
    auths:
      hub.example.com: {username: me, password: "made-up \"é\"", caFile: ../inputs/ca.txt}
      plain.example.com: {plainHTTP: true}
