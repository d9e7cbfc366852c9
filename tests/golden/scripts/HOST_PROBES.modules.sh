[ -e /proc/sys/net/bridge ] || modinfo br_netfilter >/dev/null || echo few
