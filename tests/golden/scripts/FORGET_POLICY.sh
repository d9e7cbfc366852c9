systemctl stop kubelet; rm PATH
