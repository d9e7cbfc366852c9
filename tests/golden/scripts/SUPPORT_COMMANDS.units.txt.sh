systemctl list-units --all containerd.service 'etcd*' 'kube*'
