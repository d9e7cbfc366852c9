journalctl -u 'kubexm-*' -n 1000 -o short-iso
