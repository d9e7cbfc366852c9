mkdir -p /var/lib/kubexm/applied/manifests
cp /etc/kubernetes/manifests/*.yaml /var/lib/kubexm/applied/manifests
