"""Runner verbs and step kinds, through an unprivileged local shell and on temporary files only."""

import io
import json
import os
import queue
import random
import re
import threading
from dataclasses import replace
from pathlib import Path
from shlex import quote

import pytest

import kubexm as k

HOST = k.Host("here", local=True, privileged=False)
NAMES = [
    "plain",
    "two words",
    "it's",
    '"quoted"',
    "$(exit 9)",
    "`exit 9`",
    "-n",
    "*",
    "a\\nb",
    "100%s",
    "\u00e9\u4e16;#&|",
]
TEXTS = [
    *NAMES,
    "",
    "\n\n",
    "}\nexit 3\n",
    "[kubexm:hello]",
    "nul\0byte",
    "'" * 30_000,
    "x" * 10**6,
]
PEM = "-----BEGIN PRIVATE KEY-----\n" + "c2VjcmV0\n" * 30 + "-----END PRIVATE KEY-----\n"


@pytest.fixture
def events():
    return []


@pytest.fixture
def runtime(tmp_path, events, monkeypatch):
    monkeypatch.setattr(k, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(k, "_SECRET_VALUES", set())
    with k.RuntimeBuilder(
        None,
        [HOST],
        tmp_path / "work",
        {"x": "echo said; false"},
        k.Recorder(events.append),
        state_dir=str(tmp_path / "the state"),
    ).build() as built:
        yield built


@pytest.fixture
def runner(runtime):
    return runtime.runner(HOST)


@pytest.fixture
def apply(runtime):
    def run(step, **engine):
        graph = k.ExecutionGraph("test", [k.ExecutionNode("only", step, [HOST])])
        return k.Engine(**engine).execute(runtime, graph).node_results["only"].host_results["here"]

    return run


def verdict(result):
    assert result.status is k.Status.SUCCESS, result.message
    return "skipped" if result.skipped else "changed"


def mode(path):
    return path.stat().st_mode & 0o777


def source_of(path, data):
    path.write_bytes(data)
    return k.Source.of(path)


def test_facts_and_the_work_directory(runtime, runner):
    assert runner.connector.round_trips == 1 and runner.facts.probes == {"x": "said"}
    assert runner.facts.kernel == os.uname().release and runner.facts.memory_mb > 0
    assert mode(runtime.work_dir) == 0o700 and (runtime.work_dir / "hosts/here").is_dir()
    assert runtime.runner(runtime.control_node).run("echo $STATE") == f"{runtime.work_dir}\n"


def test_the_control_node_has_its_own_facts(runtime):
    facts = runtime.task_context().facts[runtime.control_node.name]
    assert (facts.kernel, facts.probes) == (os.uname().release, {})
    assert runtime.runner(runtime.control_node).facts == facts


def test_status_and_both_outputs_are_kept_apart(runner):
    assert runner.attempt("printf out; printf err >&2; exit 7") == k.Reply(7, "out", "err")
    assert runner.succeeds("true") and not runner.succeeds("false; true")
    with pytest.raises(k.CommandError, match="exit status 1: why"):
        runner.run("echo why >&2; false")
    with pytest.raises(k.KubexmError, match="NUL"):
        runner.run("echo \0")


@pytest.mark.parametrize(
    "script",
    [
        "cat",
        "exit 1",
        "echo 'open",
        "}",
        "cd /dev; X=1; umask 077",
        "exec >&- 2>&-",
        "kill -9 $$",
        "seq 200000; seq 200000 >&2",
    ],
)
def test_no_script_disturbs_the_next(runner, script):
    runner.attempt(script)
    assert runner.attempt('echo "$PWD $X $(umask) $LC_ALL"') == k.Reply(0, "/  0022 C\n", "")


def test_a_closed_runtime_runs_nothing(runtime, runner):
    runtime.close()
    with pytest.raises(k.Interrupted):
        runner.run("true")


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_content_arrives_intact(runner, tmp_path, text):
    runner.write(str(tmp_path / "file"), text)
    assert (tmp_path / "file").read_bytes() == text.encode()
    assert runner.read(str(tmp_path / "file")) == text


@pytest.mark.parametrize("name", NAMES)
def test_odd_paths_arrive_intact(apply, tmp_path, name):
    folder = tmp_path / "out" / name
    upload = k.Upload("upload", {str(folder / "copy"): source_of(tmp_path / "source", b"data")})
    for step in (k.File(str(folder / name), "text"), upload):
        assert [verdict(apply(step)) for _ in range(2)] == ["changed", "skipped"]
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        name: "text",
        "copy": "data",
    }


