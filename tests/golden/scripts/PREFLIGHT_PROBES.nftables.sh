nft list tables | grep -vE ' ip6 | ip nat$| kube-proxy$| firewalld$' |
  sed 's/^/list /' | nft -f -
