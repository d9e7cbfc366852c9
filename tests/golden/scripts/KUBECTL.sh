kubectl --kubeconfig /etc/kubernetes/admin.conf --cache-dir /var/lib/kubexm/cache --server https://127.0.0.1:PORT --request-timeout TIMEOUTs ARGUMENTS
