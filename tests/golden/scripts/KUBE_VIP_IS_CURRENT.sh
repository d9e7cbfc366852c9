[ -z "$(container_of POD)" ] || started_since POD /etc/kubernetes/admin.conf
