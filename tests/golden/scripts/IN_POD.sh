in_pod
