"""Counting the objects in an etcd snapshot, whole or damaged."""

import random
import re
import struct

import pytest

from kubexm import InputError, Source, count_objects
from support.snapshots import MARKER, PAGE, database

KEYS = f"""minions/a minions/w.example.com minions/a -minions/w.example.com
    pods/shop/web pods/shop/{"long" * 200} -pods/shop/web pods/shop/web pods/shop/db
    services/specs/shop/web services/endpoints/shop/web example.com/things/shop/one
    secrets/shop/gone -secrets/shop/gone"""
HISTORY = ["compact_rev_key", MARKER, *(re.sub("^-?", r"\g<0>/registry/", k) for k in KEYS.split())]
COUNTS = {
    "configmaps": 1,
    "endpoints": 1,
    "example.com/things": 1,
    "nodes": 1,
    "pods": 3,
    "services": 1,
}


@pytest.fixture
def count(tmp_path):
    def count(data):
        """As in an archive, the snapshot does not begin where the file does."""
        (tmp_path / "file").write_bytes(bytes(1536) + data)
        return count_objects(Source(tmp_path / "file", 1536, len(data)), "saved.tar")

    return count


@pytest.mark.parametrize("newer", [0, 1])
@pytest.mark.parametrize("fan", [0, 2, 5, 99], ids=["inline", "deep", "one branch", "one leaf"])
def test_each_object_that_exists_at_the_end_counts_once(count, fan, newer):
    assert count(database(HISTORY, fan, newer)) == COUNTS


def test_the_keys_may_have_a_prefix_of_the_site_s(count):
    history = [key.replace("/registry/", "/site.one/k8s/") for key in HISTORY]
    assert count(database([*history, "/registry/pods/other/cluster"])) == COUNTS


@pytest.mark.parametrize("history", [["/registry/pods/a/b"], [MARKER, f"-{MARKER}"]])
def test_a_database_without_a_cluster_is_refused(count, history):
    with pytest.raises(InputError, match=r"saved\.tar: .* holds no cluster"):
        count(database(history))


def with_first_branch_to(target):
    data = bytearray(database(HISTORY, 5))
    page = next(at for at in range(0, len(data), PAGE) if data[at + 8 : at + 12] == b"\1\0\4\0")
    struct.pack_into("<Q", data, page + 24, page // PAGE if target is None else target)
    return bytes(data)


DAMAGED = {
    "empty": b"",
    "no database": b"text" * 999,
    "cut": database(HISTORY)[: 4 * PAGE],
    "a loop": with_first_branch_to(None),
    "a branch to a meta page": with_first_branch_to(0),
    "a branch past the end": with_first_branch_to(9999),
    "a branch past any end": with_first_branch_to(2**63),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named(count, name):
    with pytest.raises(InputError, match=r"saved\.tar: .* is damaged"):
        count(DAMAGED[name])


def test_any_damage_gives_a_refusal_or_a_count(count):
    dice, whole, outcomes = random.Random(1), database(HISTORY), set()
    for _ in range(400):
        data = bytearray(whole)
        for _ in range(dice.randint(1, 4)):
            data[dice.randrange(0, len(data), PAGE) + dice.randrange(80)] = dice.randrange(256)
        try:
            assert min(count(bytes(data)).values()) > 0
            outcomes.add("counted")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"counted", "refused"}
