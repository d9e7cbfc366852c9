rm -rf /var/lib/kubexm/applied/*-upgrade /var/lib/kubexm/applied/etcd-lost
rm -rf /var/lib/kubexm/previous
