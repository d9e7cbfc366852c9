grep -q 'STATE=existing$' /etc/kubexm/etcd-bootstrap.env
