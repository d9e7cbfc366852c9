aside=/var/lib/kubexm/pki
rm -rf $aside; mkdir $aside; cp /etc/kubernetes/pki/ca.* $aside
sed 's|"kind": "ClusterConfiguration",|& "certificatesDir": "/var/lib/kubexm/pki",|' \
  /etc/kubexm/kubeadm.yaml >$aside/config
kubeadm init phase certs apiserver --config $aside/config; sync $aside/*
mv $aside/apiserver.* /etc/kubernetes/pki; rm -rf $aside
