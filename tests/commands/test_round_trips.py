"""Round trips, pinned by count: over a distant link they are what a small step costs."""

from __future__ import annotations

from pathlib import Path
from shlex import quote
from typing import Iterator

import pytest

import kubexm as k

HOST = k.Host("here", local=True, privileged=False)


@pytest.fixture
def runtime(tmp_path: Path) -> Iterator[k.Runtime[None]]:
    probes = {"one": "echo 1", "two": "echo 2"}
    with k.RuntimeBuilder(
        None, [HOST], tmp_path / "work", probes, state_dir=str(tmp_path / "state")
    ).build() as built:
        yield built


def cost(runtime: k.Runtime[None], *steps: k.Step) -> tuple[int, int]:
    """The round trips of a chain of steps, and how many of the steps had work to do."""
    connector, plan = runtime.runner(HOST).connector, k.FragmentBuilder("test")
    plan.each_host([HOST], *steps)
    before = connector.round_trips
    result = k.Engine().execute(runtime, k.ExecutionGraph("test", plan.fragment.nodes))
    assert result.status is k.Status.SUCCESS
    jobs = [node.host_results[HOST.name] for node in result.node_results.values()]
    return connector.round_trips - before, sum(not job.skipped for job in jobs)


def guarded(path: Path) -> k.Command:
    return k.Command("touch", f"touch {quote(str(path))}", unless=f"test -e {quote(str(path))}")


def test_all_facts_and_probes_take_one(runtime: k.Runtime[None]) -> None:
    assert runtime.runner(HOST).facts.probes == {"one": "1", "two": "2"}
    assert runtime.runner(HOST).connector.round_trips == 1


@pytest.mark.parametrize("size, trips", [(10, 1), (100_000, 2)], ids=["inline", "streamed"])
def test_a_small_file_takes_one_and_a_large_one_is_compared_first(runtime, tmp_path, size, trips):
    path = tmp_path / "new/folder/file"
    assert cost(runtime, k.File(str(path), "a" * size)) == (trips, 1)
    assert cost(runtime, k.File(str(path), "a" * size)) == (1, 0)
    assert cost(runtime, k.File(str(path), "b" * size)) == (trips, 1)
    assert path.read_text() == "b" * size


def test_a_guarded_command_takes_one(runtime, tmp_path):
    assert cost(runtime, guarded(tmp_path / "done")) == (1, 1)
    assert cost(runtime, guarded(tmp_path / "done")) == (1, 0)


@pytest.mark.parametrize(
    "guard, runs",
    [("false\ntrue", 1), ("if then", 1), ("echo said; exit 0", 0), ("cd /usr; x=1; false", 1)],
)
def test_a_guard_that_shares_the_trip_is_still_a_script_of_its_own(runtime, guard, runs):
    step = k.Command("look around", '[ "$PWD$x" = / ]', unless=guard)
    assert cost(runtime, step) == (1, runs)


def test_a_subclass_has_its_own_methods_called(runtime, tmp_path):
    class Kept(k.File):
        def precheck(self, c):
            return True

    class Eager(k.Command):
        def precheck(self, c):
            return False

    class Never:
        def precheck(self, c):
            return True

    class Mixed(Never, k.File):
        pass

    class Renamed(k.File):
        pass

    class Wrapped(Kept):
        def ensure(self, c):
            return super().ensure(c)

    assert cost(runtime, Wrapped(str(tmp_path / "file"), "text")) == (0, 0)
    assert cost(runtime, Mixed(str(tmp_path / "file"), "text")) == (0, 0)
    assert cost(runtime, Renamed(str(tmp_path / "other"), "text")) == (1, 1)
    assert cost(runtime, Kept(str(tmp_path / "file"), "text")) == (0, 0)
    assert cost(runtime, Eager("again", "true", unless="true")) == (1, 1)


def test_a_bare_command_takes_one_every_time(runtime: k.Runtime[None]) -> None:
    assert [cost(runtime, k.Command("nothing", "true")) for _ in range(2)] == [(1, 1), (1, 1)]


def test_a_chain_adds_none_of_its_own(runtime: k.Runtime[None], tmp_path: Path) -> None:
    steps = [
        *(k.File(str(tmp_path / f"file-{number}"), "text\n") for number in range(15)),
        *(guarded(tmp_path / f"ran-{number}") for number in range(15)),
    ]
    assert cost(runtime, *steps) == (30, 30)
    assert cost(runtime, *steps) == (30, 0)
