cp /var/lib/kubelet/config.yaml /var/lib/kubexm/edited-kubelet.yaml || :
rm -f /var/lib/kubexm/stamps/kubelet /var/lib/kubexm/applied/kubelet
