cat /proc/sys/kernel/random/boot_id >/var/lib/kubexm/applied/.boot
sync /var/lib/kubexm/applied/.boot; mv /var/lib/kubexm/applied/.boot MARKER; sync MARKER
