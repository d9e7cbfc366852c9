ls -d /run/systemd/system
