for p in ip iptables mount losetup nsenter setsid find sed grep conntrack chronyd; do ! command -v "$p" >/dev/null || echo "$p"; done
