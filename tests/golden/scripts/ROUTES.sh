# Routes to the other nodes' pods, and masquerading only for traffic that leaves the cluster.
set -e
rule() { table=$1; shift; iptables -w -t $table -C "$@" 2>/dev/null || iptables -w -t $table -A "$@"; }
iptables -w -t nat -N KUBEXM-MASQUERADE 2>/dev/null || :
rule nat KUBEXM-MASQUERADE -s PODS ! -d PODS -j MASQUERADE
rule nat POSTROUTING -j KUBEXM-MASQUERADE
iptables -w -N KUBEXM-FORWARD 2>/dev/null || :
rule filter KUBEXM-FORWARD -s PODS -j ACCEPT
rule filter KUBEXM-FORWARD -d PODS -j ACCEPT
rule filter FORWARD -j KUBEXM-FORWARD
wanted=ROUTES
ip -4 route show proto 107 | while read -r range _; do
  case " $wanted" in *[!0-9]"$range via"*) ;; *) ip route del "$range" proto 107 ;; esac
done
printf '%s\n' "$wanted" | sed '/./!d; s/.*/route replace & proto 107/' | ip -force -batch -
