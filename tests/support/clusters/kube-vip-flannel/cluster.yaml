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
  controlPlaneEndpoint: {internalLoadbalancer: kube-vip, address: 192.0.2.100}
  network: {plugin: flannel, flannel: {directRouting: true}}
