zypper -n install --no-recommends NAMES
