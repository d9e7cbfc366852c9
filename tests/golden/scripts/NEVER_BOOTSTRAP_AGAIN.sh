sed -i 's/STATE=new$/STATE=existing/' /etc/kubexm/etcd-bootstrap.env
sync /etc/kubexm/etcd-bootstrap.env
