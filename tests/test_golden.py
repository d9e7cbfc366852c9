"""Today's kubexm stores what the released one stored, byte for byte, and keeps its node IDs."""

import json

import pytest

import kubexm
from golden.fleet import Fleet
from golden.history import CASES, HERE, History


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def today(case, tmp_path_factory):
    return History(kubexm, case, tmp_path_factory.mktemp("golden"))


@pytest.fixture(scope="module")
def released(case):
    return json.loads((HERE / case / "stored.json").read_text())


def part(stored, key):
    return {title: each if each == "refused" else each.get(key) for title, each in stored.items()}


def test_every_file_has_the_released_bytes(case, today):
    folder = HERE / case
    paths = [path for path in folder.glob("*/**/*") if path.is_file()]
    frozen = {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}
    assert today.files == frozen


def test_every_command_stores_the_released_modes_digests_and_names(today, released):
    assert part(today.stored, "stores") == part(released, "stores")


def test_every_released_node_keeps_its_id_and_hosts(today, released):
    for title, nodes in part(released, "nodes").items():
        if nodes != "refused":
            assert {id: today.stored[title]["nodes"].get(id) for id in nodes} == nodes, title


def test_no_label_reaches_anything_stored(case, today, tmp_path, monkeypatch):
    construct = kubexm.Step.__init__
    monkeypatch.setattr(
        kubexm.Step, "__init__", lambda step, name, **rest: construct(step, f"new {name}", **rest)
    )
    assert History(kubexm, case, tmp_path).stored == today.stored


def test_hosts_are_only_ever_sent_scripts(case, tmp_path, monkeypatch):
    """Plain text would be code that `sh` never quoted."""
    texts, send, start = [], kubexm.Runner._send, Fleet.start_job

    def watched_send(runner, script, *rest, **options):
        texts.append(script)
        return send(runner, script, *rest, **options)

    def watched_start(fleet, runner, name, script, ticket):
        texts.append(script)
        start(fleet, runner, name, script, ticket)

    monkeypatch.setattr(kubexm.Runner, "_send", watched_send)
    monkeypatch.setattr(Fleet, "start_job", watched_start)
    History(kubexm, case, tmp_path)
    assert texts and [text for text in texts if not isinstance(text, kubexm.Script)] == []
