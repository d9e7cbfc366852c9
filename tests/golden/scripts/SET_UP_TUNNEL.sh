[ -e /sys/class/net/vxlan.kubexm ] ||
  ip link add vxlan.kubexm address MAC type vxlan id 107 local ADDRESS dstport PORT nolearning
ip link set vxlan.kubexm mtu MTU up
ip -o -4 address show vxlan.kubexm | grep -qF ' 'GATEWAY/ ||
  { ip -4 address flush vxlan.kubexm; ip address add GATEWAY/32 dev vxlan.kubexm; }
