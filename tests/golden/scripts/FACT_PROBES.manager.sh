for p in apt-get dnf yum zypper; do command -v $p && break; done
