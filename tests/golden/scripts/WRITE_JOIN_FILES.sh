trap 'rm -f /etc/kubexm/discovery.conf /etc/kubexm/join.yaml' EXIT
(umask 077
printf %s DISCOVERY >/etc/kubexm/discovery.conf
printf %s CONFIGURATION >/etc/kubexm/join.yaml)
