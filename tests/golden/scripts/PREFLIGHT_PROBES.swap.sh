grep '^/' /proc/swaps
