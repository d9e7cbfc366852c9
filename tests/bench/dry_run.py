"""`create --dry-run` from the built archive on large fleets: its time and its peak memory."""

from __future__ import annotations

import ipaddress
import json
import sys
from functools import partial
from typing import Any, Iterator

from lab.machine import capture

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
    file, peak = bench.folder / "cluster.json", bench.folder / "peak"

    def create(cache: str) -> list[str]:
        variable = f"XDG_CACHE_HOME={bench.folder / cache}"
        return ["env", variable, sys.executable, str(bench.pyz), "create", "-f", str(file)]

    def run(count: int, cache: str = "empty") -> dict[str, float]:
        file.write_text(json.dumps(cluster_file(count), indent=1))
        # A child's peak counts its parent's, so a small program must be the parent.
        done = bench.timed("time", "--format=%M", f"--output={peak}", *create(cache), "--dry-run")
        expect(f"a plan for {count} hosts", f"steps on {count} hosts." in done.output, True)
        megabytes = int(peak.read_text()) * 1024 / 1e6
        return {f"{count} {cache} s": done.seconds, f"{count} {cache} MB": megabytes}

    # This saves the bytecode, and stops for want of its bundle before it contacts any host.
    file.write_text(json.dumps(cluster_file(3)))
    expect("its exit status", capture(*create("filled"), "--bundle", "absent").returncode, 2)
    figures = bench.take_turns(partial(run, FEW), partial(run, MANY), partial(run, MANY, "filled"))
    for what, unit in (("time", "s"), ("peak memory", "MB")):
        few, many = figures[f"{FEW} empty {unit}"], figures[f"{MANY} empty {unit}"]
        yield Row(f"{what}, {FEW:,} hosts", few, unit=unit)
        yield Row(
            f"{what}, {MANY:,} hosts",
            many,
            f"{ratio(many, few):.1f} x for {MANY // FEW} x the hosts",
            unit,
        )
        yield Row("the same, from cached bytecode", figures[f"{MANY} filled {unit}"], unit=unit)
