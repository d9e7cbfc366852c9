grep -qw overlay /proc/filesystems
