systemctl stop kubelet; rm /var/lib/kubelet/cpu_manager_state
