cat /proc/sys/net/bridge/bridge-nf-call-iptables
