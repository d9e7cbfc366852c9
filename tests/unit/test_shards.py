"""`--shard K/N`, under the real conftest.py, on a small suite that is only collected."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shards

TESTS = Path(__file__).parents[1]
SUITE = """\
import pytest
from pytest import mark

@pytest.fixture(scope="class")
def shared(): ...

@pytest.fixture
def op(): ...

class Life:
    def test_z_begins(self, shared): ...
    @mark.parametrize("host", [2, 1])
    def test_m_goes_on(self, shared, host): ...
    def test_a_ends(self, shared): ...

@mark.long(minutes=30)
class TestOne(Life): ...

@mark.long(minutes=20)
class TestOther(Life): ...

@mark.long(minutes=10)
@mark.parametrize("etcd", ["a", "b"])
def test_alone(op, etcd): ...

@mark.long
def test_unstated(op): ...

class TestMostlyShort:
    def test_first(self, shared): ...
    @mark.long(minutes=14.4)
    def test_second(self, shared): ...

def test_quick(): ...
def test_quick_too(): ...
"""


def collect(folder, *options, suite=SUITE):
    shutil.copy(TESTS / "conftest.py", folder)
    (folder / "pytest.ini").write_text("[pytest]\nmarkers =\n  long\n  lab\n")
    (folder / "test_suite.py").write_text(suite)
    paths = os.pathsep.join(map(str, [TESTS, TESTS.parent]))
    return subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", *options],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )


def names(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return [line.partition("::")[2] for line in done.stdout.splitlines() if "::" in line]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return names(collect(tmp_path_factory.mktemp("whole"), "--long"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [collect(tmp_path_factory.mktemp("part"), "--long", "--shard", f"{k}/3") for k in "123"]


def test_every_test_is_in_just_one_part(whole, runs):
    assert len(whole) == 15
    assert sorted(itertools.chain(*map(names, runs))) == sorted(whole)


@pytest.mark.parametrize("group", ["TestOne::", "TestOther::", "TestMostlyShort::", "test_quick"])
def test_those_of_one_cluster_or_quick_file_stay_together_and_in_order(whole, runs, group):
    found = [[name for name in names(run) if name.startswith(group)] for run in runs]
    assert list(filter(None, found)) == [[name for name in whole if name.startswith(group)]]


def test_the_parts_are_balanced_by_the_estimates_and_say_so(runs):
    """They are 30, 20 + 10, and 15 + 10 + 5 minutes."""
    for number, run in enumerate(runs, 1):
        assert f"part {number} of 3: an estimated 30 of 90 minutes" in run.stdout
    assert "test_alone[a]" in names(runs[2]) and "test_alone[b]" in names(runs[1])


def test_only_what_is_selected_is_shared_out(tmp_path):
    run = collect(tmp_path, "--long", "-k", "alone", "--shard", "2/2")
    assert names(run) == ["test_alone[b]"]
    assert "an estimated 10 of 20 minutes" in run.stdout
    short = names(collect(tmp_path, "--shard", "1/1"))
    assert short == ["TestMostlyShort::test_first", "test_quick", "test_quick_too"]


@pytest.mark.parametrize("total", [1, 2, 7, 50])
def test_no_part_is_longer_than_another_by_more_than_its_shortest_group(total):
    minutes = {f"group {number}": number * 7 % 23 + 1 for number in range(40)}
    parts = shards.deal(minutes, total)
    assert len(parts) == total and sorted(itertools.chain(*parts)) == sorted(minutes)
    weights = [[minutes[name] for name in part] for part in parts]
    assert all(sum(each) - min(each, default=0) <= min(map(sum, weights)) for each in weights)
    assert shards.deal(dict(reversed(minutes.items())), total) == parts


@pytest.mark.parametrize("text", ["", "2", "0/3", "4/3", "1/0", "-1/3", "a/b", "1/2/3", "1.5/2"])
def test_what_is_no_part(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not K/N"):
        shards.parse(text)


def test_that_is_a_usage_error(tmp_path):
    run = collect(tmp_path, "--long", "--shard", "4/3")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--shard: '4/3' is not K/N with 1 <= K <= N" in run.stderr


@pytest.mark.parametrize("written", ["10", "minutes='10'", "minutes=0"])
def test_so_is_a_bad_estimate(tmp_path, written):
    run = collect(tmp_path, "--long", "--shard", "1/2", suite=SUITE.replace("minutes=10", written))
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "test_alone[a]: write long(minutes=N)" in run.stderr
