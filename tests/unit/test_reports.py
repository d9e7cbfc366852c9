"""What people read: the plan, the progress, the log, the summary and the page."""

import html
import io
import os
import random
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import kubexm
from kubexm import (
    Call,
    Engine,
    Event,
    ExecutionFragment,
    ExecutionGraph,
    ExecutionNode,
    Host,
    KubexmError,
    LogFile,
    Recorder,
    Reply,
    RetryPolicy,
    Rolling,
    RuntimeBuilder,
    Secret,
    Terminal,
)

HOSTS = [Host(f"node{number}") for number in range(1, 101)]


def node(name, hosts=HOSTS[:3], action=lambda c: None, after=(), barrier=(), **options):
    step = Call(name, action, **options)
    return ExecutionNode(name, step, hosts, list(barrier), list(after), module="base")


def failing(message):
    def action(c):
        raise KubexmError(message(c) if callable(message) else message)

    return action


def run(*nodes, listeners=(), verbose=False, check=False):
    with Terminal(verbose, check) as terminal:
        recorder = Recorder(terminal, *listeners)
        runtime = RuntimeBuilder(None, HOSTS, Path("unused"), recorder=recorder).offline()
        result = Engine(check=check).execute(runtime, ExecutionGraph("create", nodes))
    return terminal.graph, result


def test_say_disarms_and_fits_the_encoding():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    kubexm.say("open-\x1b[31msesame \x1b]0;title\x07 caf\xe9 \udcff", stream)
    assert stream.buffer.getvalue() == b"open-sesame ?]0;title? caf\\xe9 ?\n"


def test_a_secret_that_a_colour_splits_is_redacted():
    Secret("open-sesame")
    assert kubexm.redact("say open-\x1b[31msesame") == "say ***"
    assert kubexm.redact("say \x1b[31mnothing") == "say \x1b[31mnothing"


def test_a_closed_pipe_is_no_crash_even_at_exit():
    reader, writer = os.pipe()
    os.close(reader)
    script = "import kubexm as k; k.say('a'); k.say('b'); k.Terminal()(k.Event('notice', 'c'))"
    status = subprocess.call(
        [sys.executable, "-c", script],
        stdout=writer,
        stderr=writer,
        cwd=Path(kubexm.__file__).parent,
    )
    os.close(writer)
    assert status == 0


def test_a_result_lost_to_a_full_disk_is_an_error(monkeypatch):
    with open("/dev/full", "w") as full, pytest.raises(KubexmError, match="cannot write"):
        monkeypatch.setattr(sys, "stdout", full)
        kubexm.say("result")


def test_table_aligns():
    rows = [("NAME", "N"), ("a", 10), ("longer", "")]
    assert kubexm.table(rows) == "NAME    N\na       10\nlonger"


def test_plan_text_names_hosts_traits_and_barriers():
    second = node("second", HOSTS, barrier=["first"], expands=True)
    second.rolling = Rolling(2)
    text = kubexm.plan_text(ExecutionGraph("create", [node("first"), second]))
    assert "first   node1, node2, node3" in text
    assert "100 hosts; rolling, 2 at a time; adds steps at run time" in text
    assert "waits for base: first" in text


def drawn_edges(graph):
    found = re.findall(r"n(\d+) -> n(\d+) \[(.*)\]", kubexm.plan_dot(graph))
    return [(graph.nodes[int(a)], graph.nodes[int(b)], "dashed" in style) for a, b, style in found]


def test_dot_leaves_out_an_edge_only_if_it_is_implied_on_every_host():
    nodes = [
        node("a"),
        node("b", HOSTS[:1], after=["a"]),
        node("c", after=["a", "b"]),
        node("d", after=["a", "c"]),
        node("e", barrier=["a", "d"]),
    ]
    edges = {a.id + b.id for a, b, _ in drawn_edges(ExecutionGraph("g", nodes))}
    assert edges == {"ab", "ac", "bc", "cd", "de"}


