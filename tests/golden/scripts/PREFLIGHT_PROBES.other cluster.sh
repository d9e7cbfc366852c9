sed -n 's/^ *- --cluster-name=/name /p' /etc/kubernetes/manifests/kube-controller-manager.yaml || :
sed -n 's/^ *server: /server /p' /etc/kubernetes/kubelet.conf /var/lib/k0s/kubelet.conf \
  /var/lib/rancher/*/agent/kubelet.kubeconfig || :
for unit in kubelet etcd k3s k3s-agent rke2-server rke2-agent k0scontroller k0sworker; do
  ! systemctl -q is-active $unit || echo "running $unit"
done
