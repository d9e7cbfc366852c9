until started_since POD /etc/kubernetes/manifests/etcd.yaml && { IS_HEALTHY; } >/dev/null 2>&1
do sleep 0.5; done
