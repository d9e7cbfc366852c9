# Runs before each snapshot, so that one of an empty etcd never displaces a good one.
keys=$(FIND_CLUSTER) || exit 1
[ -n "$keys" ] || { echo 'etcd has lost this cluster, so no snapshot is taken' >&2; exit 1; }
