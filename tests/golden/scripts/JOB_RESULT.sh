cd "$STATE/jobs"; flock -w PATIENCE NAME.lock true || exit 75
cat NAME.status 2>/dev/null || { echo 137; echo 'it was killed; did the host restart?' >&2; }
tail -n 40 NAME.log
