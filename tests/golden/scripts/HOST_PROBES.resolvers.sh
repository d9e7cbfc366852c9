grep -H '^nameserver' /etc/resolv.conf /run/systemd/resolve/resolv.conf
