nft list tables | grep -vE ' ip6 | ip nat$| kube-proxy$| firewalld$' |
  while read -r _ family name; do nft list table "$family" "$name" || :; done
