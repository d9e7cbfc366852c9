apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
    - {name: w1, address: 192.0.2.12, roles: [worker]}
  controlPlaneEndpoint: {domain: api.example.com, externalDNS: true}
  kubernetes: {version: v1.31.4, dnsDomain: site.local, autoRenewCerts: false}
  etcd: {backupPeriod: 0}
  network: {plugin: none}
  security: {profile: none}
  system: {skipConfigureOS: true}
