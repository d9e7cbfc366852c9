systemctl is-active etcd | grep -q '^activ'
