[ "$(cat /var/lib/kubexm/applied/NAME 2>/dev/null)" = DIGEST ]
