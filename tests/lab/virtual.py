"""Hosts with a kernel of their own, under qemu's software emulation.

They have what a host in namespaces lacks: cgroup v2, modules, swap, a clock, AppArmor or SELinux,
and a page cache that a power cut loses. One of them keeps two cores busy.
"""

from __future__ import annotations

import shutil
import uuid
from pathlib import Path

from . import debian
from .cache import stocked
from .machine import Word, call, remove

# The kinds of such hosts, with what each adds to the kernel's command line.
KINDS = {"vm": "", "vm-selinux": "security=selinux enforcing=1"}
PACKAGES = (
    "linux-image-amd64,initramfs-tools,zstd,udev,systemd-resolved,libpam-systemd,e2fsprogs,tzdata,"
    "apparmor,selinux-policy-default,policycoreutils,systemd-zram-generator"
)
# With two emulated CPUs, a boot now and then panics while the kernel patches its own code (an int3
# oops), and panic=1 then boots again. The last two only save time: under emulation, page-table
# isolation and zeroing are dear.
KERNEL_OPTIONS = "root=/dev/vda ro console=ttyS0 quiet panic=1 mitigations=off init_on_alloc=0"
# The swap file is not of zeros, since mke2fs would make holes of those, and swapon refuses holes.
CUSTOMISE = """
contexts=etc/selinux/default/contexts/files/file_contexts
chroot . ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
echo 'KexAlgorithms curve25519-sha256' >etc/ssh/sshd_config.d/quick.conf
ln -sf ../run/systemd/resolve/stub-resolv.conf etc/resolv.conf
echo '127.0.0.1 localhost' >etc/hosts
rm -f etc/hostname var/lib/dbus/machine-id .autorelabel
chroot . systemctl -q enable systemd-networkd systemd-resolved systemd-network-generator
printf '[zram0]\\nzram-size = 128\\n' >etc/systemd/zram-generator.conf
(umask 077; head -c 64M /dev/urandom >swapfile); mkswap -q swapfile
printf '%s\\n' '/dev/vda / ext4 defaults 0 1' '/swapfile none swap sw 0 0' >etc/fstab
echo '/swapfile -- system_u:object_r:swapfile_t:s0' >$contexts.local
chroot . setfiles /$contexts /
"""


def image() -> Path:
    """A folder with the kernel, the initrd, the disk under every such host, and its host key."""

    def fill(folder: Path) -> None:
        call(Path(__file__).with_name("prepare"), "qemu-system-x86", "qemu-utils", "e2fsprogs")
        root = folder / "root"
        debian.bootstrap(root, debian.NEWER_SUITE, PACKAGES, CUSTOMISE)
        shutil.copy(next(root.glob("boot/vmlinuz-*")), folder / "kernel")
        shutil.copy(next(root.glob("boot/initrd.img-*")), folder / "initrd")
        shutil.copy(root / "etc/ssh/ssh_host_ed25519_key.pub", folder / "host_key.pub")
        call("mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk.img", "20G")
        remove(root)

    return stocked("virtual", fill)


def make_disk(disk: Path) -> Path:
    """Fill a new host's folder, and return its public host key."""
    disk.mkdir(parents=True)
    base = ["-F", "raw", "-b", str(image() / "disk.img")]
    call("qemu-img", "create", "-q", "-f", "qcow2", *base, disk / "disk.qcow2")
    (disk / "uuid").write_text(str(uuid.uuid4()))
    return image() / "host_key.pub"


def qemu(disk: Path, kind: str, address: str, gateway: str, mac: str) -> list[Word]:
    """The command that runs a host, on the tap device that is named as its folder is."""
    host = disk.name
    network = f"ip={address}::{gateway}:255.255.255.0::eth0:off:{gateway} net.ifnames=0"
    options = {
        "-accel": "tcg,thread=multi",
        "-machine": "q35",
        "-cpu": "Westmere",
        "-smp": "2",
        "-m": "4G",
        "-display": "none",
        "-serial": f"file:{disk}/console.log",
        "-uuid": (disk / "uuid").read_text(),
        "-kernel": str(image() / "kernel"),
        "-initrd": str(image() / "initrd"),
        "-append": f"{KERNEL_OPTIONS} {KINDS[kind]} {network} systemd.hostname={host}",
        "-drive": f"file={disk}/disk.qcow2,if=virtio,cache=unsafe",
        "-netdev": f"tap,id=net,ifname={host},script=no,downscript=no",
        "-device": f"virtio-net-pci,netdev=net,mac={mac},romfile=",
    }
    words = [word for option in options.items() for word in option]
    return ["qemu-system-x86_64", "-nodefaults", "-device", "virtio-rng-pci", *words]
