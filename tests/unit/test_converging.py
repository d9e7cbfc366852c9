"""Changing a daemon, and its record. The real scripts run, in a temporary folder."""

import hashlib
import os
import re
import subprocess
from dataclasses import replace

import pytest

import kubexm as k
from kubexm import Daemon, DaemonRecords, Difference, HostFile, Script
from support.planning import write_cluster

HOST = k.Host("a", local=True, privileged=False)
CONFIG, EXTRA, GENERATED = "/etc/demo/config", "/etc/demo/conf.d/extra", "/etc/demo/generated"
MIRROR = "/etc/containerd/certs.d/docker.io/hosts.toml"
RECORD = "/var/lib/kubexm/daemons/demo"

# A unit's state is two files. It reads its settings as it starts, and dies of the word "bad".
SYSTEMCTL = """\
#!/bin/sh
while case $1 in -*) ;; *) false ;; esac; do shift; done
case $1 in
  is-active) [ -e "$ROOT/active" ] ;;
  is-enabled) [ -e "$ROOT/enabled" ] ;;
  enable) : >"$ROOT/enabled" ;;
  stop) echo stop >>"$ROOT/calls"; rm -f "$ROOT/active" ;;
  restart)
    echo "restart with $(cat "$ROOT/etc/demo/config")" >>"$ROOT/calls"
    if grep -rq bad "$ROOT/etc/demo"; then rm -f "$ROOT/active"; else : >"$ROOT/active"; fi ;;
esac
"""


