SAVE >&2
etcdutl snapshot status /var/lib/kubexm/snapshot.db -w json
