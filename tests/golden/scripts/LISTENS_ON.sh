grep -qs :PORT' [0-9A-F]*:0000 0A ' /proc/net/tcp /proc/net/tcp6
