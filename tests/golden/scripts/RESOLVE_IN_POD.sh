ask='mount -t tmpfs etc /etc; printf "%s\noptions timeout:1 attempts:2\n" "$0" >/etc/resolv.conf
getent -s dns ahostsv4 "$1"'
in_pod unshare -m sh -ec "$ask" "$(grep ^nameserver /proc/"$pid"/root/etc/resolv.conf)" NAME
