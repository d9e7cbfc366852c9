cd /var/lib/kubelet/pki; ln -sf PATH kubelet-client-current.pem
rm -f kubelet.crt kubelet.key; systemctl restart kubelet
