# A file in KubeKey's dialect. It keeps KubeKey's endpoint name, address ranges and network plugin
# wherever it leaves them out.
apiVersion: kubekey.kubesphere.io/v1alpha2
kind: Cluster
metadata:
  name: sample
spec:
  hosts:
  - {name: node1, address: 192.0.2.11, internalAddress: 198.51.100.11, user: ops}
  - {name: node2, address: 192.0.2.12, internalAddress: 198.51.100.12, user: ops}
  - {name: node3, address: 192.0.2.13, internalAddress: 198.51.100.13, user: ops}
  roleGroups:
    etcd:
    - node1
    control-plane:
    - node1
    worker:
    - node[1:3]
  controlPlaneEndpoint:
    domain: lb.kubesphere.local
    address: ""
    port: 6443
  kubernetes:
    version: v1.34.3
    clusterName: cluster.local
    autoRenewCerts: true
    containerManager: containerd
  etcd:
    type: kubekey
  network:
    plugin: calico
    kubePodsCIDR: 10.233.64.0/18
    kubeServiceCIDR: 10.233.0.0/18
  registry:
    privateRegistry: ""
    registryMirrors: []
  addons: []
