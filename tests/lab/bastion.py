"""An operator on the bastion: a folder with the archive, a cluster file and a bundle."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence, TypeVar

from . import stock
from .cluster import cluster_file
from .hosts import Lab
from .machine import LabError
from .traffic import Kubectl

T = TypeVar("T")
PLANE, WORKER = ("control-plane", "etcd"), ("worker",)
VERSION = "1.34.3"
ETCDCTL = (
    "etcdctl --endpoints https://127.0.0.1:2379 --cacert /etc/kubernetes/pki/etcd/ca.crt "
    "--cert /etc/kubernetes/pki/etcd/peer.crt --key /etc/kubernetes/pki/etcd/peer.key"
)
# Less the logs, what systemd and sshd keep, and the tables that iptables leaves empty.
FOOTPRINT = r"""find /etc /opt /root /usr/local /usr/libexec /var/lib /var/log /var/backups \
  \( -path /var/lib/systemd -o -path /var/log/journal -o -name .pwd.lock \) -prune -o -print | sort
cat /etc/hosts /proc/sys/net/ipv4/ip_forward /proc/sys/net/bridge/bridge-nf-call-iptables
iptables-save | grep -E '^(-A|:.* - )' | sort; ls /sys/class/net; ip route; ip netns
ps -eo comm | grep -E 'kube|containerd|etcd|sleep' || :"""


def shape(planes: int, workers: int) -> dict[str, Sequence[str]]:
    return {
        f"node{number}": PLANE if number <= planes else WORKER
        for number in range(1, planes + workers + 1)
    }


def old_bundle() -> Path:
    """One minor before VERSION, with an older containerd and etcd."""
    return stock.bundle_folder("1.33.4", containerd="1.7", etcd="3.5.16")


def eventually(attempt: Callable[[], T], seconds: float = 120) -> T:
    """The first result that is true. Failures of lab commands count as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := attempt():
                return result
            last = f"last result: {result!r}"
        except LabError as error:
            last = str(error)
        if time.monotonic() > deadline:
            raise LabError(f"not so after {seconds} s; {last}")
        time.sleep(1)


