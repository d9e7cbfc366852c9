"""What all benchmarks share: timing a program, taking turns, and the rows of the table."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Mapping, Sequence

from lab import Lab, LabError
from lab.machine import Word

PATIENCE = 900  # seconds for one run
# One checked run. It gives its figures by name.
Peer = Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class Row:
    what: str
    samples: Sequence[float]
    ratio: str = ""
    unit: str = "s"

    def cells(self) -> tuple[str, str, str, str]:
        digits = 2 if self.unit == "s" else 0
        return (
            self.what,
            f"{statistics.median(self.samples):.{digits}f} {self.unit}",
            f"{min(self.samples):.{digits}f}-{max(self.samples):.{digits}f}",
            self.ratio,
        )


@dataclass(frozen=True)
class Run:
    seconds: float
    output: str


@dataclass(frozen=True)
class Bench:
    """What a benchmark gets. `folder` is its own, and the lab is taken down after it."""

    name: str
    lab: Lab
    folder: Path
    pyz: Path
    runs: int
    most_hosts: int

    def boot(self, count: int) -> list[str]:
        """That many fresh hosts, or as many as are allowed."""
        count = min(count, self.most_hosts)
        self.lab.up(count)
        return [f"node{number}" for number in range(1, count + 1)]

    def take_turns(self, *peers: Peer) -> dict[str, list[float]]:
        """Every figure's samples. Another peer opens each round, so that drift hits all alike."""
        samples = defaultdict(list)
        for turn in range(self.runs):
            first = turn % len(peers)
            for peer in (*peers[first:], *peers[:first]):
                for figure, value in peer().items():
                    print(f"{self.name} {turn + 1}/{self.runs}: {figure} {value:.2f}", flush=True)
                    samples[figure].append(value)
        return dict(samples)

    def timed(self, *argv: Word) -> Run:
        """Run a program that must succeed."""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            began = time.monotonic()
            process = subprocess.Popen(
                argv, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            watchdog = threading.Timer(PATIENCE, process.kill)
            watchdog.start()
            try:
                status = process.wait()
                seconds = time.monotonic() - began
            finally:
                watchdog.cancel()
                process.kill()  # only if it is still there
                process.wait()
            log.seek(0)
            output = log.read()
        if status:
            raise LabError(f"this failed: {' '.join(map(str, argv))}\n{output[-4000:]}")
        return Run(seconds, output)

    def timed_in_lab(self, *argv: Word) -> Run:
        return self.timed(*self.lab.command(*argv))


def program(name: str) -> list[str]:
    """The command for a module of bench.programs."""
    return [sys.executable, "-m", f"bench.programs.{name}"]


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise LabError(f"{what}: found {found!r}, not {wanted!r}")
