marker=/var/lib/kubexm/applied/node-upgrade
if [ -e $marker ]; then echo OWNER >>$marker; else echo WAS OWNER >$marker; fi
