journalctl -u containerd -n 3000 -o short-iso
