keys='ipv4[./](ip_forward|conf[./]all[./]forwarding)|bridge[./]bridge-nf-call-iptables'
grep -HnE "^\s*-?net[./]($keys)\s*=\s*0" /etc/sysctl.conf /etc/sysctl.d/z*.conf
