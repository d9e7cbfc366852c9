# A whole cluster on the machine that runs kubexm, with no SSH. `create` changes this machine and
# needs root or sudo; look first with --dry-run. With no worker, the control plane takes workloads.
apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata:
  name: single
spec:
  hosts:
    - name: node1
      type: local  # its address is that of the default route, unless internalAddress names one
      roles: [control-plane]
