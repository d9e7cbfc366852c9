"""Each shape of cluster through every command: the files that its hosts get, and the scripts."""

import re
import subprocess
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

import kubexm
from support.fleet import Fleet
from support.history import CASES, History

SNAPSHOTS = Path(__file__).parents[1] / "snapshots"
WRITTEN_SCRIPTS = (
    "sync-hosts",
    "routes",
    "snapshot-etcd",
    "renew-certificates",
    "fence-member",
    "make-backup",
)
REFUSED = {
    "external": {"backup", "backup -o backup.tar --dry-run", "restore backup.tar --dry-run"},
    "haproxy": set(),
    "kube-vip-flannel": set(),
    "stacked": set(),
    # The others have one control plane, which cannot be removed.
    "own-etcd-calico": {"remove-node of the last host", "remove-node cp1 --dry-run"},
    "single": {
        *(f"remove-node of the {which} host" for which in ("first", "last")),
        "remove-node cp1 --dry-run",
    },
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def life(case, tmp_path_factory):
    """A History, with all that was `sent` to a Runner and all that `arrived` on a host."""
    sent, arrived = [], set()
    send, start = kubexm.Runner._send, Fleet.start_job
    answer_for_host, read = Fleet.gather_facts, Fleet.read_script

    def watched_send(runner, script, *rest, **options):
        sent.append(script)
        return send(runner, script, *rest, **options)

    def watched_start(fleet, runner, name, script, ticket):
        sent.append(script)
        start(fleet, runner, name, script, ticket)

    def listen(script, timeout):
        arrived.add(re.sub(r"echo [0-9a-f]{16}", "echo mark", script))
        return kubexm.Reply(1, "", "")

    def watched_gather(fleet, connector, probes, real=kubexm.gather_facts):
        with pytest.raises(kubexm.KubexmError):
            real(SimpleNamespace(run=listen), probes)
        return answer_for_host(fleet, connector, probes)

    def watched_read(fleet, host, script):
        arrived.add(script)
        read(fleet, host, script)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kubexm.Runner, "_send", watched_send)
        patch.setattr(Fleet, "start_job", watched_start)
        patch.setattr(Fleet, "gather_facts", watched_gather)
        patch.setattr(Fleet, "read_script", watched_read)
        history = History(kubexm, case, tmp_path_factory.mktemp("life"))
    history.sent, history.arrived = sent, arrived
    return history


def snapshot_of(history):
    """Each file once, under a heading with its mode and the hosts that have just this text."""
    holders = defaultdict(list)
    for name, text in sorted(history.files.items()):
        host, path = name[: name.index("/")], name[name.index("/") :]
        holders[path, f"{history.modes[name]:o}", text].append(host)
    parts = []
    for (path, mode, text), hosts in sorted(holders.items(), key=lambda e: (e[0][0], e[1])):
        ending = "" if text.endswith("\n") or not text else "\n(no newline at the end)\n"
        parts.append(f"==> {path} ({mode}) on {', '.join(hosts)}\n{text}{ending}")
    return "\n".join(parts)


def test_the_hosts_get_the_files_of_the_snapshot(case, life, request):
    path, text = SNAPSHOTS / f"{case}.txt", snapshot_of(life)
    if request.config.getoption("--update-snapshots"):
        path.write_bytes(text.encode())
    hint = "if the change is meant: tests/run --update-snapshots tests/commands/test_snapshots.py"
    assert text == path.read_bytes().decode(), hint


def test_every_snapshot_is_of_a_case():
    assert sorted(path.stem for path in SNAPSHOTS.iterdir()) == CASES


def test_only_what_cannot_be_done_is_refused(case, life):
    refused = {title for title, outcome in life.stored.items() if outcome == "refused"}
    assert refused == REFUSED.get(case, {"remove-node of the first host"})


def lasting(history):
    """What each command leaves for later runs. A job is named after its step, and ends with it."""
    return {
        (title, fact): value
        for title, outcome in history.stored.items()
        if outcome != "refused"
        for fact, value in outcome.get("stores", {}).items()
        if not fact.startswith("job ")
    }


def test_no_label_reaches_anything_stored(case, life, tmp_path, monkeypatch):
    construct = kubexm.Step.__init__
    monkeypatch.setattr(
        kubexm.Step, "__init__", lambda step, name, **rest: construct(step, f"new {name}", **rest)
    )
    assert any(fact.startswith("marker ") for _, fact in lasting(life))
    assert lasting(History(kubexm, case, tmp_path)) == lasting(life)


def test_hosts_are_only_ever_sent_scripts(life):
    """Plain text would be code that `sh` never quoted."""
    assert life.sent and [text for text in life.sent if not isinstance(text, kubexm.Script)] == []


def test_every_script_parses_as_it_is_put_together(life):
    """A part that is empty for this cluster may leave a hole that the shell does not accept."""
    written = {text for name, text in life.files.items() if name.endswith(WRITTEN_SCRIPTS)}
    assert len(life.arrived) > 50 and written
    for script in life.arrived | written:
        parsed = subprocess.run(["sh", "-n"], input=script, capture_output=True, text=True)
        assert (parsed.returncode, parsed.stderr) == (0, ""), script
