rm -f /var/lib/kubexm/applied/reboot-* /var/lib/kubexm/before-reboot
