umount PATH || umount -l PATH
