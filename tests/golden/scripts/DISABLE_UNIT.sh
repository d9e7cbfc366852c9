systemctl -q disable "$unit"; [ "$unit" = etcd.service ] || systemctl stop "$unit"
