[ -s /etc/kubernetes/admin.conf ] && READYZ
