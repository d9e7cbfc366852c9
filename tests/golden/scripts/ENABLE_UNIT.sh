systemctl -q enable "$unit"; case $unit in *.timer) systemctl start "$unit" ;; esac