def job_order(graph, edges):
    before = {(each.id, host): set() for each in graph.nodes for host in each.hosts}
    for parent, child, barrier in edges:  # children come in order
        for host in child.hosts:
            for other in parent.hosts:
                if barrier or other is host:
                    before[child.id, host] |= {(parent.id, other), *before[parent.id, other]}
    return before


def test_the_drawn_edges_order_the_jobs_as_all_edges_do():
    for seed in range(100):
        rng, nodes = random.Random(seed), []
        for number in range(10):
            parents = [each.id for each in nodes if rng.random() < 0.4]
            barriers = [each for each in parents if rng.random() < 0.3]
            nodes.append(
                node(
                    f"s{number}",
                    rng.sample(HOSTS[:3], rng.randint(1, 3)),
                    after=[p for p in parents if p not in barriers],
                    barrier=barriers,
                )
            )
        graph = ExecutionGraph("g", nodes)
        every = [
            (nodes[int(parent[1:])], child, parent in child.dependencies)
            for child in graph.resolve()
            for parent in child.parents
        ]
        assert job_order(graph, drawn_edges(graph)) == job_order(graph, every), seed


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_users_text_stays_text_in_dot():
    dot = kubexm.plan_dot(ExecutionGraph("g", [node('x"]; \\N &lt; <b> \xe9\\')]))
    svg = subprocess.check_output(["dot", "-Tsvg"], input=dot.encode("ascii"))
    assert 'x"]; \\N &lt; <b> \xe9\\' in html.unescape(svg.decode())


def test_a_verbose_pipe_gets_a_plain_line_for_each_step(capsys):
    run(
        node("write", unless=lambda c: c.host.name == "node1"),
        node("look", changes=False, action=lambda c: c.notice("seen")),
        node("break", HOSTS[:1], failing("no \x1b[2Jluck"), retry=RetryPolicy(2, delay=0)),
        node("later", HOSTS[:1], after=["break"]),
        verbose=True,
    )
    out, err = capsys.readouterr()
    assert not out and "\x1b" not in err
    for line in (
        r"\+ +base: write +1 already done, 2 changed",
        r"ok +base: look +3 passed",
        "note  node2: seen",
        "retry base: break on node1: no luck",
        "error base: break on node1: no luck",
        r"- +base: later +1 blocked",
    ):
        assert re.search(line, err), line


def test_one_terminal_follows_several_graphs(capsys):
    terminal = Terminal(verbose=True)
    terminal(Event("notice", "early"))
    runtime = RuntimeBuilder(None, HOSTS, Path("unused"), recorder=Recorder(terminal)).offline()
    graph = ExecutionGraph("g", [node("same")])
    for _ in range(2):
        Engine().execute(runtime, graph)
    err = capsys.readouterr().err
    assert err.count("3 changed") == err.count("on node2: changed") == 2
    assert terminal.notices == ["early"]


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self.ready = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "node1 +99" in text and "MiB/s" in text:
            self.frame = text
            self.ready.set()
        return super().write(text)


def test_the_live_view_fits_and_is_erased(monkeypatch):
    screen = Screen()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    with Terminal() as terminal:
        terminal(Event("graph", detail=ExecutionGraph("g", [node("a", HOSTS), node("b")])))
        terminal(Event("start", node="b", host="node1"))
        terminal(Event("wait", "not ready " * 30, "b", "node1"))
        for host in HOSTS:
            terminal(Event("start", node="a", host=host.name))
        terminal(Event("transfer", node="a", host="node2", detail=5 << 20))
        terminal(Event("notice", "plain"))
        assert screen.ready.wait(60)
    assert "b: not ready" in screen.frame and "a: 5 MiB" in screen.frame
    assert max(map(len, screen.frame.splitlines())) < 80
    assert "\x1b[J" in screen.getvalue().rpartition("MiB/s")[2]
    assert not re.search(r"\x1b\[\d+m", screen.getvalue())


