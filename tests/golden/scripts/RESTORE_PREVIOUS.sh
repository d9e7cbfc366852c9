if [ -d /var/lib/kubexm/previous ]; then
  cp -p /var/lib/kubexm/previous/*.yaml /etc/kubernetes/manifests
  rm -rf /var/lib/kubexm/previous
fi
