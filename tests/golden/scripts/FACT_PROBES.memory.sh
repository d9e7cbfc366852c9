grep MemTotal /proc/meminfo
