ip route flush proto 107 2>/dev/null || :
! noted 'tree /var/lib/calico' || ip route flush proto bird 2>/dev/null || :
for link in LINKS; do ip link del "$link" 2>/dev/null || :; done
for family in ip ip6; do nft delete table $family kube-proxy 2>/dev/null || :; done
for space in NAMESPACES; do ip netns del "$space" 2>/dev/null || :; done
