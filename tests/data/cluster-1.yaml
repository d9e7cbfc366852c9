apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata:
  name: "demo"
spec:
  global:
    user: "root"  # any other user than root needs sudo
    # Without these, ssh uses your agent and ~/.ssh/config.
    # privateKeyPath: ~/.ssh/id_ed25519
    # password: {env: SSH_PASSWORD}  # or {file: PATH}, or {prompt: true}
    # jumpHost: {address: 192.0.2.1, user: ops}
  hosts:  # add internalAddress if the hosts reach each other on another address
    - {name: node1, address: 192.0.2.11, roles: [control-plane, etcd]}
    - {name: node2, address: 192.0.2.12, roles: [worker]}
  kubernetes:
    # version: v1.34.3  # by default, the bundle's
    autoRenewCerts: true
  network:
    plugin: bridge  # needs all nodes on one subnet; or calico, flannel, none
    # Neither range can change later, and neither may overlap your own networks.
    kubePodsCIDR: 10.244.0.0/16
    kubeServiceCIDR: 10.96.0.0/16
