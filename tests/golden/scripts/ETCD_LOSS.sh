applied=/var/lib/kubexm/applied
log() {
  journalctl -b -u etcd -n 300 -o cat
  find /var/log/pods/kube-system_etcd-*/etcd -name '*.log' | sort -V | xargs -r tail -qn 300
}
if [ -e $applied/etcd-lost ]; then echo lost
elif [ ! -e $applied/etcd-member ] &&
  ! { [ -e $applied/joined ] && [ -e $applied/manifests/etcd.yaml ]; }; then :
elif [ ! -d DATA/member/wal ]; then echo lost
elif keys=$(FIND_CLUSTER); then [ -n "$keys" ] || echo empty
elif log | grep -oE 'truncated, or lost|ready to serve client' | tail -n 1 | grep -q lost; then
  echo lost
fi
