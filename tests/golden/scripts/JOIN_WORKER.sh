kubeadm join --config /etc/kubexm/join.yaml CHECKS
systemctl restart kubelet
