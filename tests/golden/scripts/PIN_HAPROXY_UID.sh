cd /etc/kubernetes/manifests
uid=$(grep -so 'cri.sandbox-uid":"[0-9a-f]*' "$(container_of POD)/config.json" | cut -d'"' -f3)
[ -n "$uid" ] || exit 0
sed 's/^  "metadata": {$/&\n    "uid": "'"$uid"'",/' haproxy.yaml >.haproxy
touch -r haproxy.yaml .haproxy; sync .haproxy; mv .haproxy haproxy.yaml
