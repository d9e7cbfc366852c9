for unit in containerd etcd kubelet; do
  for folder in /etc /run /usr/local/lib /usr/lib; do
    grep -Hc '^ExecStart=.' $folder/systemd/system/$unit.service.d/*.conf
  done
done | grep -v /00-kubexm.conf:
