rm -f /etc/kubexm/resolv.conf; echo TEXT >/etc/kubexm/resolv.conf
