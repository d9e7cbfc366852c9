mkdir -p /var/lib/kubexm/patches; PRINT_PATCH >/var/lib/kubexm/patches/etcd+json.json
sed 's|"kind": "InitConfiguration",|& "patches": {"directory": "/var/lib/kubexm/patches"},|' \
  /etc/kubexm/kubeadm.yaml >/var/lib/kubexm/patched.yaml
