# Not upstream's: only the parts that kubexm edits.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: speaker, namespace: metallb-system}
spec:
  template:
    metadata: {}
    spec: {containers: [{name: speaker, image: 'nginx:1', args: []}]}
