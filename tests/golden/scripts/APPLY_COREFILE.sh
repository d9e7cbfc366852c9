before=/var/lib/kubexm/Corefile.before
[ -s $before ] || PRINT_COREFILE >$before
APPLY
deployment=$(FIND)
[ -z "$deployment" ] || RESTART
