IS_MARKED
for unit in kubelet etcd; do
  if noted "unit $unit" && systemctl -q is-enabled $unit; then exit 1; fi
done
if noted 'unit kubelet' && systemctl -q is-active kubelet; then exit 1; fi
