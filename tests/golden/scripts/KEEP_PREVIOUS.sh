if [ ! -d /var/lib/kubexm/previous ]; then
  draft=/var/lib/kubexm/.previous
  rm -rf $draft; cp -a /etc/kubernetes/manifests $draft; : >$draft/began
  mv $draft /var/lib/kubexm/previous
fi
