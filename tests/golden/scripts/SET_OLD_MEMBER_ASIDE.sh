STOP
[ ! -d DATA/member ] || mv DATA/member DATA/member.removed-"$(date +%s)"
