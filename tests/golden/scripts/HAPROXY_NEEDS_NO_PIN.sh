manifest=/etc/kubernetes/manifests/haproxy.yaml; [ ! -e $manifest ] || grep -q '"uid"' $manifest
