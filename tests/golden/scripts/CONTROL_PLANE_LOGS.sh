journalctl -u kubelet -n 200 --no-pager -o cat | grep -v '^I[0-9]' | tail -n 3
for name in etcd kube-apiserver kube-controller-manager kube-scheduler; do
  log=$(ls -t /var/log/pods/kube-system_"$name"-*/"$name"/*.log 2>/dev/null | head -n 1)
  [ -z "$log" ] || grep -qsF "\"io.kubernetes.cri.container-name\":\"$name\"" \
    /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json ||
    { sed -n '1{/stderr . [a-z]/p}' "$log"; tail -n 3 "$log"; } |
    cut -d' ' -f4- | sed "/./!d; s/^/$name: /"
done
