ls /sys/fs/cgroup
