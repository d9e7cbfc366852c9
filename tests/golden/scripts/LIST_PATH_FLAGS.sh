sed -n 's|^ *- --\([a-z-]*=/.*\)|\1|p' /etc/kubernetes/manifests/kube-*.yaml
