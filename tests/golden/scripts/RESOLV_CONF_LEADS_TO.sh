[ "$(readlink /etc/kubexm/resolv.conf)" = PATH ]
