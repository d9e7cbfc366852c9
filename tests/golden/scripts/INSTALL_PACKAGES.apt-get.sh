export DEBIAN_FRONTEND=noninteractive; dpkg --configure -a
get() { apt-get -qy -oDPkg::Lock::Timeout=120 --no-remove --no-install-recommends "$@"; }
get install NAMES || { apt-get -q update; get install NAMES; }
