[ ! -e /sys/class/net/cni0 ] || ip -o -4 address show cni0 | grep -qF ' 'GATEWAY/
