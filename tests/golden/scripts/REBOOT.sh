if HAS_REBOOTED || [ "$(systemctl is-system-running)" = stopping ]; then exit 0; fi
STOP_PODS
systemctl --no-block reboot; trap - EXIT
