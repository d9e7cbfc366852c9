systemctl stop kubelet
pki=/etc/kubernetes/pki
rm -f /etc/kubernetes/*.conf /var/lib/kubelet/pki/kubelet* \
  $pki/apiserver.* $pki/apiserver-kubelet-client.* $pki/front-proxy-client.*
mkdir -p /etc/kubernetes/manifests; find /etc/kubernetes -type f -name '[!.]*' -empty -delete
