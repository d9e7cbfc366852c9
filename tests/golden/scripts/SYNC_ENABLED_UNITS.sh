sync /etc/systemd/system/*.wants 2>/dev/null || :
