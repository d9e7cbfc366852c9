cd "$STATE/jobs"
until flock -n NAME.lock true || [ -s NAME.pid ]; do sleep 0.1; done
flock -n NAME.lock true || { pid=$(cat NAME.pid); kill -s TERM -- "-$pid" || kill "$pid"; }
flock -w 10 NAME.lock true
