for path in /etc/systemd/system/kubexm-*.timer /etc/systemd/system/kubelet.service \
  /etc/systemd/system/etcd.service; do
  unit=${path##*/}
  { [ -e "$path" ] && noted "unit ${unit%.service}"; } || continue
  ACTION
done
sync /etc/systemd/system/*.wants
