apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
    - {name: cp2, address: 192.0.2.12, roles: [control-plane]}
    - {name: cp3, address: 192.0.2.13, roles: [control-plane, worker]}
    - {name: w1, address: 192.0.2.14, roles: [worker]}
    - {name: w2, address: 192.0.2.15, roles: [worker]}
  controlPlaneEndpoint: {port: 443}
  kubernetes: {autoRenewCerts: true, certificateValidity: 17520h, proxyMode: nftables}
  etcd: {port: 12379, peerPort: 12380, snapshotCount: 5000, backupPeriodHours: 2}
