systemctl stop etcd 2>/dev/null || :
