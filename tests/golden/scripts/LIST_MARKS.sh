applied=/var/lib/kubexm/applied kubernetes=/etc/kubernetes
[ -e $applied/joined ] && [ -s $kubernetes/kubelet.conf ] && echo joined
[ -e $applied/founder ] && echo founder
[ -s $kubernetes/pki/etcd/ca.crt ] && [ -s $kubernetes/pki/etcd/ca.key ] && echo etcd-ca
[ -e $applied/etcd-member ] && [ -d ETCD_DATA/member/wal ] && echo etcd-member
[ -e $kubernetes/manifests/haproxy.yaml ] && echo haproxy
[ -e $applied/deleting ] && echo deleting
[ -e $applied/restoring ] && echo restoring
grep -qis '"policyName":"static"' /var/lib/kubelet/*_manager_state &&
  ! find /etc/systemd/system/kubelet.service.d -name '*.conf' ! -name 00-kubexm.conf | grep -q . &&
  echo static-policy
[ -e $applied/stopped ] && echo stopped
[ -e /var/lib/kubexm/unproved ] && echo unproved
[ -e $applied/node-upgrade ] && echo in-maintenance
[ ! -e $applied/joined ] && ls $applied/reboot-* >/dev/null && echo in-maintenance
[ -e /etc/kubexm/snapshot-etcd ] && [ ! -e /etc/kubexm/holds-cluster ] && echo unguarded-timer
ls /etc/systemd/system/*.service.d/00-kubexm.conf >/dev/null && echo drop-ins
if [ -e /etc/kubexm/encryption-keys.json ]; then
  loaded=$(cat $applied/loaded-keys) rewritten=$(cat $applied/rewritten-with)
  [ -n "$rewritten" ] && [ "${loaded% identity}" = "$rewritten" ] || echo changing-keys
fi
[ -e /etc/systemd/system/kubexm-approve.timer ] && echo approver
ls /etc/containerd/conf.d/*.toml >/dev/null && echo containerd-drop-ins
routes=/etc/kubexm/routes
if grep -qs 'type vxlan' $routes; then echo vxlan; elif [ -e $routes ]; then echo routed; fi
grep -qs '^rule nat KUBEXM-MASQUERADE -s [0-9]' $routes && echo old-routes
for name in apiserver controller-manager scheduler; do
  [ -s $kubernetes/manifests/kube-$name.yaml ] && [ ! -d /var/lib/kubexm/previous ] ||
    echo unsettled
done
