journalctl -u UNIT -n LINES --no-pager -o cat