class Operator:
    """`spec` is the cluster file's; it is written out before each command."""

    def __init__(self, lab: Lab, folder: Path, pyz: Path) -> None:
        self.lab, self.folder = lab, folder
        self.file = "cluster.json"
        self.patience = 900  # seconds for one command
        self.cache = folder / "cache"
        self.environment = {
            **os.environ,
            "NO_PROXY": "*",
            "no_proxy": "*",
            "XDG_CACHE_HOME": str(self.cache),
            "PYTHONDONTWRITEBYTECODE": "",  # as Python comes
        }
        self.document = cluster_file(lab, {})
        self.spec = self.document["spec"]
        self.work_dir = folder / ".kubexm/lab"
        self.kubectl = Kubectl(
            lab, stock.bundle_folder(VERSION) / "amd64/bin/kubectl", self.work_dir / "kubeconfig"
        )
        self.use(pyz)

    def use(self, pyz: Path) -> None:
        shutil.copy(pyz, self.folder / "kubexm.pyz")

    def list_hosts(self, roles: Mapping[str, Sequence[str]]) -> None:
        self.spec["hosts"] = cluster_file(self.lab, roles)["spec"]["hosts"]

    def boot(self, roles: Mapping[str, Sequence[str]], bundle: Path | None = None) -> None:
        """Fresh hosts, all listed in the file."""
        self.lab.up(len(roles))
        self.list_hosts(roles)
        self.spec["global"]["bundle"] = str(bundle or stock.bundle_folder(VERSION))

    def start(
        self, *arguments: str | Path, file: bool = True, stderr: int = subprocess.STDOUT
    ) -> subprocess.Popen[str]:
        (self.folder / "cluster.json").write_text(json.dumps(self.document, indent=1))
        words = list(arguments)
        end = words.index("--") if "--" in words else len(words)
        words[end:end] = ["-f", self.file] if file else []
        # A shell starts background jobs, such as a test run, with Ctrl-C ignored.
        argv = ["env", "--default-signal=INT", sys.executable, "kubexm.pyz", *words]
        return subprocess.Popen(
            self.lab.command(*argv),
            cwd=self.folder,
            env=self.environment,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
        )

    def run(self, *arguments: str | Path, status: int = 0, file: bool = True) -> str:
        """All that the command printed. Any other exit status than `status` raises."""
        return self._stdout(arguments, status, file, subprocess.STDOUT)

    def run_json(self, *arguments: str, status: int | None = 0) -> Any:
        """Standard output under --json, which holds nothing else. A `status` of None takes any."""
        return json.loads(self._stdout((*arguments, "--json"), status, True, subprocess.PIPE))

    def _stdout(
        self, arguments: Sequence[str | Path], status: int | None, file: bool, stderr: int
    ) -> str:
        began = time.monotonic()
        with self.start(*arguments, file=file, stderr=stderr) as process:
            try:
                output, errors = process.communicate(timeout=self.patience)
            finally:
                process.kill()
        print(
            f"kubexm {' '.join(map(str, arguments))}: exit {process.returncode} after "
            f"{time.monotonic() - began:.0f} s",
            flush=True,
        )
        if status not in (None, process.returncode):
            printed = output + (errors or "")
            lines = [line for line in printed.splitlines() if "already done (" not in line]
            raise LabError(f"exit {process.returncode}, not {status}:\n" + "\n".join(lines[-70:]))
        return output

    def kill_at(
        self,
        command: Sequence[str],
        step: str,
        delay: float = 0,
        action: Callable[[], object] | None = None,
        changed: bool = False,
    ) -> None:
        """Run until a line matches `step`; then kill -9, or do `action` and let the run end."""
        with self.start(*command, "-v") as process:
            assert process.stdout
            seen = []
            for line in process.stdout:
                seen.append(line)
                if re.search(step, line) and ("changed" in line or not changed):
                    break
            else:
                raise LabError(f"the run ended before {step!r}:\n" + "".join(seen[-40:]))
            time.sleep(delay)
            (action or process.kill)()
            process.communicate(timeout=self.patience)

    def kill_when(self, command: Sequence[str], host: str, condition: str) -> None:
        """Run until a script succeeds on `host`; then kill -9."""
        with self.start(*command) as process:
            try:
                eventually(lambda: self.lab.sh(host, f"{condition} && echo so"), 300)
            finally:
                process.kill()

    def reboot(self, host: str) -> None:
        """By cutting its power."""
        self.lab.stop(host)
        self.lab.start(host)

    def etcdctl(self, host: str, arguments: str) -> str:
        return self.lab.sh(host, f"{ETCDCTL} {arguments}")

    def status(self, status: int = 0, deep: bool = False) -> dict[str, Any]:
        return dict(self.run_json("status", *(["--deep"] if deep else []), status=status))

    def outcomes(self, status: str) -> dict[str, str]:
        """Of the last run: each host with a job of that status, and the first one's message."""
        jobs = [job for node in self.result().values() for job in node["hostResults"].values()]
        return {job["hostName"]: job["message"] for job in jobs[::-1] if job["status"] == status}

    def proved(self) -> list[str]:
        """The nodes that the last run proved."""
        jobs = self.result()["prove-services.record-the-proof"]["hostResults"]
        return [
            name for name, job in jobs.items() if job["status"] == "Success" and not job["skipped"]
        ]

    def result(self) -> dict[str, Any]:
        return dict(json.loads((self.work_dir / "result.json").read_text())["nodeResults"])

    def changes(self) -> dict[str, list[str]]:
        """Of the last run: the hosts on which each step was not skipped, mere looking aside."""
        looks = ("wait for", "look for", "check ", "read ")
        found = {
            f"{node['stepName']} ({name})": [
                host for host, each in node["hostResults"].items() if not each["skipped"]
            ]
            for name, node in self.result().items()
            if not node["stepName"].startswith(looks)
        }
        return {name: hosts for name, hosts in found.items() if hosts}

    def read(self, host: str, path: str) -> bytes:
        return subprocess.check_output(self.lab.host_command(host, "cat", path))

    def forget(self) -> None:
        """Lose the bastion's work directory."""
        shutil.rmtree(self.work_dir)

    def get(self, *arguments: str) -> Any:
        return json.loads(self.kubectl("get", *arguments, "-o", "json", "--request-timeout=10s"))

    def ready_nodes(self) -> list[str]:
        return [
            node["metadata"]["name"]
            for node in self.get("nodes")["items"]
            if any(
                each["type"] == "Ready" and each["status"] == "True"
                for each in node["status"]["conditions"]
            )
        ]

    def apply(self, *items: Mapping[str, Any]) -> None:
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        eventually(lambda: self.kubectl("apply", "-f", "-", input=listing))

    def authorities(self, *hosts: str) -> set[str]:
        return {self.lab.sh(host, "sha256sum </etc/kubernetes/pki/ca.crt") for host in hosts}

    def processes(self, *hosts: str) -> dict[str, str]:
        """What a restart would change: the IDs of the services' and the containers' processes."""
        script = (
            "systemctl show -p MainPID containerd kubelet etcd kubexm-routes; "
            "grep -H . /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/init.pid"
        )
        return {host: self.lab.sh(host, script) for host in hosts}

    def versions(self) -> tuple[set[tuple[str, str]], set[str]]:
        """Those of the nodes' kubelets and runtimes, and of etcd's members."""
        status, width = self.status(), len("containerd://2.1")
        nodes = {(node["kubelet"], node["runtime"][:width]) for node in status["nodes"]}
        return nodes, {member["version"] for member in status["etcd"]}

    def footprint(self, host: str) -> list[str]:
        """All that `delete` must put back as it was."""
        return self.lab.sh(host, FOOTPRINT).splitlines()
