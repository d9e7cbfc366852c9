journalctl -u etcd -n 3000 -o short-iso
