[ ! -L /etc/kubexm/resolv.conf ]; [ "$(cat /etc/kubexm/resolv.conf)" = TEXT ]
