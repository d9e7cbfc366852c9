df -Pk /var/lib | tail -n 1
