for name in admin controller-manager scheduler; do
  [ ! -s /etc/kubernetes/$name.conf ] || continue
  rm -f /etc/kubernetes/$name.conf
  kubeadm init phase kubeconfig $name --config /etc/kubexm/kubeadm.yaml
done
