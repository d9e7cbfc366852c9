cat /etc/machine-id; systemd-detect-virt -qc || cat /sys/class/dmi/id/product_uuid
