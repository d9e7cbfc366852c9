systemctl -q disable --now UNIT; rm /etc/systemd/system/UNIT
