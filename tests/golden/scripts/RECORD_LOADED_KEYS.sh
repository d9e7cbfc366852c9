mkdir -p /var/lib/kubexm/applied; echo NAMES >/var/lib/kubexm/applied/loaded-keys
sync /var/lib/kubexm/applied/loaded-keys
