rm -f /var/lib/kubelet/pki/kubelet-server-*.pem; systemctl restart kubelet