def test_a_dumb_terminal_gets_no_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Screen())
    monkeypatch.setenv("TERM", "dumb")
    run(node("a"))
    assert "\x1b" not in sys.stderr.getvalue()


def test_the_log_is_private_and_flushed(tmp_path):
    with LogFile(tmp_path / "log") as log:
        log(Event("command", "uname", "a", "node1", Reply(1, "Linux\n", "oops\n")))
        text = log.path.read_text()
    assert "a node1\n    $ uname\n    out| Linux\n    err| oops\n    exit status 1\n" in text
    assert log.path.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_does_not_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fdopen", lambda *_: open("/dev/full", "wb"))  # noqa: SIM115
    with LogFile(tmp_path / "log") as log:
        _, result = run(node("a"), listeners=[log])
    assert result.status == "Success" and log.error


def test_summary_has_one_block_for_each_cause():
    def message(c):
        n = int(c.host.name[4:])
        return "disk full" if n == 4 else f"10:00:0{n} {c.host.name} at 192.0.2.{n} was refused"

    text = kubexm.summary(
        *run(
            node("join", HOSTS[:4], failing(message), hint="Open the port."),
            node("label", after=["join"]),
        ),
        Path("run.log"),
    )
    assert text.count("failed on") == 2
    for part in (
        "base: join failed on node1, node2, node3\n",
        "Open the port.",
        "Blocked: 1 step",
        "3 blocked, 4 failed",
        "Log: run.log",
    ):
        assert part in text


def test_an_interrupted_run_says_how_to_resume():
    def interrupted(c):
        raise kubexm.Interrupted

    graph, result = run(node("a", action=interrupted))
    result.interrupted = True
    text = kubexm.summary(graph, result, None)
    assert "was interrupted" in text and "same command" in text and "failed" not in text


def test_check_report_groups_the_same_difference():
    write = node("write")
    write.step.describe = lambda c: "+odd" if c.host.name == "node3" else "+same"
    text, pending = kubexm.check_report(*run(write, check=True))
    assert pending and "on node1, node2\n    +same\nbase: write on node3\n    +odd" in text
    settled = run(node("look", changes=False), node("done", unless=lambda c: True), check=True)
    assert kubexm.check_report(*settled) == ("Nothing would change.", False)


def test_the_critical_path_follows_the_last_parent_through_a_splice():
    graph, result = run(
        node("a", HOSTS[:2]),
        node("b", HOSTS[:1], lambda c: ExecutionFragment([node("x", HOSTS[:1])]), barrier=["a"]),
        node("c", HOSTS[:1], after=["b"]),
    )
    first = result.node_results["a"].host_results
    first["node1"].end_time = first["node2"].end_time - 1
    path = [(each.step.name, job.host_name) for each, job in kubexm.critical_path(graph, result)]
    assert path == [("a", "node2"), ("b", "node1"), ("x", "node1"), ("c", "node1")]


def test_the_critical_path_leaves_out_the_steps_that_took_no_time():
    graph, result = run(node("quick", HOSTS[:1]), node("slow", HOSTS[:1], after=["quick"]))
    quick, slow = (result.node_results[name].host_results["node1"] for name in ("quick", "slow"))
    quick.start_time = quick.end_time = slow.start_time = result.start_time
    slow.end_time = result.end_time = result.start_time + 2
    path = kubexm.html_report(graph, result).partition("Critical path")[2].partition("</pre>")[0]
    assert "slow" in path and "quick" not in path


def test_the_page_is_escaped_and_self_contained():
    page = kubexm.html_report(*run(node('"><script>', action=failing("<img src=x>"))))
    assert "<script" not in page and "<img" not in page and "&lt;img src=x&gt;" in page
    assert "http:" not in page and "https:" not in page


def test_an_empty_graph_has_every_report():
    graph, result = run()
    assert "nothing to do" in kubexm.summary(graph, result, None)
    assert kubexm.plan_text(graph) and kubexm.plan_dot(graph) and kubexm.html_report(graph, result)
