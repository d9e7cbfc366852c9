trap 'rm -f /var/lib/kubexm/addon.conf' EXIT
(umask 077; cat /etc/kubernetes/admin.conf >/var/lib/kubexm/addon.conf)
kubectl --kubeconfig /var/lib/kubexm/addon.conf config set-context --current --namespace NAME
