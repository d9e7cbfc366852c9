for unit in kubelet kubexm-routes containerd; do
  ! noted "unit $unit" || systemctl stop $unit 2>/dev/null || :
done
{ noted 'unit containerd' && [ -x /usr/local/bin/runc ]; } || exit 0
tasks=/run/containerd/io.containerd.runtime.v2.task/k8s.io root=/run/containerd/runc/k8s.io
grep -sho 'netns/cni-[0-9a-f-]*' $tasks/*/config.json | while read -r space; do
  note "netns ${space#*/}"
done
for task in "$root"/*; do
  [ ! -e "$task" ] || runc --root $root delete --force "${task##*/}"
done
shim='/usr/local/bin/containerd-shim-runc-v2*'
find /proc/[0-9]*/exe -lname "$shim" 2>/dev/null | while read -r process; do
  process=${process%/exe}
  ! grep -qszx k8s.io "$process/cmdline" || kill -9 "${process#/proc/}" || :
done
! noted 'unit kubelet' || systemctl stop kubepods.slice 2>/dev/null || :
