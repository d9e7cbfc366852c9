if [ -d DATA/member/wal ]; then
  PATCH
  config=/var/lib/kubexm/patched.yaml
fi
