for task in $(container_of POD); do runc --root /run/containerd/runc/k8s.io kill ${task##*/} SIGNAL; done