class Sandbox:
    """A connector to a host that is a folder: it moves each script's paths into that folder."""

    def __init__(self, root):
        self.root = root
        self.write("/stand-ins/systemctl", SYSTEMCTL, 0o755)
        self.write("/stand-ins/sync", "#!/bin/sh\n", 0o755)
        self.runner = k.Runner(self, k.Facts())

    def run(self, script, timeout, feed=None, sink=None, brief=False):
        moved = re.sub(r"/(etc|opt|run|usr|var)/", lambda found: f"{self.root}{found[0]}", script)
        done = subprocess.run(
            ["sh", "-ec", moved],
            cwd="/",  # as on a host; `cp -p --parents` of coreutils 9.1 fails anywhere else
            env={"ROOT": str(self.root), "PATH": f"{self.root}/stand-ins:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        printed = (each.replace(str(self.root), "") for each in (done.stdout, done.stderr))
        return k.Reply(done.returncode, *printed)

    def path(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, text, mode=0o644):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)

    def files(self, folder):
        """The text of each file below a folder, by the rest of its path."""
        top, root = self.path(folder), str(self.root)
        return {
            str(path)[len(str(top)) :].replace(root, ""): path.read_text().replace(root, "")
            for path in top.rglob("*")
            if path.is_file()
        }

    def records(self):
        return DaemonRecords.parse(self.runner.run(k.LIST_DAEMONS))

    def difference(self, daemon):
        return k.difference_of(daemon, HOST, k.Facts(), self.records())

    def calls(self):
        """The restarts and stops since this was last asked."""
        log = self.path("calls")
        lines = log.read_text().splitlines() if log.exists() else []
        log.write_text("")
        return lines


def demo(config="one", *more, **fields):
    usual = Daemon(
        "demo",
        [HostFile(CONFIG, config), *more],
        restart=k.sh(k.RESTART_UNIT, unit="demo", options=[]),
        health=Script("systemctl -q is-active demo"),
        unit="demo",
        disrupts=["demo"],
    )
    return replace(usual, **fields)


def generating(settings, **fields):
    generate = k.sh(Script("echo @settings@ >@path@"), settings=settings, path=GENERATED)
    return demo(settings=settings, generate=generate, generated=[GENERATED], **fields)


# Reading a listing, and comparing it with a daemon.


def signature(text, mode="644"):
    return f"{mode} {hashlib.sha256(text.encode()).hexdigest()}"


def records_of(recorded, present=None, troubles=()):
    """By default the host has the files that were recorded."""
    copies = {f"demo{path}": signature(text) for path, text in recorded.items()}
    files = {
        path: signature(text) for path, text in {**recorded, **(present or {})}.items() if text
    }
    return DaemonRecords("1", {**copies, **files}, troubles)


def difference(daemon, records, outdated=()):
    return k.difference_of(daemon, HOST, k.Facts(), records, outdated)


def test_a_listing_gives_each_daemon_its_own_copies():
    one, two = "1" * 64, "2" * 64
    records = DaemonRecords.parse(
        "format 1\nmode 600 etcd/etc/a\nmode 644 etcd-more/etc/b\nmode 640 /etc/a\n"
        f"{one}  etcd/etc/a\n{one}  etcd-more/etc/b\n{two}  /etc/a\n"
        "unfinished etcd\ndown kubelet\nreplaced kubelet\n"
    )
    assert (records.format, records.of("etcd")) == ("1", {"/etc/a": f"600 {one}"})
    assert (records.of("kubelet"), records.signatures["/etc/a"]) == ({}, f"640 {two}")
    assert records.troubles == {
        ("unfinished", "etcd"),
        ("down", "kubelet"),
        ("replaced", "kubelet"),
    }


def test_a_newer_format_is_refused():
    with pytest.raises(k.InputError, match="newer kubexm"):
        DaemonRecords.parse("format 2\n")


def test_a_daemon_that_is_as_recorded_has_no_difference():
    records = records_of({CONFIG: "one", "/running": "demo"}, troubles=[("down", "other")])
    found = difference(demo(programs=["demo"]), records, outdated=["other"])
    assert not found and not found.needs_restart


@pytest.mark.parametrize(
    ("daemon", "records", "is_edited"),
    [
        (demo(), DaemonRecords(), False),
        (demo("two"), records_of({CONFIG: "one"}), False),
        (demo(files=[HostFile(CONFIG, "one", 0o600)]), records_of({CONFIG: "one"}), False),
        (demo(), records_of({CONFIG: "one"}, {CONFIG: "edited"}), True),
        (demo(), records_of({CONFIG: "one"}, {CONFIG: None}), True),
        (demo("two"), records_of({CONFIG: "one"}, {CONFIG: "two"}), True),
    ],
    ids=["new", "content", "mode", "edited", "removed", "written but not in effect"],
)
def test_a_file_differs_unless_both_it_and_its_record_are_as_wanted(daemon, records, is_edited):
    found = difference(daemon, records)
    assert found == Difference(daemon.files, [], [CONFIG] if is_edited else [], [], [])
    assert found and found.needs_restart


@pytest.mark.parametrize(
    ("recorded", "troubles", "outdated", "expected"),
    [
        ({EXTRA: "x"}, [], [], {"dropped": [EXTRA]}),
        ({"/settings": "{}"}, [], [], {"has_new_settings": True}),
        ({}, [("down", "demo")], [], {"troubles": ["down"]}),
        ({}, [], ["demo", "other"], {"programs": ["demo"]}),
    ],
)
def test_each_other_difference_alone_asks_for_a_restart(recorded, troubles, outdated, expected):
    records = records_of({CONFIG: "one", **recorded}, troubles=troubles)
    found = difference(demo(programs=["demo"]), records, outdated)
    assert {name: value for name, value in vars(found).items() if value} == expected
    assert found.needs_restart


@pytest.mark.parametrize(
    ("present", "keeps_edits", "is_edited"),
    [("made", False, False), ("edited", False, True), ("edited", True, False), (None, True, True)],
)
def test_a_generated_file_may_keep_its_edits_but_not_be_missing(present, keeps_edits, is_edited):
    records = records_of({CONFIG: "one", GENERATED: "made", "/settings": "a"}, {GENERATED: present})
    found = difference(generating("a", keeps_edits=keeps_edits), records)
    assert (bool(found), found.edited) == (is_edited, [GENERATED] if is_edited else [])
    assert difference(generating("b"), records).has_new_settings


def test_the_files_of_registries_need_no_restart():
    mirror, records = HostFile(MIRROR, "m"), records_of({CONFIG: "one"})
    added = difference(demo("one", mirror), records)
    dropped = difference(demo(), records_of({CONFIG: "one", MIRROR: "m"}))
    assert added and dropped and not (added.needs_restart or dropped.needs_restart)
    assert difference(demo("two", mirror), records).needs_restart


# The scripts.


@pytest.fixture
def host(tmp_path):
    return Sandbox(tmp_path / "host")


@pytest.fixture
def converge(host, tmp_path, monkeypatch):
    """Runs the step under the real Engine, and returns the host's result."""
    monkeypatch.setattr(k, "POLL_SECONDS", 0.01)
    model = k.make_model(write_cluster(tmp_path), {})

    def converge(daemon, status="Success", **engine):
        runtime = k.RuntimeBuilder(None, [HOST], tmp_path / "work").offline()
        runtime.connected["a"] = k.HostRuntime(HOST, host, k.Facts(), host.runner)
        step = k.Converge(model, lambda _: daemon, daemon)
        graph = k.ExecutionGraph("test", [k.ExecutionNode("only", step, [HOST])])
        result = k.Engine(**engine).execute(runtime, graph).node_results["only"].host_results["a"]
        assert result.status == status, result.message
        return result

    return converge


@pytest.fixture
def serving(host, converge):
    """The host, once the daemon has come up on it."""
    converge(demo())
    assert host.calls() == ["restart with one"]
    return host


def test_a_host_without_records_lists_nothing(host):
    assert host.runner.run(k.LIST_DAEMONS) == "" and host.records().format == ""


def test_what_came_up_is_recorded_and_then_left_alone(host, converge):
    daemon = demo("one", HostFile(EXTRA, "private", 0o600))
    assert not converge(daemon).skipped
    records = host.records()
    assert (records.format, records.troubles) == ("1", set())
    assert records.of("demo") == {
        CONFIG: signature("one"),
        EXTRA: signature("private", "600"),
        "/running": records.signatures["demo/running"],
    }
    assert converge(daemon).skipped and host.calls() == ["restart with one"]


def test_a_change_restarts_once_and_leaves_only_its_record(serving, converge):
    converge(demo("two"))
    assert serving.calls() == ["restart with two"] and serving.files(RECORD)[CONFIG] == "two"
    assert sorted(os.listdir(serving.path(k.DAEMONS))) == ["demo", "format"]


def test_a_check_shows_the_change_and_makes_none(serving, converge):
    before = serving.files("/")
    result = converge(demo("two"), check=True)
    assert {"-one", "+two"} <= set(result.message.splitlines()) and [*result.disrupts] == ["demo"]
    assert serving.files("/") == before


def test_a_bad_change_is_taken_back_and_kept_as_evidence(serving, converge):
    converge(demo("two", HostFile(EXTRA, "bad")), "Failed")
    assert serving.calls() == ["restart with two", "restart with one"]
    assert serving.files("/etc") == {"/demo/config": "one"} and not serving.difference(demo())
    assert serving.files(f"{RECORD}.failed") == {CONFIG: "two", EXTRA: "bad", "/began": ""}
    converge(demo("three"))
    assert not serving.path(f"{RECORD}.failed").exists()


def test_a_dropped_file_returns_with_its_mode_and_its_folder(host, converge):
    good = demo("one", HostFile(EXTRA, "private", 0o600))
    converge(good)
    converge(demo("bad"), "Failed")
    assert host.files("/etc/demo") == {"/config": "one", "/conf.d/extra": "private"}
    assert not host.difference(good)


def test_a_daemon_that_never_came_up_is_stopped(host, converge):
    converge(demo("bad"), "Failed")
    assert host.calls() == ["restart with bad", "stop"]
    assert (host.files("/etc"), host.records().of("demo")) == ({}, {})


def test_a_guard_refuses_before_anything_is_written(serving, converge):
    def guard(c):
        raise k.KubexmError("not now")

    before = serving.files("/")
    assert converge(demo("two", guard=guard), "Failed").message == "not now"
    assert serving.files("/") == before


def test_taking_back_with_nothing_begun_does_nothing(serving):
    before = serving.files("/")
    serving.runner.run(k.take_back_script(demo()))
    assert serving.files("/") == before


def cut_short(host, daemon):
    """Leave a host as a run does that is killed once it has written the files."""
    host.runner.run(k.begin_script(daemon))
    for file in daemon.files:
        host.runner.write(file.path, file.content, file.mode)


def test_an_unfinished_change_keeps_the_last_good_files_through_another(serving, converge):
    cut_short(serving, demo("bad"))
    assert serving.records().troubles == {("unfinished", "demo")}
    converge(demo("bad again"), "Failed")
    assert serving.calls() == ["restart with bad again", "restart with one"]
    assert not serving.difference(demo())


@pytest.mark.parametrize("wanted", ["one", "two"])
def test_an_unfinished_change_is_finished_and_is_no_edit_by_hand(serving, converge, wanted):
    cut_short(serving, demo("two"))
    converge(demo(wanted))
    assert serving.calls() == [f"restart with {wanted}"] and not serving.difference(demo(wanted))
    assert not serving.path("/var/lib/kubexm/edited").exists()


def test_a_file_that_only_an_unfinished_change_wrote_goes_with_its_key(serving, converge):
    cut_short(serving, demo("one", HostFile(MIRROR, "mistyped")))
    converge(demo())
    assert serving.files("/etc") == {"/demo/config": "one"}


def test_an_edit_by_hand_is_set_back_and_kept(serving, converge):
    serving.write(CONFIG, "mine")
    converge(demo())
    assert serving.calls() == ["restart with one"]
    assert serving.files("/var/lib/kubexm/edited") == {CONFIG: "mine"}


def test_the_edits_of_one_daemon_stay_kept_when_another_is_set_back(serving, converge):
    other = Daemon("other", [HostFile("/etc/other", "theirs")])
    converge(other)
    serving.write(CONFIG, "mine")
    serving.write("/etc/other", "also mine")
    converge(demo())
    converge(other)
    assert serving.files("/var/lib/kubexm/edited") == {CONFIG: "mine", "/etc/other": "also mine"}


@pytest.mark.parametrize("lost", ["active", "enabled"])
def test_a_stopped_or_disabled_unit_is_started(serving, converge, lost):
    serving.path(lost).unlink()
    assert serving.records().troubles == {("down", "demo")}
    converge(demo())
    assert serving.calls() == ["restart with one"] and serving.records().troubles == set()


def test_a_program_that_was_replaced_since_the_start_is_noticed(host, converge):
    for name in ("first", "second"):
        host.write(f"/usr/local/bin/{name}", "old")
    daemon = demo(programs=["first", "second"])
    converge(daemon)
    assert host.records().troubles == set()
    host.write("/usr/local/bin/second", "a newer one")
    assert host.records().troubles == {("replaced", "demo")}
    converge(daemon)
    assert (len(host.calls()), host.records().troubles) == (2, set())


def test_files_are_generated_only_from_new_settings(host, converge):
    converge(generating("a", keeps_edits=True))
    host.write(GENERATED, "mine")
    converge(generating("a", keeps_edits=True, files=[HostFile(CONFIG, "two")]))
    assert host.files("/etc/demo") == {"/config": "two", "/generated": "mine"}
    converge(generating("b"))
    converge(generating("bad"), "Failed")
    assert (host.files(RECORD)["/settings"], host.files("/etc")["/demo/generated"]) == ("b", "b\n")


def test_a_mirror_comes_and_goes_with_its_folder_and_without_a_restart(serving, converge):
    assert not converge(demo("one", HostFile(MIRROR, "m"))).disrupts
    assert serving.path(MIRROR).exists()
    converge(demo())
    assert not serving.path(MIRROR).parent.exists() and serving.calls() == []


def test_a_folder_that_kubexm_did_not_make_stays(serving, converge):
    serving.path(MIRROR).parent.mkdir(parents=True)
    converge(demo("one", HostFile(MIRROR, "m")))
    converge(demo())
    assert os.listdir(serving.path(MIRROR).parent) == []


def test_a_daemon_without_files_is_removed_and_forgotten(serving, converge):
    gone = Daemon("demo", restart=Script("systemctl stop demo"))
    converge(gone)
    assert (serving.calls(), serving.files("/etc")) == (["stop"], {})
    assert os.listdir(serving.path(k.DAEMONS)) == ["format"] and converge(gone).skipped
