[ -e /proc/sys/net/bridge ]
