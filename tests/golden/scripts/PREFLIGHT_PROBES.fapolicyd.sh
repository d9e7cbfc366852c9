grep -rqE '^permissive *= *1|^allow.*/usr/local/bin|^/usr/local/bin/kubelet ' /etc/fapolicyd &&
  echo allows
