[ -s /etc/kubernetes/pki/sa.pub ] || rm -f /etc/kubernetes/pki/sa.key
ISSUE_CAS
config=/etc/kubexm/kubeadm.yaml
CHOOSE_CONFIG
kubeadm init --config $config --skip-token-print CHECKS
