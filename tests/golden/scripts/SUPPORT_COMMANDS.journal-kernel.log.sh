journalctl -k -n 1000 -o short-iso
