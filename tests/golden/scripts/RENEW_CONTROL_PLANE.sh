RENEW
[ ! -e /etc/kubernetes/super-admin.conf ] || RENEW_SUPER_ADMIN
: >/var/lib/kubexm/renewed; rm -f /var/lib/kubelet/pki/kubelet.crt /var/lib/kubelet/pki/kubelet.key; systemctl restart kubelet
for pod in PODS; do
  TERMINATE || :
done
for pod in PODS; do
  until started_since $pod-HOST /var/lib/kubexm/renewed; do sleep 0.5; done
done
