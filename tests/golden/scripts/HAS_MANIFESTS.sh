(for pod in PODS; do [ -s /etc/kubernetes/manifests/"$pod".yaml ] || exit 1; done)
