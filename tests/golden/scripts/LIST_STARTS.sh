systemctl show -p NRestarts kubelet
for name in PODS; do
  ls /var/log/pods/kube-system_"$name"-*/"$name"/*.log 2>/dev/null || :
done
