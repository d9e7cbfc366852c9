"""Take a cluster through its life on throw-away machines, and print a row for docs/tested.md."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from datetime import date
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import build_zipapp
import kubexm


def describe(cluster: kubexm.Cluster) -> list[str]:
    """The row's cells for the hosts and their settings. It refuses hosts that hold a cluster."""
    with kubexm.connect_read_only(cluster, {"container": "systemd-detect-virt"}) as runtime:
        runtime.require(cluster.hosts)
        if used := kubexm.recorded_hosts(runtime.config.model):
            names = ", ".join(host.name for host in used)
            raise kubexm.InputError(f"{names}: kubexm has a cluster there, which this would erase")
        facts = [runtime.connected[host.name].facts for host in cluster.hosts]
    systems = {
        f"{each.os} {each.os_version} {each.arch}, cgroup v{each.cgroup_version}, "
        f"virtualisation {each.probes['container']}"
        for each in facts
    }
    planes = len(cluster.having("control-plane"))
    shape = f"{kubexm.plural(len(facts), 'host')}, {kubexm.plural(planes, 'control plane')}"
    return [
        "; ".join(sorted(systems)),
        f"{shape}, {cluster.network.plugin}, etcd {cluster.etcd.type}",
    ]


def live(cluster: kubexm.Cluster, scratch: Path) -> tuple[str, str]:
    """The version, and the outcome. After a failure the hosts stay as they are, to be looked at."""
    archive, backup, version = scratch / "kubexm.pyz", scratch / "backup.tar", "unknown"
    build_zipapp.build(archive)
    stages = {
        "create": ["create"],
        "the proof": ["status", "--deep", "--json"],
        "a second run": ["create", "--json"],
        "backup": ["backup", "-o", backup],
        "restore": ["restore", backup, "--yes"],
        "delete": ["delete", "--yes"],
    }
    if cluster.etcd.type == "external":
        del stages["backup"], stages["restore"]
    for title, arguments in stages.items():
        print(f"== {title}", file=sys.stderr, flush=True)
        argv = [sys.executable, archive, *arguments, "-f", cluster.path]
        done = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            print(done.stdout, file=sys.stderr)
            return version, f"**failed** at {title}, with exit {done.returncode}"
        if title == "the proof":
            version = json.loads(done.stdout)["version"]
        if title == "a second run" and not is_idle(json.loads(done.stdout)):
            return version, "**failed**: a second run changed something"
    return version, f"passed {', '.join(stages)}"


def is_idle(result: kubexm.JsonObject) -> bool:
    """Any change to a node would have been followed by its proof."""
    jobs = result["nodeResults"]["prove-pods.start-a-pod"]["hostResults"]
    return all(job["skipped"] for job in jobs.values())


def main() -> int:
    parser = argparse.ArgumentParser("tests/run --cluster", description=__doc__)
    parser.add_argument("file", type=Path, help="a cluster file, with its bundle beside it")
    cluster = kubexm.load_cluster(parser.parse_args().file)
    hosts = "".join(f"\n  {host.name} ({host.address})" for host in cluster.hosts)
    print(f"This installs Kubernetes, and then erases it, on:{hosts}", file=sys.stderr)
    print(f"Type {cluster.name} to go on:", file=sys.stderr)
    if sys.stdin.readline().strip() != cluster.name:
        raise kubexm.InputError("not confirmed, so no host was contacted")
    cells = describe(cluster)
    with tempfile.TemporaryDirectory() as scratch:
        version, outcome = live(cluster, Path(scratch))
    print(f"| {' | '.join([str(date.today()), *cells, version, outcome])} |")
    return 0 if outcome.startswith("passed") else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except kubexm.KubexmError as error:
        print(f"tests/run: {error}", file=sys.stderr)
        sys.exit(2)
