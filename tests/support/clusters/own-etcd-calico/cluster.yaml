apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: e1, address: 192.0.2.11, roles: [etcd]}
    - {name: e2, address: 192.0.2.12, roles: [etcd]}
    - {name: w1, address: 192.0.2.13, roles: [etcd, worker]}
    - {name: cp1, address: 192.0.2.14, roles: [control-plane]}
  kubernetes: {version: v1.30.3, autoRenewCerts: true}
  network: {plugin: calico, kubePodsCIDR: 10.50.0.0/16, calico: {vxlanMode: Always}}
