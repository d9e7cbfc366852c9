# Approves a kubelet's request for a serving certificate only if it is, but for its key and its
# signature, byte for byte one of those in /etc/kubexm/kubelet-requests.
set -e
pending=$(LIST)
approved=$(echo "$pending" | while read -r name user groups usages request; do
  case $name in *[!a-z0-9-]*) continue ;; csr-*) ;; *) continue ;; esac
  expected=$(grep -F -e "$user " /etc/kubexm/kubelet-requests) || continue
  body=$(echo "$request" | base64 -d | sed '1d; $d')
  # Behind a header or a second block, Kubernetes could read another request than we do.
  ! echo "$body" | LC_ALL=C grep -q '[^A-Za-z0-9+/=]' || continue
  bytes=$(echo "$body" | base64 -d | od -An -v -tx1 | tr -d ' \n')
  ! echo "$user $groups $usages $bytes" | grep -qx -e "$expected" || echo "$name"
done)
[ -z "$approved" ] || echo "$approved" | xargs APPROVE
