ctr -n k8s.io images tag --force SOURCE NAME >/dev/null
