{ IS_PREPARED && [ "$(cat MARKER)" != "$(cat /proc/sys/kernel/random/boot_id)" ]; }
