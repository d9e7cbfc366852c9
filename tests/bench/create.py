"""A fresh cluster until all is Ready: `create` with a bundle.tar, against kubeadm by hand.

Every run gets fresh hosts and an empty work directory. Booting and packing are not timed.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, Iterator

from lab import LabError, stock
from lab.bastion import VERSION, Operator, eventually, shape
from lab.machine import call, remove

from .measure import Bench, Row, expect, ratio

BY_HAND = Path(__file__).resolve().with_name("programs") / "kubeadm-by-hand"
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
    items = json.loads(eventually(lambda: bench.lab.sh("node1", listing), 30))["items"]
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


def compare(bench: Bench, planes: int, workers: int) -> Iterator[Row]:
    lab, count = bench.lab, planes + workers
    if count > bench.most_hosts:
        raise LabError(f"it needs {count} hosts")
    files, bundle = stock.bundle_folder(VERSION), bench.folder / "bundle.tar"
    call(sys.executable, bench.pyz, "bundle", "pack", files, "-o", bundle)
    operator = Operator(lab, bench.folder, bench.pyz)

    def create() -> float:
        began = time.monotonic()
        operator.run("create")
        return time.monotonic() - began

    def by_kubexm() -> dict[str, float]:
        remove(operator.work_dir)
        operator.boot(shape(planes, workers), bundle)
        os.sync()  # or this run would pay for the writes of the one before
        first = create()
        check_cluster(bench, planes, count)
        second = create()
        expect("changes by the second create", operator.changes(), {})
        return {"create": first, "again": second}

    def by_hand() -> dict[str, float]:
        bench.boot(count)
        os.sync()
        run = bench.timed_in_lab(
            BY_HAND,
            files / "amd64",
            f"v{VERSION}",
            lab.key,
            lab.known_hosts,
            str(planes),
            str(count),
        )
        print(run.output, end="")
        check_cluster(bench, planes, count)
        return {"by hand": run.seconds}

    times = bench.take_turns(by_kubexm, by_hand)
    yield Row(f"kubeadm by hand, {count} hosts", times["by hand"])
    yield Row(
        "kubexm create",
        times["create"],
        f"{ratio(times['create'], times['by hand']):.2f} x by hand",
        "<= 0.8",
    )
    yield Row(
        "kubexm create again",
        times["again"],
        f"{ratio(times['again'], times['create']):.1%} of the first",
        "<= 5%",
    )
