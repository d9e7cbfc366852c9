ctr -n k8s.io images import --local - >/dev/null
