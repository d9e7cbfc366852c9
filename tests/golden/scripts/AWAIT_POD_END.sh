KILL 2>/dev/null || :
while grep -qsF -e POD /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json; do
  sleep 0.1
done
