# Routes to the other nodes' pods, and masquerading only for traffic that leaves the cluster.
set -e
pods=PODS
rule() {
  table=$1; shift; iptables -w -t "$table" -C "$@" 2>/dev/null || iptables -w -t "$table" -A "$@"
}
iptables -w -t nat -N KUBEXM-MASQUERADE 2>/dev/null || :
rule nat KUBEXM-MASQUERADE -s $pods ! -d $pods -j MASQUERADE
rule nat POSTROUTING -j KUBEXM-MASQUERADE
iptables -w -N KUBEXM-FORWARD 2>/dev/null || :
rule filter KUBEXM-FORWARD -s $pods -j ACCEPT
rule filter KUBEXM-FORWARD -d $pods -j ACCEPT
rule filter FORWARD -j KUBEXM-FORWARD
SET_UP_LINK
wanted=ROUTES
# The first words of the lines that are on stdin and not in $1.
unwanted() { { cat; echo "$1"; echo "$1"; } | cut -d' ' -f1 | sort | uniq -u | grep . || :; }
{
  ip -4 route show proto 107 | unwanted "$wanted" | sed 's/.*/route del & proto 107/'
  echo "$wanted" | sed '/./!d; s/.*/route replace & proto 107/'
} | ip -force -batch -
LIST_NEIGHBOURS
