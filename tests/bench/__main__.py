"""Time kubexm and its peers in turns, check what every run left, and print the medians."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Callable, Iterator

import build_zipapp
from kubexm import positive, table
from lab import Lab, LabError, missing

from . import cluster, dry_run, engine, slow_link, steps
from .measure import Bench, Row

BENCHMARKS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "create3": partial(cluster.create, planes=1, workers=2),
    "create5": partial(cluster.create, planes=3, workers=2),
    "upgrade": cluster.upgrade,
    "steps20": steps.twenty,
    "steps100": steps.hundred,
    "slow-link": slow_link.compare,
    "dry-run": dry_run.compare,
    "engine": engine.compare,
}
WITH_KUBERNETES = ("create3", "create5", "upgrade")
WITHOUT_HOSTS = ("dry-run", "engine")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: all)"
    )
    parser.add_argument(
        "--runs", type=positive, default=5, metavar="N", help="runs of each peer (default: 5)"
    )
    parser.add_argument(
        "--hosts",
        type=positive,
        default=sys.maxsize,
        metavar="N",
        help="boot at most N lab hosts, to try a benchmark out",
    )
    args = parser.parse_args()
    args.names = args.names or list(BENCHMARKS)
    if args.hosts < 3:
        parser.error("--hosts must be 3 or more")
    for name in args.names:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark {name!r}; there are {', '.join(BENCHMARKS)}")
        if name not in WITHOUT_HOSTS and (lack := missing(micromamba=name in WITH_KUBERNETES)):
            parser.error(f"{name}: {lack}")
    return args


def machine() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores, {memory:.1f} GiB, {platform.machine()}, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f} at the start"
    )


def measure(name: str, runs: int, most_hosts: int) -> list[Row]:
    lab = Lab("bench")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # stdout is for the table
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kubexm-bench-")))
        if name not in WITHOUT_HOSTS:
            stack.enter_context(lab)
        pyz = folder / "dist/kubexm.pyz"
        build_zipapp.build(pyz)
        return list(BENCHMARKS[name](Bench(name, lab, folder, pyz, runs, most_hosts)))


def main() -> int:
    args, size = arguments(), machine()
    rows, status = [("benchmark", "what", "median", "range", "ratio")], 0
    for name in args.names:
        try:
            rows += [(name, *row.cells()) for row in measure(name, args.runs, args.hosts)]
        except LabError as error:
            print(f"{name}: {error}", file=sys.stderr)
            rows.append((name, "FAILED", "", "", ""))
            status = 1
    print(f"{table(rows)}\n\nRuns of each: {args.runs}. Machine: {size}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
