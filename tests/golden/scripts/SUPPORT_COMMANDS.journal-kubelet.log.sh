journalctl -u kubelet -n 3000 -o short-iso
