echo WAS >/var/lib/kubexm/applied/node-upgrade
