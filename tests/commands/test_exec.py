"""`exec`, through an unprivileged local shell."""

import json
import sys
from types import SimpleNamespace

import pytest
from test_steps import HOST, NAMES

import kubexm as k
from support.fleet import Fleet
from support.planning import write_cluster


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Gives the host's output, and the step's result."""
    monkeypatch.setattr(k, "_SECRET_VALUES", set())

    def execute(*words, **options):
        config = SimpleNamespace(options=k.OperationOptions(words=words, **options))
        builder = k.RuntimeBuilder(config, [HOST], tmp_path / "work", state_dir=str(tmp_path))
        with builder.build() as runtime:
            result = k.Engine().execute(runtime, k.Exec.pipeline.plan(runtime.task_context()))
            output = k.command_outputs(runtime.shared)["here"]
        return output, result.node_results["run-command.run-the-command"].host_results["here"]

    return execute


def output(status=0, stdout="", stderr="", truncated=False):
    return {"exitStatus": status, "stdout": stdout, "stderr": stderr, "truncated": truncated}


def test_words_arrive_as_they_were_given(execute):
    words = [*NAMES, "", "a\nb", "$HOME", "~", "@words@", "--", ">x"]
    found, result = execute(
        sys.executable, "-c", "import sys, json; print(json.dumps(sys.argv))", *words
    )
    assert json.loads(found["stdout"])[1:] == words
    assert result.status is k.Status.SUCCESS


def test_flags_after_the_dashes_are_the_commands():
    words = ["ls", "-f", "--limit", "x", "--json"]
    args = k.make_parser().parse_args(["exec", "-f", "c.json", "--", *words])
    options = k.operation_options(args)
    assert (list(options.words), options.limit, args.json) == (words, None, False)


@pytest.mark.parametrize("status", [0, 1, 7, 255])
def test_the_status_and_both_streams_are_kept_and_it_runs_once(execute, tmp_path, status):
    script = f'echo ran >>"$0"; printf " out\\n\\n"; printf err >&2; exit {status}'
    found, result = execute("sh", "-c", script, str(tmp_path / "runs"))
    assert found == output(status, " out\n\n", "err")
    assert (result.status is k.Status.FAILED) == bool(status)
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_no_shell_reads_the_command(execute):
    found, _ = execute("echo a; echo b")
    assert (found["exitStatus"], found["stdout"]) == (127, "")


def test_it_has_no_input(execute):
    assert execute("cat", timeout=20)[0] == output()


@pytest.mark.parametrize("extra", [0, 1, 3 * k.MAX_OUTPUT])
def test_long_output_is_cut_off_and_the_command_is_not(execute, extra):
    script = f"head -c {k.MAX_OUTPUT + extra} /dev/zero | tr '\\0' = && printf done >&2"
    found, _ = execute("sh", "-c", script)
    assert len(found.pop("stdout")) == k.MAX_OUTPUT
    assert found == {"exitStatus": 0, "stderr": "done", "truncated": bool(extra)}


def test_a_command_that_takes_too_long_is_ended(execute):
    found, result = execute("sh", "-c", "sleep 60; echo late", timeout=1)
    assert found == output(124)
    assert "timed out" in result.message


def test_secrets_are_masked(execute):
    assert execute("echo", "abcdef.0123456789abcdef")[0]["stdout"] == "abcdef.***\n"


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("flags", [[], ["--json"], ["--verbose"]])
def test_the_output_is_printed_and_saved_nowhere(tmp_path, monkeypatch, capsys, status, flags):
    def answer(connector, script, *_, **__):
        found = k.Reply(status, "planted-on-stdout\n", "planted-on-stderr\n")
        return found if "/etc/site.conf" in script else k.Reply(0, "", "")

    fleet = Fleet(k, write_cluster(tmp_path, {"a": "master"}), "v1.34.3")
    monkeypatch.setattr(k, "gather_facts", fleet.gather_facts)
    monkeypatch.setattr(k.Connector, "run", answer)
    argv = ["exec", "-f", str(fleet.cluster.path), *flags, "--", "cat", "/etc/site.conf"]
    assert k.main(argv) == bool(status)
    out = capsys.readouterr().out
    assert "planted-on-stdout" in out and "planted-on-stderr" in out
    saved = {p.suffix: p.read_text() for p in (tmp_path / ".kubexm").rglob("*") if p.is_file()}
    assert {".log", ".json", ".html"} <= saved.keys()
    assert "cat /etc/site.conf" in saved[".log"]
    assert [name for name, text in saved.items() if "planted" in text] == []


def test_equal_outputs_are_grouped():
    outputs = {
        "a": output(0, "same\n"),
        "b": output(3, "same\n"),
        "c": output(0, "same\n"),
        "d": output(0, "same\n", "warned\n"),
        "e": output(0, "long", truncated=True),
        "f": output(),
    }
    assert k.grouped_outputs(outputs).splitlines() == [
        *("== a, c: exit status 0", "same"),
        *("== b: exit status 3", "same"),
        *("== d: exit status 0", "same", "-- stderr", "warned"),
        *("== e: exit status 0", "long", f"-- cut off at {k.size_text(k.MAX_OUTPUT)}"),
        "== f: exit status 0",
    ]
