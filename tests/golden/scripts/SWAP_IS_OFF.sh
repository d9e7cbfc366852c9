! grep -q '^/' /proc/swaps
