apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
    - {name: cp2, address: 192.0.2.12, roles: [control-plane]}
    - {name: w1, address: 192.0.2.13, roles: [worker]}
  controlPlaneEndpoint: {address: 192.0.2.100, port: 8443}
  kubernetes: {autoRenewCerts: true, disableKubeProxy: true}
  etcd:
    type: external
    external:
      endpoints: ["https://192.0.2.101:2379"]
      caFile: ../inputs/ca.txt
      certFile: ../inputs/note.txt
      keyFile: ../inputs/note.txt
