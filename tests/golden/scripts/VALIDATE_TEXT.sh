PRINT | kubeadm config validate --config /dev/stdin
