running() {
  for spec in /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json; do
    grep -qsF '"io.kubernetes.cri.container-type":"container"' "$spec" || continue
    grep -qsE -e SPARED "$spec" || echo "${spec%/*}"
  done
}
SCRIPT
