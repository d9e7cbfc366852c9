mkdir -p /var/lib/kubexm/applied; echo DIGEST >/var/lib/kubexm/applied/.NAME
sync /var/lib/kubexm/applied/.NAME
mv /var/lib/kubexm/applied/.NAME /var/lib/kubexm/applied/NAME