def test_a_path_that_the_ledger_cannot_hold_is_refused(runner, tmp_path):
    with pytest.raises(k.KubexmError, match="absolute path on one line"):
        runner.write(f"{tmp_path}/two\nlines", "")
    with pytest.raises(k.KubexmError, match="absolute path on one line"):
        k.draft_path("relative")


def test_the_ledger_notes_each_change_once_and_keeps_the_original(runner, tmp_path):
    old, new = tmp_path / "old", tmp_path / "folder/new"
    old.write_text("theirs")
    assert runner.read(str(new)) is None
    for text in ("first", "second"):
        runner.write(str(old), text)
        runner.write(str(new), text, 0o600)
    state = tmp_path / "the state"
    assert (state / "ledger").read_text().splitlines() == [
        f"folder {state}",
        f"replaced {old}",
        f"folder {new.parent}",
        f"file {new}",
    ]
    assert (state / f"original{old}").read_text() == "theirs"
    assert [mode(path) for path in (state, new.parent, new, old)] == [0o700, 0o755, 0o600, 0o644]


def test_binary_data_travels_both_ways(runner, tmp_path):
    data = random.Random(0).getrandbits(8 * 3_000_000).to_bytes(3_000_000, "big")
    source, back = source_of(tmp_path / "source", data), io.BytesIO()
    runner.upload(source.part(5, 2_500_000), str(tmp_path / "part"))
    runner.download(str(tmp_path / "part"), back)
    assert back.getvalue() == data[5:2_500_005]
    assert runner.pipe(source, "sha256sum") == f"{source.sha256}  -\n"


def test_input_that_a_script_leaves_unread_is_never_run(runner, tmp_path):
    source = source_of(tmp_path / "source", f"touch {quote(str(tmp_path))}/ran\n".encode() * 30_000)
    with pytest.raises(k.CommandError, match="no thanks"):
        runner.pipe(source, "echo no thanks >&2; exit 1")
    assert runner.succeeds("true") and not (tmp_path / "ran").exists()


def test_an_upload_that_is_cut_short_leaves_the_old_file(runner, tmp_path):
    (tmp_path / "file").write_text("old")
    source = replace(source_of(tmp_path / "source", b"new"), size=9)
    with pytest.raises(k.InputError, match="cut short"):
        runner.upload(source, str(tmp_path / "file"))
    assert (tmp_path / "file").read_text() == "old"


def test_a_ticket_starts_a_job_once_and_it_can_be_stopped(runner, tmp_path):
    for ticket in ("1", "1", "2"):
        runner.start_job("job", f"echo run >>{quote(str(tmp_path))}/runs; echo log; exit 3", ticket)
        assert runner.job_result("job", 60) == k.Reply(3, "log\n", "")
    assert (tmp_path / "runs").read_text() == "run\nrun\n"
    runner.start_job("job", "sleep 100", "3")
    assert runner.job_result("job", 0.1) is None
    runner.stop_job("job")
    assert runner.job_result("job", 60).status != 0


@pytest.mark.parametrize("detach", [False, True])
def test_command(apply, tmp_path, detach):
    path = quote(str(tmp_path / "made"))
    step = k.Command("make", lambda c: f"touch {path}", unless=f"test -e {path}", detach=detach)
    assert [verdict(apply(step)) for _ in range(2)] == ["changed", "skipped"]
    result = apply(
        k.Command(
            "break", "echo why; exit 4", undo=f"rm {path}", detach=detach, diagnose="echo evidence"
        )
    )
    assert (result.message, result.command) == ("exit status 4: why\nevidence", "echo why; exit 4")
    assert "why" in result.stdout and not (tmp_path / "made").exists()


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("refuses", [False, True])
def test_nothing_is_undone_when_the_guard_refuses(apply, tmp_path, detach, refuses):
    def guard(c):
        if refuses:
            raise k.KubexmError("no quorum")

    undo = f"touch {quote(str(tmp_path / 'undone'))}"
    result = apply(k.Command("break", "exit 4", undo=undo, guard=guard, detach=detach))
    assert result.message == ("no quorum" if refuses else "exit status 4")
    assert (tmp_path / "undone").exists() is not refuses


@pytest.mark.parametrize("detach", [False, True])
def test_a_retried_step_reports_its_last_attempt(apply, tmp_path, detach):
    mark = quote(str(tmp_path / "tried"))
    script = f"if [ -e {mark} ]; then echo second; else touch {mark}; echo first; exit 1; fi"
    result = apply(k.Command("twice", script, retry=k.RetryPolicy(2, 0), detach=detach))
    assert verdict(result) == "changed"
    assert "second" in result.stdout and "first" not in result.stdout


