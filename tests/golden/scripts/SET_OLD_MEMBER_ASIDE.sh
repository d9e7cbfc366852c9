systemctl stop etcd 2>/dev/null || :
[ ! -d DATA/member ] || mv DATA/member DATA/member.removed-"$(date +%s)"
