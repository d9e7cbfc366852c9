kill -s TERM -- -PID
