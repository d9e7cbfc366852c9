[ -e /etc/kubexm/resolv.conf ] || echo missing
