grep -qsF =/etc/kubernetes/encryption/config.yaml /etc/kubernetes/manifests/kube-apiserver.yaml
