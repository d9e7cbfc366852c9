[ ! -e /var/lib/kubelet/cpu_manager_state ] || grep -qF -e POLICY /var/lib/kubelet/cpu_manager_state
