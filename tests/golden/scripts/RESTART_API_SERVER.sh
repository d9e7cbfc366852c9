(STOP)
until { IS_HEALTHY; } >/dev/null 2>&1; do sleep 0.5; done
RECORD
