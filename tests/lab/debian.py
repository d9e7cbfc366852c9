"""What the lab takes from Debian: the hosts' root file system, and packages of any suite."""

from __future__ import annotations

import hashlib
import tempfile
from datetime import date
from functools import partial
from pathlib import Path

from .cache import stocked
from .machine import LabError, Word, call

HOST_SUITE = "bookworm"
# The habits of Ubuntu 26.04 and of RHEL. A later suite's systemd would not boot on cgroup v1.
NEWER_SUITE = "trixie"
NEWER_PACKAGES = "sudo-rs,rust-coreutils,firewalld,network-manager"
HOST_PACKAGES = (
    "systemd,systemd-sysv,dbus,openssh-server,sudo,iproute2,iptables,nftables,netbase,"
    "conntrack,procps,kmod,ca-certificates,curl"
)
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
CUSTOMISE = """
chroot . useradd -m -s /bin/bash -G sudo ops
echo ops:lab-password | chroot . chpasswd
install -D -m 600 "$1" root/.ssh/authorized_keys
chroot . systemctl -q mask getty.target apt-daily.timer apt-daily-upgrade.timer \
    fstrim.timer e2scrub_reap.service systemd-binfmt.service
rm -f etc/ssh/ssh_host_* etc/apt/apt.conf.d/99* etc/resolv.conf
: >etc/machine-id
: >etc/apt/sources.list
echo 'nameserver 192.0.2.1' >etc/resolv.conf
"""
# NetworkManager leaves alone what the lab has set up, and would manage any other link.
CUSTOMISE_NEWER = """
ln -sf "$(chroot . sh -c 'command -v sudo-rs')" usr/bin/sudo
for tool in $(chroot . dpkg -L rust-coreutils | grep 'coreutils/[^/]*$' | grep ^/usr/lib); do
    [ -d ".$tool" ] || [ ! -e "usr/bin/${tool##*/}" ] || ln -sf "$tool" "usr/bin/${tool##*/}"
done
printf '[main]\\ndns=none\\n[keyfile]\\nunmanaged-devices=interface-name:eth0\\n' \
    >etc/NetworkManager/conf.d/00-lab.conf
chroot . systemctl -q mask NetworkManager-wait-online.service
"""


def root_key() -> Path:
    """The private key that logs in as root on every host."""

    def fill(folder: Path) -> None:
        call(
            "ssh-keygen",
            "-q",
            "-t",
            "ed25519",
            "-N",
            "",
            "-C",
            "lab",
            "-f",
            "id_ed25519",
            cwd=folder,
        )

    return stocked("key", fill) / "id_ed25519"


def bootstrap(folder: Path, suite: str, packages: str, customise: str) -> None:
    """Install a host's system in a folder, with further packages, and run a script there."""
    included = f"--include={HOST_PACKAGES},{packages}".rstrip(",")
    # In a mount namespace, so that an interrupted run leaves no /proc or /dev mounted here.
    call(
        "unshare", "--mount", "mmdebstrap", "--variant=apt", included, suite, folder, _source(suite)
    )
    call("sh", "-ec", CUSTOMISE + customise, "sh", f"{root_key()}.pub", cwd=folder)


def rootfs(suite: str = HOST_SUITE) -> Path:
    """The read-only layer under a host. It has no package source, and the usual one no Python."""
    if suite == NEWER_SUITE:
        fill = partial(bootstrap, suite=suite, packages=NEWER_PACKAGES, customise=CUSTOMISE_NEWER)
        return stocked(f"rootfs-{suite}", fill)
    return stocked("rootfs", partial(bootstrap, suite=suite, packages="", customise=""))


def unpacked(suite: str, *packages: str) -> Path:
    """The files of exactly these packages, installed nowhere."""

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as downloads:
            call(*_apt_get(suite), "download", *packages, cwd=downloads)
            for deb in Path(downloads).glob("*.deb"):
                call("dpkg", "-x", deb, folder)

    return stocked(f"debian/{suite}-{'+'.join(packages)}", fill)


def debs_for(status: Path, *packages: str, suite: str = HOST_SUITE) -> list[Path]:
    """The .deb files that a host with this dpkg status file lacks to have `packages`."""

    def fill(folder: Path) -> None:
        call(
            *_apt_get(suite),
            f"-oDir::State::Status={status}",
            f"-oDir::Cache::Archives={folder}",
            "install",
            "--download-only",
            "--no-install-recommends",
            *packages,
        )

    digest = hashlib.sha256(status.read_bytes()).hexdigest()[:12]
    return sorted(stocked(f"debs/{'+'.join(packages)}-{digest}", fill).glob("*.deb"))


def _source(suite: str) -> str:
    """An apt source line for `suite`, on the mirror that this machine already uses."""
    mirrors = call("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise LabError("apt knows no Debian mirror: run tests/lab/prepare")
    return f"deb [signed-by={KEYRING}] {mirrors[0]} {suite} main"


def _apt_get(suite: str) -> list[Word]:
    """An apt-get that sees only `suite`, and leaves this machine's own lists alone."""

    def command(folder: Path) -> list[Word]:
        settings = {
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State": folder,
            "Dir::State::Status": "/dev/null",
            "Dir::Cache": folder,
            "Dir::Cache::pkgcache": "",
            "Dir::Cache::srcpkgcache": "",
            "APT::Sandbox::User": "root",
            "Acquire::Retries": 5,
        }
        return ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]

    def fill(folder: Path) -> None:
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "sources.list").write_text(_source(suite) + "\n")
        call(*command(folder), "update", "--error-on=any")

    # Mirrors drop replaced packages, so yesterday's list may name files that are gone.
    return command(stocked(f"apt/{suite}-{date.today()}", fill))
