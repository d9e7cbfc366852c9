# Not upstream's: only the parts that kubexm edits.
{apiVersion: v1, kind: Namespace, metadata: {name: local-path-storage}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: local-path}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: provisioner, namespace: local-path-storage}
spec:
  template:
    spec: {containers: [{name: provisioner, image: 'nginx:1'}]}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: local-path-config, namespace: local-path-storage}
data:
  config.json: '{}'
  setup: mkdir
  helperPod.yaml: |
    kind: Pod
    spec: {containers: [{name: helper, image: busybox}]}
