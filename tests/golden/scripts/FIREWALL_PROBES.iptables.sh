{ iptables-save; iptables-legacy-save; } | grep -vE '^(#|:|-A (KUBE|cali-|CNI-|FLANNEL-))'
