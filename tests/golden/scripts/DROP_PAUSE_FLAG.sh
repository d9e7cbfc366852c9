sed -i -E 's/ ?--pod-infra-container-image=[^ "]*//' /var/lib/kubelet/kubeadm-flags.env
