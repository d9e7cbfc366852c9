cat /sys/fs/cgroup/cgroup.controllers
