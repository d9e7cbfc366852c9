tail -qn 3 /var/log/pods/kube-system_kube-proxy*/*/*.log
