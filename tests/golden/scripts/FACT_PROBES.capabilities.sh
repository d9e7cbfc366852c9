grep CapBnd /proc/self/status
