# A cluster that runs an application on its first day. docs/how-to/first-app.md deploys one.
apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata:
  name: first-app
spec:
  global:
    user: root
  hosts:
    - {name: node1, address: 192.0.2.11, roles: [control-plane, worker]}
    - {name: node2, address: 192.0.2.12, roles: [worker]}
  addons:
    - local-path
    - metrics-server
    - {name: metallb, addresses: [192.0.2.240-192.0.2.250]}
    - {name: traefik, address: 192.0.2.240}
