if systemctl list-jobs --no-legend etcd.service | grep -q etcd; then
  echo 'its start has not finished' >&2; exit 1
fi
IS_HEALTHY
