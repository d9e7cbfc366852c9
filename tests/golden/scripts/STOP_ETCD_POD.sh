rm -f /etc/kubernetes/manifests/etcd.yaml
for pod in etcd kube-apiserver; do KILL || :; done
