note "folder $STATE"; mkdir -p "$STATE/jobs"; cd "$STATE/jobs"
[ "$(cat NAME.ticket 2>/dev/null)" != ATTEMPT ] || exit 0
exec 8>NAME.lock; flock 8; rm -f NAME.status NAME.pid
printf %s PROGRAM >NAME.sh; echo ATTEMPT >NAME.ticket
setsid sh -c WRAPPER >/dev/null 2>&1 &
