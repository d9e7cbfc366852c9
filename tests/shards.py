"""`--shard K/N`: the selected tests in N parts of about equal length, by an estimate in minutes."""

from __future__ import annotations

import argparse
import re
from typing import Iterable, Mapping, NamedTuple, Sequence

import pytest

# The minutes for a test that states none: by its fixture, or else by whether it needs the lab.
BY_FIXTURE = {"shared": 0.6, "op": 5.0}
OTHER_LAB_TEST, QUICK_TEST = 0.03, 0.0015


class Shard(NamedTuple):
    number: int
    total: int


def parse(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with 1 <= K <= N, such as 2/5")
    return Shard(int(found[1]), int(found[2]))


def group_of(item: pytest.Item) -> str:
    """Name the tests that stay together: those of one cluster, or the rest of one file."""
    if "shared" in item.fixturenames:
        return (item.getparent(pytest.Class) or item).nodeid
    if "op" in item.fixturenames or item.get_closest_marker("long"):
        return item.nodeid
    return item.getparent(pytest.Module).nodeid


def minutes_of(group: Iterable[pytest.Item]) -> float:
    """`long(minutes=N)` on a class or a module counts once for each cluster under it."""
    return sum(dict(map(_estimate, group)).values())


def _estimate(item: pytest.Item) -> tuple[str, float]:
    """Return what the nearest estimate is for, and its minutes."""
    for node, marker in item.iter_markers_with_node("long"):
        if marker.args or marker.kwargs:
            minutes = marker.kwargs.get("minutes")
            if type(minutes) not in (int, float) or not minutes > 0:
                raise pytest.UsageError(f"{node.nodeid}: write long(minutes=N), with N above 0")
            return node.nodeid, minutes
    usual = OTHER_LAB_TEST if item.get_closest_marker("lab") else QUICK_TEST
    known = (minutes for name, minutes in BY_FIXTURE.items() if name in item.fixturenames)
    return item.nodeid, next(known, usual)


def deal(minutes: Mapping[str, float], total: int) -> list[set[str]]:
    """Give each group, the longest first, to the part that is then the shortest."""
    parts: list[set[str]] = [set() for _ in range(total)]
    loads = [0.0] * total
    for name in sorted(minutes, key=lambda name: (-minutes[name], name)):
        shortest = loads.index(min(loads))
        parts[shortest].add(name)
        loads[shortest] += minutes[name]
    return parts


def select(items: Sequence[pytest.Item], shard: Shard) -> tuple[list[pytest.Item], str]:
    """Return the part's tests, in the order in which they came, and a line about it."""
    groups: dict[str, list[pytest.Item]] = {}
    for item in items:
        groups.setdefault(group_of(item), []).append(item)
    minutes = {name: minutes_of(group) for name, group in groups.items()}
    part = deal(minutes, shard.total)[shard.number - 1]
    own, whole = sum(minutes[name] for name in sorted(part)), sum(minutes.values())
    line = f"part {shard.number} of {shard.total}: an estimated {own:.0f} of {whole:.0f} minutes"
    return [item for item in items if group_of(item) in part], line
