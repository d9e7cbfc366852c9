"""The steps of the demo. Start it with examples/demo, which sets the machine up first."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import build_zipapp
from lab import Kubectl, Lab, LabError, check_traffic, cluster_file, import_busybox, stock

ROLES = {"node1": ["control-plane", "etcd"], "node2": ["worker"], "node3": ["worker"]}
KUBECTL = "amd64/bin/kubectl"


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def lab_bundle() -> Path:
    say("Building a bundle (the first time, this downloads Kubernetes)")
    return stock.bundle_folder("1.34.3")


def copy_kubectl(bundle: Path, target: Path) -> None:
    try:
        if bundle.is_dir():
            shutil.copyfile(bundle / KUBECTL, target)
        else:
            with tarfile.open(bundle) as tar:
                members = {os.path.normpath(member.name): member for member in tar}
                source = tar.extractfile(members[KUBECTL])
                target.write_bytes(source.read() if source else b"")
    except (OSError, KeyError, tarfile.TarError):
        raise LabError(f"{bundle} is not a bundle: cannot read {KUBECTL} in it") from None
    target.chmod(0o755)


def create(lab: Lab, bundle: Path, folder: Path) -> None:
    build_zipapp.build(folder / "kubexm.pyz")
    (folder / "cluster.json").write_text(json.dumps(cluster_file(lab, ROLES, "demo"), indent=2))
    command = ["python3", "kubexm.pyz", "create", "-f", "cluster.json", "--bundle", str(bundle)]
    say(" ".join(command))
    # In its own session, so that it gets one interrupt however the demo is stopped.
    process = subprocess.Popen(lab.command(*command), cwd=folder, start_new_session=True)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        process.wait()
        raise
    if status:
        raise LabError(f"kubexm ended with status {status}")


def show(lab: Lab, kubectl: Kubectl) -> None:
    say("kubectl get nodes -o wide")
    print(kubectl("get", "nodes", "-o", "wide"))
    say("A pod on node3 asks a pod on node2 for a page, by Service name")
    for host in ("node2", "node3"):
        import_busybox(lab, host)  # a bundle from elsewhere has no image for these pods
    page = check_traffic(kubectl, server="node2", client="node3")
    kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=60s")  # status lags
    print(kubectl("get", "pods", "-o", "wide"))
    print(f"\nclient-node3$ wget -qO- http://web-node2\n{page}")


def demo(bundle: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, Lab(f"demo-{os.getpid()}") as lab:
        folder = Path(scratch)
        copy_kubectl(bundle, folder / "kubectl")
        say("Booting three hosts with no route out")
        lab.up(len(ROLES))
        create(lab, bundle, folder)
        show(lab, Kubectl(lab, folder / "kubectl", folder / ".kubexm/demo/kubeconfig"))
        say("Removing the hosts")


def interrupt(*_: object) -> None:
    """Unwind, so that the hosts are removed, and let no second signal cut that short."""
    on_signals(signal.SIG_IGN)
    raise KeyboardInterrupt


def on_signals(handler: signal._HANDLER) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


if __name__ == "__main__":
    on_signals(interrupt)
    try:
        demo(Path(sys.argv[1]).resolve() if sys.argv[1:] else lab_bundle())
    except LabError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
