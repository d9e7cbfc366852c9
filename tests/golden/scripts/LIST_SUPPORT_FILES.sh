for pod in etcd kube-apiserver kube-controller-manager kube-scheduler haproxy kube-vip kube-proxy \
  coredns calico kube-flannel cilium; do
  for folder in /var/log/pods/kube-system_"$pod"-*/* /var/log/pods/kube-flannel_"$pod"-*/*; do
    ls -t "$folder"/*.log | head -n 2
  done
done
cd /etc/systemd/system
ls -d /etc/kubernetes/manifests/* /etc/kubexm/kubeadm.yaml /etc/kubexm/kubelet-configuration.json \
  /etc/kubexm/kubelet.conf.d/* /etc/kubexm/haproxy/haproxy.cfg /etc/kubexm/routes \
  /var/lib/kubelet/config.yaml /var/lib/kubelet/kubeadm-flags.env /etc/containerd/config.toml \
  /etc/containerd/certs.d/*/hosts.toml /etc/cni/net.d/*.conflist "$PWD"/kube*.service \
  "$PWD"/containerd.service "$PWD"/etcd.service /etc/hosts /etc/resolv.conf \
  /var/lib/kubexm/cluster.json /var/lib/kubexm/ledger
