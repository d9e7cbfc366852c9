# Not upstream's: only the parts that kubexm edits.
apiVersion: apps/v1
kind: Deployment
metadata: {name: metrics-server, namespace: kube-system}
spec:
  template:
    metadata: {}
    spec: {containers: [{name: metrics-server, image: 'nginx:1', args: []}]}
