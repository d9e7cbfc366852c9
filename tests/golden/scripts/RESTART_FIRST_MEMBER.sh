if ! grep -qF -e FLAG /etc/kubernetes/manifests/etcd.yaml; then
  KEEP_PREVIOUS
  REWRITE
  KILL || :
  WAIT
fi
