systemctl is-active etcd | grep -qE '^(inactive|failed)'
