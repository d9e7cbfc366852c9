for unit in kubelet etcd; do ! noted "unit $unit" || systemctl stop $unit; done
for pod in PODS; do
  rm -f /etc/kubernetes/manifests/"$pod".yaml
  KILL || :
done
