container_of() {
  for spec in $(grep -lsF "\"io.kubernetes.cri.sandbox-name\":\"$1\"" /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json); do
    ! grep -qsF '"io.kubernetes.cri.container-type":"container"' $spec || echo ${spec%/*}
  done
}
started_since() { [ -n "$(find "$(container_of $1)/init.pid" -newer $2 2>/dev/null)" ]; }
SCRIPT
