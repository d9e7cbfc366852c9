grep -H . /sys/class/net/*/mtu
