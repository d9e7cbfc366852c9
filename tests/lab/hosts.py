"""The hosts of one lab, and the bridge that joins them to the bastion and to nothing else."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
from pathlib import Path
from typing import Any

from . import cgroups, debian, virtual
from .machine import HOME, LabError, Word, call, capture, checked, remove, wait_until

BASTION = "192.0.2.1"
# Hosts from this one on are on a second subnet. The bastion routes between the two, and no further.
FAR_HOSTS, FAR_SUBNET = 200, "198.51.100"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
BOOT = Path(__file__).resolve().with_name("boot.sh")
NAMESPACES = Path("/run/netns")


class Lab:
    """Hosts node1, node2, ... at 192.0.2.11 and up. Labs with different names never meet.

    Log in as root with `key`, or as `ops` with the password `lab-password`, which sudo wants too.
    All state is on disk, so another process can take over a lab by its name. A host that reboots
    comes back while the process that booted it lives, unless it is in `stays_down`.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or os.environ.get("LAB") or "default"
        if not re.fullmatch(r"\w[\w-]*", self.name):
            raise LabError(f"a lab's name is letters, digits, _ and -, not {self.name!r}")
        self.folder = HOME / "labs" / self.name
        self.known_hosts = self.folder / "known_hosts"
        self._net = f"kubexm-{self.name}"
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._power = threading.RLock()
        self.stays_down: set[str] = set()

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *error: object) -> None:
        self.down()

    @property
    def key(self) -> Path:
        return debian.root_key()

    def address(self, host: str) -> str:
        return f"{FAR_SUBNET if _is_far(host) else '192.0.2'}.{_last_byte(host)}"

    # Power.

    def up(self, count: int) -> None:
        """Replace whatever this lab held with `count` fresh hosts."""
        self.down()
        self._make_bridge()
        hosts = [f"node{number}" for number in range(1, count + 1)]
        for host in hosts:
            self._boot(host)
        for host in hosts:
            self._await_ssh(host)

    def start(self, host: str, suite: str = debian.HOST_SUITE) -> None:
        """Boot a stopped host, or a new one, and wait until it takes logins.

        `suite` is a Debian suite, or one of virtual.KINDS for a host with a kernel of its own.
        """
        if not (NAMESPACES / self._net).exists():
            self._make_bridge()
        if not self._disk(host).exists():
            self._make_disk(host, suite)
        with self._power:
            if not self._launcher(host):
                self.stop(host)  # one that shut itself down still has its network and cgroups
                self._boot(host)
        self._await_ssh(host)

    def stop(self, host: str) -> None:
        """Cut a host's power. Its disk stays."""
        with self._power:
            self._cut_power(host)

    def _cut_power(self, host: str) -> None:
        record = self._disk(host) / "cgroups"
        groups = [Path(line) for line in record.read_text().splitlines()] if record.exists() else []

        def has_died() -> bool:
            for group in groups:
                cgroups.thaw(group)
            return not self._launcher(host)

        pid = self._init(host) or self._launcher(host)  # the second is a virtual host's qemu
        if pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            if not wait_until(has_died, 120, pause=0.02):
                raise LabError(f"{host} (process {pid}) does not die")
        if host in self._children:
            self._children.pop(host).wait()
        # Deleting the namespace would free the link too, but only some time later.
        capture("ip", "-n", self._net, "link", "del", host)
        capture("ip", "netns", "del", f"{self._net}.{host}")
        for group in groups:
            cgroups.delete(group)

    def wipe(self, host: str, suite: str = debian.HOST_SUITE) -> None:
        """Reinstall a host: a fresh disk and a new host key, which `known_hosts` follows."""
        self.stop(host)
        remove(self._disk(host))
        self.start(host, suite)

    def renumber(self, host: str, address: str) -> None:
        """Give a running host another address on its subnet, until its next boot."""
        changes = ["addr flush dev eth0", f"addr add {address}/24 dev eth0"]
        _ip(f"{self._net}.{host}", *changes, f"route add default via {BASTION}")

    def down(self) -> None:
        for disk in self.folder.glob("node*"):
            self.stop(disk.name)
        capture("ip", "netns", "del", self._net)
        remove(self.folder)

    # Running things.

    def command(self, *argv: Word) -> list[str]:
        """`argv`, made to run on the bastion: the only place where lab addresses mean the lab."""
        return ["nsenter", f"--net={NAMESPACES / self._net}", *map(str, argv)]

    def run(self, *argv: Word, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run `argv` on the bastion, capturing text. A failure is the caller's to judge."""
        return capture(*self.command(*argv), **options)

    def host_command(self, host: str, *argv: Word) -> list[str]:
        """`argv`, made to run as root on a host. Only a virtual one needs SSH for that."""
        if self._is_virtual(host):
            return self._ssh(host, shlex.join(map(str, argv)))
        pid = self._init(host)
        if not pid:
            raise LabError(f"{host} is not running")
        return [
            "nsenter",
            "--target",
            str(pid),
            "--all",
            "env",
            "-i",
            f"PATH={PATH}",
            "HOME=/root",
            *map(str, argv),
        ]

    def sh(self, host: str, script: str, check: bool = True) -> str:
        """Run a script on a host for its output. With `check`, any failing line raises."""
        done = capture(*self.host_command(host, "sh", "-ec" if check else "-c", script))
        return checked(done) if check else done.stdout.strip()

    def put(self, host: str, local_path: Word, remote_path: Word) -> None:
        """Copy a file to a host, with its mode, making the folders on the way."""
        mode = f"{os.stat(local_path).st_mode & 0o777:o}"
        script = 'mkdir -p "$(dirname "$1")"; cat >"$1"; chmod "$2" "$1"'
        with open(local_path, "rb") as source:
            call(
                *self.host_command(host, "sh", "-ec", script, "sh", remote_path, mode), stdin=source
            )

    def install(self, host: str, *packages: str) -> None:
        """Install Debian packages on a running host, which cannot fetch them itself."""
        disk = self._disk(host)
        suite = (disk / "suite").read_text()
        debs = debian.debs_for(disk / "var/lib/dpkg/status", *packages, suite=suite)
        for deb in debs:
            self.put(host, deb, f"/var/tmp/lab-debs/{deb.name}")
        if debs:  # apt, because one `dpkg -i` cannot order packages that pre-depend on each other
            self.sh(
                host,
                "DEBIAN_FRONTEND=noninteractive apt-get -qq install "
                "/var/tmp/lab-debs/*.deb; rm -r /var/tmp/lab-debs",
            )

    # Booting.

    def _disk(self, host: str) -> Path:
        _last_byte(host)  # refuse a name that could point outside the lab's folder
        return self.folder / host

    def _is_virtual(self, host: str) -> bool:
        return (self._disk(host) / "disk.qcow2").exists()

    def _ssh(self, host: str, script: str) -> list[str]:
        options = ["IdentitiesOnly=yes", "BatchMode=yes", f"UserKnownHostsFile={self.known_hosts}"]
        options += ["ConnectTimeout=30", "ServerAliveInterval=20"]
        login = ["-F", "none", "-i", str(self.key), *(f"-o{each}" for each in options)]
        return self.command("ssh", *login, f"root@{self.address(host)}", script)

    def _make_bridge(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        # Hosts cannot load modules. This fails harmlessly where they are built in.
        capture("sh", "-c", "modprobe -a overlay br_netfilter nf_conntrack nf_tables")
        call("ip", "netns", "add", self._net)
        _ip(
            self._net,
            "link set lo up",
            f"link add br0 address {_mac(1)} type bridge",
            f"addr add {BASTION}/24 dev br0",
            "link set br0 up",
            f"link add br1 address {_mac(2)} type bridge",
            f"addr add {FAR_SUBNET}.1/24 dev br1",
            "link set br1 up",
        )
        call(
            *self.command(
                "sysctl", "-qw", "net.ipv4.ip_forward=0", "net.bridge.bridge-nf-call-iptables=0"
            )
        )

    def _make_disk(self, host: str, suite: str = debian.HOST_SUITE) -> None:
        disk = self._disk(host)
        is_virtual = suite in virtual.KINDS
        key = virtual.make_disk(disk) if is_virtual else self._make_overlay(host, suite)
        (disk / "suite").write_text(suite)
        self._trust(self.address(host), key.read_text())

    def _make_overlay(self, host: str, suite: str) -> Path:
        """Fill a new host's folder, and return its public host key."""
        disk = self._disk(host)
        etc = disk / "upper/etc"
        # These become the host's / and /etc, so the caller's umask must not shape them.
        call("install", "-d", disk / "root", disk / "work", etc / "ssh")
        call("cp", "-a", debian.rootfs(suite) / "var", disk / "var")
        for name, text in {"hostname": host, "hosts": "127.0.0.1 localhost"}.items():
            (etc / name).write_text(text + "\n")
            (etc / name).chmod(0o644)
        key = etc / "ssh/ssh_host_ed25519_key"
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", host, "-f", key)
        return key.with_suffix(".pub")

    def _trust(self, address: str, key: str) -> None:
        lines = self.known_hosts.read_text().splitlines(True) if self.known_hosts.exists() else []
        others = [line for line in lines if not line.startswith(f"{address} ")]
        self.known_hosts.write_text("".join([*others, f"{address} {key}"]))

    def _plug_in(self, host: str) -> Path:
        net, is_far = f"{self._net}.{host}", _is_far(host)
        if is_far:
            call(*self.command("sysctl", "-qw", "net.ipv4.ip_forward=1"))
        call("ip", "netns", "add", net)
        _ip(
            self._net,
            f"link add {host} type veth peer name eth0 netns {net}",
            f"link set {host} master br{int(is_far)} up",
        )
        # The same MAC at every boot, or neighbours would talk to the old one for a while.
        _ip(
            net,
            "link set lo up",
            f"link set eth0 address {_mac(_last_byte(host))} up",
            f"addr add {self.address(host)}/24 dev eth0",
            f"route add default via {f'{FAR_SUBNET}.1' if is_far else BASTION}",
        )
        return NAMESPACES / net

    def _in_qemu(self, host: str) -> list[Word]:
        others = [each.parent.name for each in self.folder.glob("node*/disk.qcow2")]
        if running := [name for name in others if self._launcher(name)]:
            raise LabError(f"{running[0]} is emulated already, and only one host may be")
        _ip(self._net, f"tuntap add {host} mode tap", f"link set {host} master br0 up")
        disk, mac = self._disk(host), _mac(_last_byte(host))
        kind = (disk / "suite").read_text()
        return [*self.command(*virtual.qemu(disk, kind, self.address(host), BASTION, mac))]

    def _in_namespaces(self, host: str) -> list[Word]:
        disk = self._disk(host)
        groups = cgroups.paths(f"{self._net}.{host}")
        # Recorded, because whoever stops the host may sit in other cgroups than we do.
        (disk / "cgroups").write_text("\n".join(map(str, groups)))
        for group in groups:
            cgroups.create(group)
        return [
            "nsenter",
            f"--net={self._plug_in(host)}",
            "unshare",
            "--mount",
            "--pid",
            "--uts",
            "--ipc",
            "--fork",
            "--kill-child",
            "sh",
            BOOT,
            debian.rootfs((disk / "suite").read_text()),
            disk,
            *groups,
        ]

    def _boot(self, host: str) -> None:
        disk = self._disk(host)
        if not disk.exists():
            self._make_disk(host)
        argv = self._in_qemu(host) if self._is_virtual(host) else self._in_namespaces(host)
        with open(disk / "boot.log", "w") as log:
            child = subprocess.Popen(
                argv,
                env={"PATH": PATH},
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._children[host] = child
        (disk / "pid").write_text(f"{child.pid} {_start_time(child.pid)}")
        threading.Thread(target=self._boot_again, args=[host, child], daemon=True).start()

    def _boot_again(self, host: str, child: subprocess.Popen[bytes]) -> None:
        """The kernel ends a PID namespace that asks for a reboot with SIGHUP."""
        has_rebooted = child.wait() == -signal.SIGHUP
        with self._power:
            if has_rebooted and self._children.get(host) is child:
                self._cut_power(host)
                if host not in self.stays_down:
                    self._boot(host)

    def _await_ssh(self, host: str) -> None:
        def answers() -> bool:
            if not self._launcher(host):
                log = (self._disk(host) / "boot.log").read_text()
                raise LabError(f"{host} died while booting:\n{log}")
            # Until systemd removes /run/nologin, only root may log in.
            return not capture(*self._ssh(host, "test ! -e /run/nologin")).returncode

        seconds, pause = (600, 2) if self._is_virtual(host) else (120, 0.2)
        if not wait_until(answers, seconds, pause):
            raise LabError(f"{host} booted, but does not answer on SSH")

    def _launcher(self, host: str) -> int | None:
        """The process that holds a host, if it lives. Its start time tells a reused PID."""
        try:
            pid, started = map(int, (self._disk(host) / "pid").read_text().split())
        except (OSError, ValueError):
            return None
        return pid if _start_time(pid) == started else None

    def _init(self, host: str) -> int | None:
        """The host's PID 1, as this machine numbers it."""
        pid = self._launcher(host)
        try:
            return int(Path(f"/proc/{pid}/task/{pid}/children").read_text()) if pid else None
        except (OSError, ValueError):
            return None


def _last_byte(host: str) -> int:
    match = re.fullmatch(r"node([1-9][0-9]*)", host)
    if not match or int(match[1]) > 240:
        raise LabError(f"hosts are called node1 to node240, not {host!r}")
    return 10 + int(match[1])


def _is_far(host: str) -> bool:
    return _last_byte(host) >= 10 + FAR_HOSTS


def _mac(last_byte: int) -> str:
    return f"02:00:c0:00:02:{last_byte:02x}"


def _ip(namespace: str, *commands: str) -> None:
    call("ip", "-n", namespace, "-batch", "-", input="\n".join(commands) + "\n")


def _start_time(pid: int) -> int | None:
    """When a process started, in clock ticks, unless it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else int(fields[18])
