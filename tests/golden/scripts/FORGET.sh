rm -f PATHS; [ ! -d /var/lib/kubexm/applied ] || sync /var/lib/kubexm/applied
