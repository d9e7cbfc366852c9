[ -e /proc/net/ip_vs ]
