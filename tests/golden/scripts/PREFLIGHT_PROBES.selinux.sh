cat /sys/fs/selinux/enforce
