found=$(GET_USUAL) && { [ -n "$found" ] || found=$(GET_ALL); } &&
  echo "$found" | sed -nE '/configmaps.kube-system.(kubeadm-config|kubexm)$/p'
