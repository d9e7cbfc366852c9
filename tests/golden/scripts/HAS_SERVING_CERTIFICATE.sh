[ -s /var/lib/kubelet/pki/kubelet-server-current.pem ]
