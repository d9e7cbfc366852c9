! grep -qs pod-infra-container-image /var/lib/kubelet/kubeadm-flags.env
