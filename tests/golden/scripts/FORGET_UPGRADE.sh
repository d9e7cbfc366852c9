rm -rf /var/lib/kubexm/applied/*-upgrade /var/lib/kubexm/previous
