cd /etc/kubernetes/manifests
uid=$(PRINT_UID)
[ -n "$uid" ] || exit 0
sed 's/^  "metadata": {$/&\n    "uid": "'"$uid"'",/' haproxy.yaml >.haproxy
touch -r haproxy.yaml .haproxy; sync .haproxy; mv .haproxy haproxy.yaml
