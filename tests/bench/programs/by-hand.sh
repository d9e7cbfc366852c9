# What the scripts that work by hand share. They set its variables from their arguments.
T0=$(date +%s.%N) SOCKETS=$(mktemp -d)

# on NUMBER SCRIPT: run it on that host, over one kept connection.
on() {
  local n=$1; shift
  ssh -F none -i "$SSH_KEY" -oIdentitiesOnly=yes -oBatchMode=yes -oUserKnownHostsFile="$KNOWN_HOSTS" \
    -oControlMaster=auto -oControlPath="$SOCKETS/%h" -oControlPersist=300 root@192.0.2.$((10+n)) "$@"
}
# each PHASE NUMBER...: run it for those hosts at once, and wait for all.
each() {
  local phase=$1 jobs=() n job; shift
  for n; do $phase $n & jobs+=($!); done
  for job in "${jobs[@]}"; do wait $job; done
  printf '%6.1f s  %s\n' $(awk "BEGIN{print $(date +%s.%N)-$T0}") "$phase $*"
}
hang_up() {
  for socket in "$SOCKETS"/*; do ssh -F none -S "$socket" -O exit master 2>/dev/null || :; done
  rm -rf "$SOCKETS"
}
trap hang_up EXIT

# admin SCRIPT: run it on the first control plane, with the admin's kubeconfig.
admin() { on 1 "set -e; export KUBECONFIG=/etc/kubernetes/admin.conf; $1" >/dev/null; }
images() {
  local list="pause kube-proxy coredns busybox"; [ $1 -gt $CP ] || list+=" kube-apiserver kube-controller-manager kube-scheduler"
  for i in $list; do on $1 'ctr -n k8s.io images import --local - >/dev/null' <"$FILES/images/$i.tar"; done
}
# The finish line: all is Ready, and DNS answers a pod. That pod starts while the rest is awaited.
ready() { admin "
  until kubectl run asker --image=$BUSYBOX --image-pull-policy=Never -- sleep 1000; do sleep 0.5; done
  kubectl -n kube-system rollout status ds/kube-proxy --timeout=200s
  kubectl wait --for=condition=Ready node --all --timeout=100s
  kubectl -n kube-system rollout status deploy/coredns --timeout=100s
  kubectl wait --for=condition=Ready pod/asker --timeout=100s
  timeout 100 sh -c 'until kubectl exec asker -- timeout 2 nslookup -type=a kubernetes.default.svc.cluster.local; do sleep 0.2; done'"
}
