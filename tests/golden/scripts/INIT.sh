[ -s /etc/kubernetes/pki/sa.pub ] || rm -f /etc/kubernetes/pki/sa.key
ISSUE_CAS
kubeadm init --config /etc/kubexm/kubeadm.yaml --skip-token-print CHECKS
