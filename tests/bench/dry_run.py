"""`create --dry-run` from the built archive on large fleets: its time and its peak memory."""

from __future__ import annotations

import ipaddress
import json
import sys
from functools import partial
from typing import Any, Iterator

from .measure import Bench, Row, expect, ratio

FEW, MANY = 500, 5000


def cluster_file(count: int) -> dict[str, Any]:
    """Every host is written out. The addresses are those set aside for benchmarks."""
    hosts = [
        {
            "name": f"node{number}",
            "address": str(ipaddress.ip_address("198.18.0.0") + number),
            "roles": ["control-plane", "etcd"] if number <= 3 else ["worker"],
        }
        for number in range(1, count + 1)
    ]
    return {
        "apiVersion": "kubexm.io/v1alpha1",
        "kind": "Cluster",
        "metadata": {"name": "large"},
        "spec": {"hosts": hosts, "network": {"plugin": "bridge", "kubePodsCIDR": "10.0.0.0/10"}},
    }


def compare(bench: Bench) -> Iterator[Row]:
    def run(count: int) -> dict[str, float]:
        (bench.folder / "cluster.json").write_text(json.dumps(cluster_file(count), indent=1))
        done = bench.timed(sys.executable, bench.pyz, "create", "-f", "cluster.json", "--dry-run")
        expect(f"a plan for {count} hosts", f"steps on {count} hosts." in done.output, True)
        return {f"{count} s": done.seconds, f"{count} MB": done.megabytes}

    figures = bench.take_turns(partial(run, FEW), partial(run, MANY))
    for what, unit, aim in (("time", "s", "<= 2 s"), ("peak memory", "MB", "<= 200 MB")):
        few, many = figures[f"{FEW} {unit}"], figures[f"{MANY} {unit}"]
        yield Row(f"{what}, {FEW:,} hosts", few, unit=unit)
        yield Row(
            f"{what}, {MANY:,} hosts",
            many,
            f"{ratio(many, few):.1f} x for {MANY // FEW} x the hosts",
            aim,
            unit,
        )
