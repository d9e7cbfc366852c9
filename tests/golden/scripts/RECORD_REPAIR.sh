applied=/var/lib/kubexm/applied/manifests
mkdir -p $applied; cp /etc/kubernetes/manifests/kube-*.yaml $applied
WRITE_MARKER
if [ -n "${rewrote_etcd:-}" ]; then
  cp /etc/kubernetes/manifests/etcd.yaml $applied
  WRITE_ETCD_MARKER
fi
