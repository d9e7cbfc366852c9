ls /lib/systemd/systemd-timesyncd /usr/lib/systemd/systemd-timesyncd
