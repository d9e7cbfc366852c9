"""What an operator reads during a run and after it: stages, reminders and fixes."""

import io
import re
import shutil
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from test_reports import HOSTS, failing, node, run

import kubexm
from kubexm import Call, Event, ExecutionGraph, Facts, Hint, Terminal
from support.fleet import Fleet
from support.history import HERE, write_bundle


def step_of(module, *arguments, **options):
    return replace(node(*arguments, **options), module=module)


def lines_of(text):
    """Without the time that each begins with, and without padding."""
    return [" ".join(line.split()[1:]) for line in text.splitlines()]


def test_a_stage_gets_one_line_for_all_its_steps(capsys):
    run(
        step_of("record", "note", unless=lambda c: True),
        step_of("host", "tune", after=["note"], unless=lambda c: c.host.name == "node1"),
        step_of("etcd", "start", barrier=["tune"], unless=lambda c: True),
        step_of("own", "look", barrier=["start"], changes=False),
    )
    assert lines_of(capsys.readouterr().err) == [
        "+ Hosts node2, node3: tune",
        "ok etcd nothing to change",
        "ok Own passed",
    ]


def test_a_stage_shows_the_worst_that_became_of_it(capsys):
    run(
        step_of("host", "tune"),
        step_of("host", "break", HOSTS[:1], failing("no luck"), barrier=["tune"]),
        step_of("join", "join", HOSTS[:1], after=["break"]),
    )
    error, hosts, joining = lines_of(capsys.readouterr().err)
    assert error == "error host: break on node1: no luck"
    assert hosts.endswith(" Hosts failed on node1")
    assert joining == "- Joining nodes blocked on node1"


def test_a_whole_create_takes_about_twenty_lines(tmp_path, capsys):
    cluster = kubexm.load_cluster(shutil.copy(HERE / "haproxy/cluster.yaml", tmp_path))
    fleet = Fleet(kubexm, cluster, "v1.34.3")
    assert fleet.run("create", "--bundle", write_bundle(kubexm, tmp_path / "b", "v1.34.3")) == 0
    capsys.readouterr()
    # The fleet bypasses the engine, so the same graph runs again with steps that all change.
    nodes = [replace(each, step=Call(each.step.name, lambda c: None)) for each in fleet.graph.nodes]
    with Terminal() as terminal:
        builder = cluster.runtime_builder(recorder=kubexm.Recorder(terminal))
        kubexm.Engine().execute(builder.offline(), ExecutionGraph("create", nodes))
    lines = lines_of(capsys.readouterr().err)
    assert len(nodes) > 50 and 8 <= len(lines) <= 20
    for stage in ("Hosts", "Programs and images", "etcd", "Joining nodes", "Proof that pods work"):
        assert sum(line.startswith(f"+ {stage} ") for line in lines) == 1


def test_a_pipe_is_reminded_of_a_long_wait(monkeypatch):
    reminded = threading.Event()

    class Pipe(io.StringIO):
        def write(self, text):
            if "not ready" in text:
                reminded.set()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Pipe())
    monkeypatch.setattr(kubexm, "REMINDER_SECONDS", 0)
    monkeypatch.setattr(kubexm, "REDRAW_SECONDS", 0.01)
    with Terminal() as terminal:
        terminal(Event("graph", detail=ExecutionGraph("g", [node("wait for DNS")])))
        terminal(Event("start", node="wait for DNS", host="node2"))
        terminal(Event("wait", "not ready", "wait for DNS", "node2"))
        assert reminded.wait(60)
    assert re.search(r"wait +node2, for \S+: wait for DNS: not ready\n", sys.stderr.getvalue())
    assert "\x1b" not in sys.stderr.getvalue()


