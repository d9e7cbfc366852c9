[ "$(cat /etc/kubexm/kubeadm.yaml)" = "$(cat /var/lib/kubexm/valid.yaml)" ]
