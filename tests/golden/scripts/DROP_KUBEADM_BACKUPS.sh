rm -rf /etc/kubernetes/tmp/kubeadm-backup-*
