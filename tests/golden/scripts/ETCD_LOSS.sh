applied=/var/lib/kubexm/applied
is_stacked() {
  [ -e $applied/manifests/etcd.yaml ] && [ -e $applied/joined ] &&
    [ -s /etc/kubernetes/kubelet.conf ]
}
lacks_mount() {
  findmnt --fstab -nro TARGET | while read -r point; do
    case DATA/ in "$point"/*) mountpoint -q "$point" || echo "$point" ;; esac
  done | grep -q .
}
last_word() {
  { journalctl -b -u etcd -n 300 -o cat
    find /var/log/pods/kube-system_etcd-*/etcd -name '*.log' -printf '%T@ %p\n' | sort -n |
      cut -d' ' -f2 | xargs -r tail -qn 300
  } | grep -oE 'truncated, or lost|permanently removed|ready to serve client' | tail -n 1
}
report() { if lacks_mount; then echo unmounted; else echo "$1"; fi; }
if [ ! -e $applied/etcd-member ] && ! is_stacked; then :
elif [ ! -d DATA/member/wal ]; then report lost
elif ! keys=$(FIND_CLUSTER); then last_word | grep -qv ready && report lost
elif [ -z "$keys" ]; then report empty
elif STATUS | grep -q '"isLearner":true'; then echo lost
fi
