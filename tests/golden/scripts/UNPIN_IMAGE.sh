ctr -n k8s.io images label IMAGE io.cri-containerd.pinned= >/dev/null 2>&1 || :