def test_reminders_come_every_thirty_seconds(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(kubexm, "time", SimpleNamespace(monotonic=lambda: clock.now))
    terminal, moments = Terminal(), []
    terminal(Event("graph", detail=ExecutionGraph("g", [node("a")])))
    terminal(Event("start", node="a", host="node1"))
    terminal._progress.busy["node1", "a"].since = 0
    for clock.now in range(100):
        terminal._remind()
        terminal._paint()
        moments += [clock.now] * len(capsys.readouterr().err.splitlines())
    assert moments == [30, 60, 90]


PORT = Hint("Open the port.", when="timed out")


@pytest.mark.parametrize(
    ("hint", "message", "fix"),
    [
        (PORT, "exit status 1\ndial: Timed out", "Open the port."),
        (PORT, "exit status 127", ""),
        (PORT, "timed out\nwrite: No space left on device", "Free some space on that disk."),
        ("Always this.", "exit status 127", "Always this."),
        ("Always this.", "the connection was lost", "Check the host's power and network."),
        ("Always this.", "cannot be reached: no route", ""),
        ("", "mkdir: Read-only file system", "Mount that file system writable."),
        (kubexm.DRAIN_HINT, "would violate the pod's disruption budget", kubexm.DRAIN_HINT),
        (kubexm.DRAIN_HINT, "error: Unauthorized", ""),
        (
            kubexm.DRAIN_HINT,
            "cannot delete Pods that declare no controller",
            "Run the command again: it then lists such pods, and asks before it deletes them.",
        ),
        (kubexm.CONTROL_PLANE_HINT, "Error: unknown flag: --nope", kubexm.CONTROL_PLANE_HINT),
        (kubexm.CONTROL_PLANE_HINT, "image pull failed", ""),
    ],
)
def test_a_fix_is_shown_only_where_it_fits(hint, message, fix):
    graph, result = run(node("a", HOSTS[:1], failing(message), hint=hint))
    assert kubexm.fix_for(graph.nodes[0].step, message) == fix
    shown = re.findall(r"Fix: +(.*)", kubexm.summary(graph, result, None))
    assert shown == ([fix] if fix else [])


def test_a_step_that_fails_on_a_local_file_names_it(tmp_path):
    text = kubexm.summary(*run(node("a", action=lambda c: (tmp_path / "gone").read_text())), None)
    assert f"{tmp_path / 'gone'}, on this machine: No such file" in text


def test_the_page_gives_each_stage_a_fill_of_its_own():
    nodes = [step_of(f"m{n}", f"s{n}", HOSTS[:1]) for n in range(16)]
    page = kubexm.html_report(*run(*nodes))
    fills = re.findall(r'<span><i style="background:([^"]+)"></i>M\d+</span>', page)
    assert len(set(fills)) == 16


@pytest.mark.parametrize(
    ("said", "problem"),
    [
        (
            "name shop\nserver https://k.test:6443\nrunning kubelet\nrunning etcd",
            "belongs to the cluster shop at https://k.test:6443, "
            "which is alive, since kubelet runs",
        ),
        (
            "server https://k.test",
            "has leftovers of another cluster at https://k.test, of which nothing runs",
        ),
        ("", "has leftovers of another cluster, of which nothing runs"),
    ],
)
def test_another_cluster_is_named_and_may_be_alive(said, problem):
    facts = Facts(probes={"other cluster": said})
    found, fix = kubexm.describe_other_install(["/etc/kubernetes"], facts)
    assert found == f"{problem} (/etc/kubernetes)"
    condition = "Only if" if "running" in said else "If"
    assert fix.startswith(f"check the host's address. {condition} that cluster is finished")


def test_a_runtime_alone_is_no_cluster():
    problem, fix = kubexm.describe_other_install(["docker.service"], Facts())
    assert problem == "has another runtime: docker.service" and "in use" in fix
    facts = Facts(probes={"other cluster": "running k3s"})
    assert "is alive, since k3s runs" in kubexm.describe_other_install(["docker.service"], facts)[0]


def test_a_stage_that_found_nothing_to_try_does_not_say_that_it_passed(capsys):
    idle = [step_of("proof", name, changes=False, unless=lambda c: True) for name in "ab"]
    run(step_of("proof", "look", changes=False), *idle)
    assert lines_of(capsys.readouterr().err) == ["ok Proof that pods work nothing new to check"]


@pytest.mark.parametrize(
    "message", ["inotify_add_watch /sys: no space left on device", "No apport report written"]
)
def test_a_cause_that_only_sounds_alike_gets_no_fix(message):
    assert kubexm.fix_for(kubexm.Packages(["jq"]), f"exit status 1: {message}") == ""
