[ "$(stat -c %a /var/lib/kubexm)" = 700 ]
