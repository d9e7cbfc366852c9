[ -e /var/lib/kubexm/applied/node-upgrade ] || ! { HAS_WORK; }
