journalctl -u etcd -n 8 --no-pager -o cat
