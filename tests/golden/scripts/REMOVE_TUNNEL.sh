[ ! -e /sys/class/net/vxlan.kubexm ] || ip link del vxlan.kubexm
