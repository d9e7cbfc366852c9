if ! IS_HEALTHY >/dev/null 2>&1 ||
  [ "$(cat /etc/kubernetes/manifests/etcd.yaml)" != "$(cat /var/lib/kubexm/previous/etcd.yaml)" ]
then
  REWRITE
  rewrote_etcd=yes
fi
