tail -qn 4 /var/log/pods/*haproxy*/*/*.log
