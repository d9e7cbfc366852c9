"""What all tests share: the `long` and `lab` markers, `--shard`, and the built archive."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

import build_zipapp
import lab
import shards

SHARD_LINE = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption(
        "--shard", type=shards.parse, metavar="K/N", help="run part K of N of the selected tests"
    )
    parser.addoption(
        "--update-snapshots", action="store_true", help="rewrite the files in tests/snapshots"
    )


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the parts are of what they select
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    if shard := config.getoption("--shard"):
        part, config.stash[SHARD_LINE] = shards.select(items, shard)
        kept = set(part)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = part


def pytest_report_collectionfinish(config: pytest.Config) -> list[str]:
    return [config.stash[SHARD_LINE]] if SHARD_LINE in config.stash else []


@pytest.hookimpl(tryfirst=True)  # before any fixture tries to boot a host
def pytest_runtest_setup(item: pytest.Item) -> None:
    lack = lab.missing() if item.get_closest_marker("lab") else None
    if lack and os.environ.get("CI") == "true":  # a green run must mean that they ran
        pytest.fail(lack, pytrace=False)
    if lack:
        pytest.skip(lack)


@pytest.fixture(scope="session")
def pyz(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A freshly built kubexm.pyz."""
    path = tmp_path_factory.mktemp("dist") / "kubexm.pyz"
    build_zipapp.build(path)
    return path
