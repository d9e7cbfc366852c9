ls -d /etc/kubernetes/*.conf /etc/kubernetes/manifests/* /etc/kubernetes/pki/* ETCD_DATA/[!l]* \
  /etc/rancher /var/lib/k0s /etc/cni/net.d/*.conf*
for unit in containerd docker crio kubelet etcd; do
  ! systemctl -q is-active $unit || echo $unit.service
done
