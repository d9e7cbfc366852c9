manifest=/etc/kubernetes/manifests/etcd.yaml draft=/etc/kubernetes/manifests/.etcd
if ! grep -qF -e FLAG $manifest; then
  uid=$(PRINT_UID)
  sed -e "s/^metadata:$/&\n  uid: '$uid'/" -e 's/^    - etcd$/&\n    - 'FLAG/ $manifest >$draft
  chmod 600 $draft; sync $draft; mv $draft $manifest
  AWAIT_RESTART
fi
