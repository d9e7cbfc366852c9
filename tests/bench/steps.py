"""Thirty small steps on each host, with the program's start and the logins counted in."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Iterator, Sequence

from lab.cache import stocked
from lab.hosts import BASTION
from lab.machine import Word, call, remove

from .measure import Bench, Row, expect, program, ratio
from .programs import work

PYINFRA = "3.10.0"
DEPLOY = Path(__file__).resolve().with_name("programs") / "steps_pyinfra.py"


def pyinfra() -> Path:
    def fill(folder: Path) -> None:
        call(sys.executable, "-m", "venv", folder)
        call(folder / "bin/python", "-m", "pip", "install", "--quiet", f"pyinfra=={PYINFRA}")

    return stocked(f"pyinfra-{PYINFRA}", fill) / "bin/pyinfra"


@dataclass(frozen=True)
class Fleet:
    """The peers, each on the same hosts."""

    bench: Bench
    hosts: Sequence[str]

    def kubexm(self, figure: str = "kubexm", jump: str = "") -> dict[str, float]:
        if not jump:
            return {figure: self._run(*program("steps_kubexm"), *self._access())}
        address = self.bench.lab.address(jump)
        return {
            figure: self._run(
                *program("steps_kubexm"), *self._access(), "--jump", address, client=address
            )
        }

    def script(self, kind: str = "plain") -> dict[str, float]:
        return {kind: self._run(*program("steps_ssh"), kind, *self._access())}

    def pyinfra(self) -> dict[str, float]:
        lab, inventory = self.bench.lab, self.bench.folder / "inventory.py"
        data = {
            "ssh_user": "root",
            "ssh_key": str(lab.key),
            "ssh_config_file": "/dev/null",
            "ssh_known_hosts_file": str(lab.known_hosts),
            "ssh_strict_host_key_checking": "yes",
        }
        inventory.write_text(f"hosts = {[(lab.address(host), data) for host in self.hosts]!r}\n")
        return {"pyinfra": self._run(pyinfra(), "-y", inventory, DEPLOY)}

    def _access(self) -> list[Word]:
        lab = self.bench.lab
        return [lab.key, lab.known_hosts, *map(lab.address, self.hosts)]

    def _run(self, *argv: Word, client: str = BASTION) -> float:
        lab = self.bench.lab
        remove(self.bench.folder / "work")
        for host in self.hosts:
            lab.sh(host, work.RESET)
        seconds = self.bench.timed_in_lab(*argv).seconds
        for host in self.hosts:
            expect(
                host,
                sorted(lab.sh(host, work.LOOK, check=False).splitlines()),
                work.outcome(client),
            )
        return seconds


def twenty(bench: Bench) -> Iterator[Row]:
    fleet = Fleet(bench, bench.boot(20))
    careful = partial(fleet.script, "careful")
    times = bench.take_turns(fleet.kubexm, fleet.script, careful, fleet.pyinfra)
    ours, script, theirs = times["kubexm"], times["plain"], times["pyinfra"]
    yield Row(f"one ssh script a host, {len(fleet.hosts)} hosts", script)
    floor = times["careful"]
    yield Row("one with a ledger, syncs and timeouts", floor, f"{ratio(floor, script):.2f} x that")
    yield Row("kubexm", ours, f"{ratio(ours, script):.2f} x the script")
    yield Row(f"pyinfra {PYINFRA}", theirs, f"{ratio(theirs, ours):.2f} x kubexm")


def hundred(bench: Bench) -> Iterator[Row]:
    *hosts, jump = bench.boot(101)
    fleet, fifth = Fleet(bench, hosts), Fleet(bench, hosts[: max(1, len(hosts) // 5)])
    times = bench.take_turns(
        partial(fifth.kubexm, "fifth"),
        fleet.kubexm,
        partial(fleet.kubexm, "jump", jump),
        fleet.script,
        fleet.pyinfra,
    )
    few, many = len(fifth.hosts), len(hosts)
    yield Row(f"kubexm, {few} of the hosts", times["fifth"])
    for figure, way in (("kubexm", "direct"), ("jump", "one jump host")):
        cost = ratio(times[figure], times["fifth"]) * few / many
        yield Row(
            f"kubexm, {many} hosts, {way}",
            times[figure],
            f"{cost:.2f} x the cost per host at {few}",
        )
    for figure, name in (("plain", "one ssh script a host"), ("pyinfra", f"pyinfra {PYINFRA}")):
        yield Row(
            f"{name}, {many} hosts",
            times[figure],
            f"{ratio(times[figure], times['kubexm']):.2f} x kubexm",
        )
