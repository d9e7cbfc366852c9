ip -4 rule | grep -vE 'from all lookup (local|main|default) *$'
