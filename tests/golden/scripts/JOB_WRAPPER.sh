timeout -k 5 SECONDS sh -e NAME.sh >NAME.log 2>&1 8>&- &
echo $! >NAME.pid; wait $!; echo $? >NAME.status
