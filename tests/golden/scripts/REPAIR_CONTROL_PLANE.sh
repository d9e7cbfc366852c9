systemctl daemon-reload; systemctl start containerd
kubeadm init phase control-plane all --config /etc/kubexm/kubeadm.yaml
kubeadm init phase kubelet-start --config /etc/kubexm/kubeadm.yaml
(STOP_PODS)
until { IS_HEALTHY; } >/dev/null 2>&1; do sleep 0.5; done
