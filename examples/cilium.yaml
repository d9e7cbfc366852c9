# A network plugin that kubexm does not know, installed as an addon. This file is checked and
# planned by the tests, but has never been run against a cluster.
apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata:
  name: cilium
spec:
  hosts:
    - {name: node1, address: 192.0.2.11, roles: [control-plane]}
    - {name: node2, address: 192.0.2.12, roles: [worker]}
    - {name: node3, address: 192.0.2.13, roles: [worker]}
  network:
    plugin: none
    kubePodsCIDR: 10.244.0.0/16
  addons:
    - name: cilium
      namespace: kube-system
      sources:
        chart:
          name: cilium
          repo: https://helm.cilium.io
          version: 1.18.2
          values:
            # The chart's own default is 10.0.0.0/8, whatever the cluster's range.
            - ipam.operator.clusterPoolIPv4PodCIDRList={10.244.0.0/16}
            # Nodes know the bundle's images by tag, and would try to pull one named by digest.
            - image.useDigest=false
            - operator.image.useDigest=false
            - envoy.enabled=false  # Envoy then runs inside the agent, from the same image