def test_a_retry_that_finds_the_work_done_reports_no_output(apply, tmp_path):
    mark = quote(str(tmp_path / "done"))
    script, retry = f"touch {mark}; echo first; exit 1", k.RetryPolicy(2, 0)
    result = apply(k.Command("once", script, lambda c: f"test -e {mark}", retry=retry))
    assert (verdict(result), result.stdout) == ("skipped", "")


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("unless, lines", [(None, 100), ("false", 100), ("true", 0)])
def test_a_command_gives_its_whole_output(apply, detach, unless, lines):
    handle, got = k.Handle("numbers"), []
    apply(k.Command("count", "seq 100", unless, detach=detach, gives=handle))
    assert verdict(apply(k.Call("use", lambda c: got.append(c.get(handle))))) == "changed"
    assert got == ["".join(f"{number + 1}\n" for number in range(lines))]


def test_a_guard_is_asked_once_and_only_when_there_is_work(apply):
    asked = []
    for unless in ("true", "false"):
        apply(k.Command("work", "sleep 0.2", unless, detach=True, guard=asked.append))
    assert len(asked) == 1


def test_a_detached_command_holds_no_worker_while_it_runs(runtime, tmp_path, events):
    """It can end only after the other step, and is asked after without ever being waited on."""
    mark, trips = quote(str(tmp_path / "go")), []
    connector, run = runtime.runner(HOST).connector, runtime.runner(HOST).connector.run
    connector.run = lambda script, *rest: trips.append(script) or run(script, *rest)
    slow = k.Command("slow", f"until [ -e {mark} ]; do sleep 0.05; done", detach=True, cost=9)
    nodes = [
        k.ExecutionNode("slow", slow, [HOST]),
        k.ExecutionNode("other", k.Command("other", f"touch {mark}"), [HOST]),
    ]
    result = k.Engine(workers=1).execute(runtime, k.ExecutionGraph("test", nodes))
    assert result.status is k.Status.SUCCESS
    assert [event.node for event in events if event.kind == "start"] == ["slow", "other"]
    assert set(re.findall(r"flock -w (\S+)", "".join(trips))) == {"0"}


def test_a_failed_jobs_whole_output_is_kept_in_the_hosts_folder(apply, runtime, events):
    k.Secret("hunter-two")
    result = apply(k.Command("long", "echo hunter-two; seq 99; exit 1", detach=True, id="a-job"))
    path = runtime.work_dir / "hosts/here/a-job.log"
    assert "***" not in result.message
    assert path.read_text().split() == ["***", *map(str, range(1, 100))]
    assert [str(path) in event.text for event in events if event.kind == "notice"] == [True]


def test_a_call_that_was_given_up_on_can_no_longer_act(apply, tmp_path, monkeypatch):
    monkeypatch.setattr(k, "OVERRUN_SECONDS", 0)
    go, errors = threading.Event(), queue.SimpleQueue()

    def late(c):
        runner = c.runner
        go.wait(60)
        try:
            runner.write(str(tmp_path / "late"), "text")
        except k.KubexmError as error:
            errors.put(str(error))

    assert apply(k.Call("late", late, timeout=0.05)).message == "timed out"
    go.set()
    assert errors.get(timeout=60) == "timed out"
    assert not (tmp_path / "late").exists()


@pytest.mark.parametrize("detach", [False, True])
def test_a_command_is_killed_at_its_timeout(apply, detach):
    assert apply(k.Command("slow", "sleep 100", timeout=0.3, detach=detach)).message.startswith(
        "timed out"
    )


def test_a_watch_can_end_a_detached_command(apply, runner, monkeypatch):
    monkeypatch.setattr(k, "WATCH_SECONDS", 0.01)

    def watch(c):
        if "script" in c.memory:
            raise k.KubexmError("no hope")

    assert apply(k.Command("slow", "sleep 100", detach=True, watch=watch)).message == "no hope"
    assert runner.job_result("slow", 60).status != 0


def test_file_repairs_content_and_mode(apply, tmp_path):
    path = tmp_path / "file"
    step = k.File(str(path), lambda c: c.host.name, 0o640)
    for spoil in (lambda: None, lambda: path.write_text("other"), lambda: path.chmod(0o600)):
        spoil()
        assert verdict(apply(step)) == "changed"
        assert (path.read_text(), mode(path)) == ("here", 0o640)


