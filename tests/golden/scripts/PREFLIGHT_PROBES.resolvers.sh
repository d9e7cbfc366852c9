grep -h '^nameserver' /etc/resolv.conf /run/systemd/resolve/resolv.conf
