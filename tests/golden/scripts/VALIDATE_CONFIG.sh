kubeadm config validate --config /etc/kubexm/kubeadm.yaml
cp /etc/kubexm/kubeadm.yaml /var/lib/kubexm/valid.yaml
