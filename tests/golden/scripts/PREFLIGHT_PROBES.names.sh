sed '/^# BEGIN kubexm$/,/^# END kubexm$/d; s/#.*//' /etc/hosts
