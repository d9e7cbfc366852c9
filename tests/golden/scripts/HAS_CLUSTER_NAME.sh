sed -n 's/^ *- --cluster-name=//p' /var/lib/kubexm/applied/manifests/kube-controller-manager.yaml |
  grep -qxF -e NAME
