dnf -y install NAMES
