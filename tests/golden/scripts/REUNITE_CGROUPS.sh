cgroups=/sys/fs/cgroup
grep -sho '"devices":"/[^"]*' /run/containerd/runc/k8s.io/*/state.json | while read -r entry; do
  group=${entry#*"$cgroups"/devices/}
  ! grep -qs . "$cgroups/devices/$group/cgroup.procs" || continue
  while read -r pid; do
    echo "$pid" >"$cgroups/devices/$group/cgroup.procs" || :
  done <"$cgroups/systemd/$group/cgroup.procs" || :
done
