TERMINATE
until started_since POD /etc/kubernetes/admin.conf; do sleep 0.5; done
