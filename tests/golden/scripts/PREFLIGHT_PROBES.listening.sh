grep -h ':0000 0A ' /proc/net/tcp /proc/net/tcp6
