"""Today's kubexm stores what the released one stored, byte for byte, and keeps its node IDs."""

import json
import re
import subprocess
from types import SimpleNamespace

import pytest

import kubexm
from golden.fleet import Fleet
from golden.history import CASES, HERE, History

# What a fix has changed on purpose, in the case addons-hooks. Such a cluster shows that work once.
AMENDED = {
    # A hook's materials keep their modes.
    "note.txt 755 037279912cb60d7b": "note.txt 640 037279912cb60d7b",
    # A chart's values with an index went on helm's command line, and now go in set.json.
    "app/set.json 600 d7e0b673cde28199": "app/set.json 600 eaa8a985b86abf8a",
    "777f791b7c8bdeb7e6b2ab2429779e0b2e5a14149ca5b2affccb6a3b7b2b2a54": (
        "d964d0037b91b47b8bc261f336b5af217baca76a3e8fc8fed992d7ec6f81c0da"
    ),
}
AMENDED_FILES = {"cp1/var/lib/kubexm/addons/app/set.json"}  # held by their digests above
# What the release did not store. `create` adds none of it to a healthy cluster of that release.
ADDED = re.compile(
    r"holds-cluster|guard\.conf|load-snapshot-guard|choose-resolver|00-kubexm\.conf"
    r"|crictl|\.kube/config|applied/stopped"
    r"|configure-coredns|apply-runtime-classes"  # these two only undo what a file once asked for
)
# A service restarts on its drop-in too, which changes no digest where there is none.
DROP_IN = re.compile(r"(?<=\w) \S+/00-kubexm\.conf$")
# New hosts get a faster script. test_pod_network.py holds that the others keep the released one.
REWRITTEN = re.compile(r"/etc/kubexm/routes( 644 \w+)?$")


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def today(case, tmp_path_factory):
    return History(kubexm, case, tmp_path_factory.mktemp("golden"))


@pytest.fixture(scope="module")
def released(case):
    text = (HERE / case / "stored.json").read_text()
    for before, after in AMENDED.items():
        text = text.replace(before, after)
    return json.loads(text)


def part(stored, key):
    return {title: each if each == "refused" else each.get(key) for title, each in stored.items()}


def without_additions(stored):
    if not isinstance(stored, dict):
        return stored
    named = {DROP_IN.sub("", name): each for name, each in stored.items()}
    return {
        name: each
        for name, each in named.items()
        if not ADDED.search(name) and not REWRITTEN.search(name)
    }


def test_every_file_has_the_released_bytes(case, today):
    folder = HERE / case
    paths = [path for path in folder.glob("*/**/*") if path.is_file()]
    frozen = {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}
    frozen.update((name, today.files[name]) for name in AMENDED_FILES & frozen.keys())
    assert without_additions(today.files) == without_additions(frozen)


def test_every_command_stores_the_released_modes_digests_and_names(today, released):
    def stores(stored):
        return {title: without_additions(each) for title, each in part(stored, "stores").items()}

    now, then = stores(today.stored), stores(released)
    # This now moves stacked etcd to the bundle's image too, as `create` does.
    alone = "upgrade of containerd alone"
    now[alone] = {
        fact: hosts
        for fact, hosts in now[alone].items()
        if fact in then[alone] or fact not in then["create again"]
    }
    assert now == then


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


def test_every_script_parses_as_it_is_put_together(case, tmp_path, monkeypatch):
    """A part that is empty for this cluster may leave a hole that the shell does not accept."""
    scripts, answer_for_host = set(), Fleet.gather_facts

    def listen(script, timeout):
        scripts.add(re.sub(r"echo [0-9a-f]{16}", "echo mark", script))
        return kubexm.Reply(1, "", "")

    def gather(fleet, connector, probes, real=kubexm.gather_facts):
        with pytest.raises(kubexm.KubexmError):
            real(SimpleNamespace(run=listen), probes)
        return answer_for_host(fleet, connector, probes)

    def read(fleet, host, script, real=Fleet.read_script):
        scripts.add(script)
        real(fleet, host, script)

    monkeypatch.setattr(Fleet, "gather_facts", gather)
    monkeypatch.setattr(Fleet, "read_script", read)
    History(kubexm, case, tmp_path)
    assert len(scripts) > 50
    for script in scripts:
        parsed = subprocess.run(["sh", "-n"], input=script, capture_output=True, text=True)
        assert (parsed.returncode, parsed.stderr) == (0, ""), script
