journalctl -u kubelet -n 200 --no-pager -o cat | grep -v '^I[0-9]' | tail -n 3
