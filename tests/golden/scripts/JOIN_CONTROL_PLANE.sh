first=/var/lib/kubelet/pki/kubelet-client-first.pem
mkdir -p /var/lib/kubelet/pki; (umask 077; { PRINT_CLIENT; } >$first)
ln -s $first /var/lib/kubelet/pki/kubelet-client-current.pem
kubeadm join --config /etc/kubexm/join.yaml CHECKS
