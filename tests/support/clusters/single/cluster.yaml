apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