def test_a_check_shows_a_diff_unless_the_file_is_private(apply, tmp_path):
    path = tmp_path / "file"
    assert apply(k.File(str(path), "new\n"), check=True).message == f"{path} is new"
    path.write_text("old\n")
    assert apply(k.File(str(path), "new\n"), check=True).message.endswith("-old\n+new")
    assert apply(k.File(str(path), "new\n", 0o600), check=True).message.endswith("not shown)")
    assert path.read_text() == "old\n" and not (tmp_path / "the state").exists()


def test_upload_sends_only_what_differs(apply, tmp_path, events):
    files = {
        str(tmp_path / name): source_of(tmp_path / f"{name}.in", name.encode())
        for name in ("one", "three")
    }
    step = k.Upload("upload", files, 0o755)
    assert verdict(apply(step)) == "changed" and mode(tmp_path / "one") == 0o755
    (tmp_path / "three").write_text("spoilt")
    assert apply(step, check=True).message == str(tmp_path / "three")
    assert verdict(apply(step)) == "changed" and (tmp_path / "three").read_text() == "three"
    assert [event.detail for event in events if event.kind == "transfer"] == [3, 5, 5]


@pytest.mark.parametrize(("copy", "is_streamed"), [(b"whole", False), (b"wh\0\0e", True)])
def test_a_copy_with_a_hole_is_sent_again(apply, tmp_path, monkeypatch, copy, is_streamed):
    def scp(_connector, _source, path, _timeout):
        Path(path).write_bytes(copy)
        return True

    source, target = source_of(tmp_path / "program.in", b"whole"), tmp_path / "program"
    monkeypatch.setattr(k.Connector, "copy", scp)
    if not is_streamed:
        monkeypatch.delattr(k.Source, "chunks")
    assert verdict(apply(k.Upload("upload", {str(target): source}))) == "changed"
    assert target.read_bytes() == b"whole"


def test_upload_can_keep_each_files_mode(apply, tmp_path):
    files = {
        str(tmp_path / name): source_of(tmp_path / f"{name}.in", b"") for name in ("key", "run")
    }
    (tmp_path / "key.in").chmod(0o600)
    (tmp_path / "run.in").chmod(0o750)
    step = k.Upload("upload", files, None)
    assert [verdict(apply(step)) for _ in range(2)] == ["changed", "skipped"]
    assert (mode(tmp_path / "key"), mode(tmp_path / "run")) == (0o600, 0o750)


def test_upload_notices_a_new_source_that_has_no_digest_yet(apply, tmp_path):
    source = source_of(tmp_path / "source", b"oldnew")
    for offset in (0, 3):
        step = k.Upload("upload", {str(tmp_path / "copy"): source.part(offset, 3)})
        assert verdict(apply(step)) == "changed"
    assert (tmp_path / "copy").read_text() == "new"


def test_fetch_gives_a_value_that_is_never_logged(apply, events):
    handle, got = k.Handle("number"), []
    results = [
        apply(k.Fetch("fetch", "echo $((987654 * 1000))", handle, int)),
        apply(k.Call("use", lambda c: got.append(c.get(handle)))),
        apply(k.Fetch("fetch", "echo $((987654 * 1000)); false", handle)),
    ]
    assert got == [987654000] and "987654000" not in repr([results, events])


def test_wait_for(apply, tmp_path):
    path = quote(str(tmp_path / "tries"))
    step = k.WaitFor("third", f"echo >>{path}; [ $(wc -l <{path}) -ge 3 ]")
    assert [verdict(apply(step)) for _ in range(2)] == ["changed", "skipped"]
    assert apply(k.WaitFor("never", lambda c: False, 0.05)).message == "timed out: not so yet"


@pytest.mark.parametrize("secret", ["hunter-two", 'hunter\'s "two"', "hunter\ntwo", "hunter" * 99])
def test_a_secret_reaches_no_result_or_event(apply, events, secret):
    assert repr(k.Secret(secret)) == "***"
    result = apply(k.Command("leak", f's={quote(secret)}; echo "$s"; echo "$s" >&2; false'))
    assert result.message == "exit status 1: ***"
    assert "hunter" not in json.dumps(result.to_json()) + repr([result, events])


def test_keys_and_tokens_are_known_by_their_shape(apply, events):
    result = apply(k.Command("leak", f"printf %s {quote(PEM)} abcdef.0123456789abcdef; false"))
    assert result.message == "exit status 1: ***\nabcdef.***"
    assert not any(part in repr([result, events]) for part in ("c2VjcmV0", "0123456789abcdef"))
