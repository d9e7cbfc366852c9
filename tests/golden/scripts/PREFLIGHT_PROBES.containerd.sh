/usr/local/bin/containerd --version
