# Becomes PID 1 of a host, inside its new namespaces. Usage: sh boot.sh IMAGE DISK CGROUP...
set -e
IMAGE=$1 DISK=$2
# Not namespaced: a host that writes these must not reach the real kernel.
SHARED_SYSCTLS="vm/overcommit_memory vm/panic_on_oom vm/max_map_count vm/swappiness kernel/panic
    kernel/panic_on_oops kernel/pid_max kernel/keys/root_maxkeys kernel/keys/root_maxbytes
    fs/inotify/max_user_instances fs/inotify/max_user_watches"

# Only PID 1 joins the cgroups: systemd trips over a member that it cannot see.
if [ $# -gt 2 ]; then
    shift 2
    for group; do echo $$ >"$group/cgroup.procs"; done
    exec unshare --cgroup sh "$0" "$IMAGE" "$DISK"
fi

umask 022
R=$DISK/root
mount -t overlay overlay -o lowerdir=$IMAGE,upperdir=$DISK/upper,workdir=$DISK/work $R
mount --bind $DISK/var $R/var  # containerd cannot stack overlays on an overlay
mount -t tmpfs -o mode=755 tmpfs $R/run
mount -t tmpfs -o mode=755 tmpfs $R/dev
for d in null zero full random urandom tty; do cp -a /dev/$d $R/dev/; done
cp -a /dev/null $R/dev/kmsg  # the kubelet insists on opening it
mkdir $R/dev/pts $R/dev/shm $R/run/sysctl
mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts $R/dev/pts
ln -s pts/ptmx $R/dev/ptmx
mount -t proc proc $R/proc
mount --bind $R/proc/sys $R/proc/sys
mount --bind $R/proc/sys/net $R/proc/sys/net
mount -o remount,bind,ro $R/proc/sys
for knob in $SHARED_SYSCTLS; do
    copy=$R/run/sysctl/$(echo $knob | tr / .)
    cat /proc/sys/$knob >$copy
    mount --bind $copy $R/proc/sys/$knob
done
cat /proc/sys/kernel/random/uuid >$R/run/sysctl/boot_id  # the kernel's own is this machine's
mount --bind $R/run/sysctl/boot_id $R/proc/sys/kernel/random/boot_id
mount -t sysfs -o ro sysfs $R/sys
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mount -t cgroup2 cgroup2 $R/sys/fs/cgroup
else
    mount -t tmpfs -o mode=755 tmpfs $R/sys/fs/cgroup
    for c in $(cut -d: -f2 /proc/self/cgroup); do
        mkdir $R/sys/fs/cgroup/${c#name=}
        case $c in name=*) options=none,$c ;; *) options=$c ;; esac
        mount -t cgroup -o $options cgroup $R/sys/fs/cgroup/${c#name=}
    done
    mkdir $R/sys/fs/cgroup/unified
    mount -t cgroup2 cgroup2 $R/sys/fs/cgroup/unified
fi
cd $R
mkdir -p .old
pivot_root . .old
umount -l /.old
rmdir /.old
mount --make-rshared /
# Not by `env`: the Rust one starts a child, which would not be PID 1.
export container=lab
# In a container systemd takes its arguments for the kernel's. From 256 on, cgroup v1 needs this one.
exec setpriv --bounding-set -sys_time,-sys_module /sbin/init SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1
