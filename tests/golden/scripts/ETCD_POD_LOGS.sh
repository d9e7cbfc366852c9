tail -qn 4 /var/log/pods/kube-system_etcd-*/etcd/*.log
