rm -rf /var/lib/kubexm/previous
