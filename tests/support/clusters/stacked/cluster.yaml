apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
    - {name: cp2, address: 192.0.2.12, roles: [control-plane]}
    - {name: cp3, address: 192.0.2.13, roles: [control-plane]}
    - {name: w1, address: 192.0.2.14, roles: [worker]}
  controlPlaneEndpoint: {internalLoadbalancer: haproxy}
  kubernetes: {autoRenewCerts: true}
  etcd: {type: kubeadm, dataDir: /data/etcd, snapshotCount: 5000, keepBackupNumber: 2}
