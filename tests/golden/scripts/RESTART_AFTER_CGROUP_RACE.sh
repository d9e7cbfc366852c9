journalctl -o cat _SYSTEMD_INVOCATION_ID="$(systemctl show -p InvocationID --value kubelet)" |
  grep -q 'cgroups exist and are correctly applied.*/devices/'
systemctl try-restart kubelet
