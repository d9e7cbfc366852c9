sed -nE 's/^ *- --([a-z-]*(file|path|config|certificate|key|authority)=.*)/\1/p' \
  /etc/kubernetes/manifests/kube-*.yaml
