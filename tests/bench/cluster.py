"""A real cluster's `create` and `upgrade`, from a bundle.tar, against kubeadm by hand.

kubexm ends with its proof of traffic, and the scripts once DNS answers a pod. Every run gets fresh
hosts, an empty work directory and no cached bytecode. Booting and packing are not timed.
"""

from __future__ import annotations

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from lab import LabError, stock
from lab.bastion import VERSION, Operator, eventually, shape
from lab.machine import call, remove
from lab.workload import deploy_web, probing

from .measure import Bench, Row, expect, ratio

PROGRAMS = Path(__file__).resolve().with_name("programs")
OLD_VERSION = "1.33.4"
LISTING = (
    "kubectl --kubeconfig /etc/kubernetes/admin.conf --server https://{}:6443 "
    "--request-timeout 10s -n kube-system get nodes,pods -o json"
)
PLANE_LABEL = "node-role.kubernetes.io/control-plane"


def is_ready(item: Any) -> bool:
    return any(
        each["type"] == "Ready" and each["status"] == "True"
        for each in item["status"].get("conditions", ())
    )


def check_cluster(bench: Bench, planes: int, count: int) -> None:
    """The same for both peers. Only the asking is repeated: the first answer must be right."""
    listing = LISTING.format(bench.lab.address("node1"))
    listed = json.loads(eventually(lambda: bench.lab.sh("node1", listing), 30))["items"]
    items = [item for item in listed if "deletionTimestamp" not in item["metadata"]]
    nodes, pods = (
        [
            item["metadata"].get("labels", {})
            for item in items
            if item["kind"] == kind and is_ready(item)
        ]
        for kind in ("Node", "Pod")
    )
    apps = [labels.get("k8s-app") for labels in pods]
    expect("Ready nodes", len(nodes), count)
    expect("Ready control planes", sum(PLANE_LABEL in labels for labels in nodes), planes)
    expect("Ready kube-proxy pods", apps.count("kube-proxy"), count)
    expect("Ready CoreDNS pods", apps.count("kube-dns"), 2)
    versions = {i["status"]["nodeInfo"]["kubeletVersion"] for i in items if i["kind"] == "Node"}
    expect("the kubelets' versions", versions, {f"v{VERSION}"})
    images = [i["spec"]["containers"][0]["image"] for i in items if i["kind"] == "Pod"]
    expect("pods of the old version", [each for each in images if OLD_VERSION in each], [])


def busy_seconds() -> float:
    """For how long this machine's cores have worked since it booted, on average."""
    user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
    ticks = sum(map(int, (user, nice, system, irq, softirq)))
    return ticks / os.sysconf("SC_CLK_TCK") / len(os.sched_getaffinity(0))


class Site:
    """The hosts of one benchmark, and its two ways of working on them."""

    def __init__(self, bench: Bench, planes: int, workers: int) -> None:
        self.bench, self.planes, self.count = bench, planes, planes + workers
        if self.count > bench.most_hosts:
            raise LabError(f"it needs {self.count} hosts")
        self.operator = Operator(bench.lab, bench.folder, bench.pyz)
        self.files, self.bundle = stock.bundle_folder(VERSION), bench.folder / "bundle.tar"
        call(sys.executable, bench.pyz, "bundle", "pack", self.files, "-o", self.bundle)

    def boot(self, bundle: Path) -> None:
        self.operator.boot(shape(self.planes, self.count - self.planes), bundle)

    def settle(self) -> None:
        """Or a run would gain from the caches of the one before, and pay for its writes."""
        remove(self.operator.cache)
        (self.operator.work_dir / "verified.json").unlink(missing_ok=True)
        os.sync()

    def by_kubexm(self, command: str) -> float:
        began = time.monotonic()
        self.operator.run(command, "--bundle", self.bundle)
        seconds = time.monotonic() - began
        check_cluster(self.bench, self.planes, self.count)
        return seconds

    def by_hand(self, script: str) -> float:
        lab = self.bench.lab
        run = self.bench.timed_in_lab(
            *(PROGRAMS / script, self.files / "amd64", f"v{VERSION}", lab.key, lab.known_hosts),
            *(str(self.planes), str(self.count), stock.BUSYBOX_IMAGE),
        )
        print(run.output, end="")
        check_cluster(self.bench, self.planes, self.count)
        return run.seconds


def create(bench: Bench, planes: int, workers: int) -> Iterator[Row]:
    site = Site(bench, planes, workers)

    def create_with(security: dict[str, str]) -> float:
        remove(site.operator.work_dir)
        site.boot(site.bundle)
        site.operator.spec["security"] = security
        site.settle()
        seconds = site.by_kubexm("create")
        expect("proved nodes", len(site.operator.proved()), site.count)
        return seconds

    def by_default() -> dict[str, float]:
        return {"hardened": create_with({})}

    def by_kubexm() -> dict[str, float]:
        first = create_with({"profile": "none"})
        second = site.by_kubexm("create")
        expect("changes by the second create", site.operator.changes(), {})
        began = time.monotonic()
        site.operator.run("exec", "--", "true")
        return {"create": first, "again": second, "exec": time.monotonic() - began}

    def by_hand() -> dict[str, float]:
        site.boot(site.bundle)
        site.settle()
        before = busy_seconds()
        return {"by hand": site.by_hand("kubeadm-by-hand"), "busy": busy_seconds() - before}

    times = bench.take_turns(by_kubexm, by_hand, by_default)
    first, theirs = times["create"], times["by hand"]
    yield Row(f"kubeadm by hand, {site.count} hosts", theirs)
    yield Row(
        "its work, on every core", times["busy"], f"{ratio(times['busy'], theirs):.2f} x that"
    )
    yield Row("kubexm create", first, f"{ratio(first, theirs):.2f} x by hand")
    hardened = times["hardened"]
    yield Row("kubexm create, hardened", hardened, f"{ratio(hardened, theirs):.2f} x by hand")
    for what, figure in (("create again", "again"), ("exec true", "exec")):
        share = f"{ratio(times[figure], first):.1%} of the first"
        yield Row(f"kubexm {what}", times[figure], share)


def upgrade(bench: Bench) -> Iterator[Row]:
    """Both start from a cluster that kubexm made, with a Service and the API under probes."""
    site = Site(bench, planes=3, workers=2)
    operator = site.operator

    def under_probes(name: str, run: Callable[[], float]) -> dict[str, float]:
        remove(operator.work_dir)
        site.boot(stock.bundle_folder(OLD_VERSION))
        operator.run("create")
        service, api = f"http://{deploy_web(operator)}", "https://127.0.0.1:6443/version"
        site.settle()
        with probing(operator, "node4", service) as web, probing(operator, "node5", api) as own:
            seconds = run()
        return {name: seconds, f"{name}, lost": len(web.failed) + len(own.failed)}

    figures = bench.take_turns(
        partial(under_probes, "upgrade", partial(site.by_kubexm, "upgrade")),
        partial(under_probes, "by hand", partial(site.by_hand, "upgrade-by-hand")),
    )
    ours, theirs = figures["upgrade"], figures["by hand"]
    yield Row("kubeadm by hand, 5 hosts", theirs)
    yield Row("kubexm upgrade", ours, f"{ratio(ours, theirs):.2f} x by hand")
    yield Row("probes lost by hand", figures["by hand, lost"], unit="probes")
    yield Row("probes lost by kubexm", figures["upgrade, lost"], unit="probes")
