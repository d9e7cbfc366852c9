"""Standard input, `validate --json` and `--strict`, and the JSON object of an early stop."""

import io
import json
import sys
from pathlib import Path

import pytest
import test_cli
import test_cluster_file
import yaml
from test_cluster_file import HEAD

import kubexm

cli, scratch = test_cli.cli, test_cli.scratch
forget_secrets = test_cluster_file.forget_secrets

DOUBTFUL = HEAD + "  global: {password: CHANGE_ME}\n"
ITS_WARNING = {
    "error": "looks like a placeholder, and is taken as it is",
    "place": "spec.global.password",
    "line": 6,
    "fix": "write the real value",
}


@pytest.fixture
def piped(cli, monkeypatch):
    def piped(words, text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli(f"{words} -f -")

    return piped


@pytest.fixture
def answer(cli):
    """The status, and all of standard output as one JSON value."""

    def answer(words, text=HEAD):
        Path("c.yaml").write_text(text)
        status, out, _ = cli(f"{words} -f c.yaml --json")
        return status, json.loads(out)

    return answer


@pytest.mark.parametrize("text", [HEAD, "// ours\n" + json.dumps(yaml.safe_load(HEAD))])
def test_the_file_may_come_on_standard_input(piped, text):
    status, out, err = piped("validate", text)
    assert (status, err) == (0, "")
    assert out.startswith("<stdin> is valid: 1 control plane, 1 worker")


@pytest.mark.parametrize(
    ("text", "said"), [("", "<stdin> must hold one document"), ("a: [", "<stdin>: line 1")]
)
def test_a_mistake_on_standard_input_names_it(piped, text, said):
    status, _, err = piped("validate", text)
    assert status == 2 and said in err


def test_paths_on_standard_input_start_at_the_current_folder(piped, tmp_path):
    Path("a.yaml").write_text("kind: [")
    text = HEAD + "  addons: [{name: app, sources: {yaml: {path: a.yaml}}}]"
    assert str(tmp_path / "a.yaml") in piped("validate", text)[2]


def test_validate_lists_its_warnings(answer):
    assert answer("validate") == (0, {"valid": True, "warnings": []})
    assert answer("validate", DOUBTFUL) == (0, {"valid": True, "warnings": [ITS_WARNING]})


def test_strict_takes_a_warning_for_a_mistake(answer, cli):
    assert answer("validate --strict")[0] == 0
    expected = {"valid": False, **ITS_WARNING, "exitCode": 2, "problems": [ITS_WARNING]}
    assert answer("validate --strict", DOUBTFUL) == (2, expected)
    status, out, err = cli("validate --strict -f c.yaml")
    assert (
        (status, out) == (2, "") and "global.password" in err and "1 warning, which --strict" in err
    )


@pytest.mark.parametrize("command", ["validate", "create"])
def test_an_unknown_key_needs_no_strict(answer, command):
    mistake = {
        "error": "unknown key",
        "place": "spec.kubernetes.maxPod",
        "line": 6,
        "fix": "did you mean maxPods?",
    }
    status, found = answer(command, HEAD + "  kubernetes: {maxPod: 9}\n")
    assert (status, found["problems"]) == (2, [mistake])


def test_strict_counts_a_secret_that_is_not_there(answer, monkeypatch):
    monkeypatch.delenv("NO_SUCH_PASSWORD", raising=False)
    text = HEAD + "  global: {password: {env: NO_SUCH_PASSWORD}}"
    assert [answer(words, text)[0] for words in ("validate", "validate --strict")] == [0, 2]


@pytest.mark.parametrize("command", ["validate", "create", "status"])
def test_each_mistake_has_its_place_and_fix(answer, command):
    text = HEAD + "  etcd: {port: 0}\n  kubernetes: {containerManager: docker}\n"
    status, found = answer(command, text)
    first, second = found["problems"]
    assert status == found["exitCode"] == 2 and first.items() < found.items()
    assert (first["place"], first["line"], first["fix"]) == ("spec.etcd.port", 6, None)
    assert second == {
        "error": "'docker' is not supported",
        "place": "spec.kubernetes.containerManager",
        "line": 7,
        "fix": "write containerd",
    }


def test_bad_syntax_has_its_line(answer):
    status, found = answer("create", "a: 1\nb: [2")
    assert (status, found["line"], found["place"], found["fix"]) == (2, 2, "c.yaml", "add ']'")


def test_bad_usage(answer, cli):
    status, found = answer("create --no-such-flag")
    assert status == found["exitCode"] == 2 and "--no-such-flag" in found["error"]
    assert "--help" in found["fix"]
    assert cli("create -f c.yaml --no-such-flag")[:2] == (2, "")
    assert cli("exec --no-such-flag -- ls --json")[:2] == (2, "")


def test_an_unreachable_host(answer, monkeypatch):
    def gather_facts(connector, *_):
        if connector.host.name == kubexm.CONTROL_NODE:
            return kubexm.Facts()
        raise kubexm.Unreachable("no route; check its address")

    monkeypatch.setattr(kubexm, "gather_facts", gather_facts)
    status, found = answer("kubeconfig")
    assert status == found["exitCode"] == 1
    assert sorted(found["problems"], key=lambda each: each["place"]) == [
        {"error": "no route", "place": name, "line": None, "fix": "check its address"}
        for name in "ab"
    ]


@pytest.mark.parametrize(
    ("error", "status", "parts"),
    [
        (KeyboardInterrupt(), 130, ("interrupted", None, "the same command carries on")),
        (OSError(28, "No space", "/srv/log"), 1, ("No space", "/srv/log", None)),
        (kubexm.KubexmError("it said open-sesame"), 1, ("it said ***", None, None)),
    ],
)
def test_other_early_stops(answer, monkeypatch, error, status, parts):
    def fail(_):
        kubexm.Secret("open-sesame")
        raise error

    monkeypatch.setattr(kubexm, "load_cluster", fail)
    got, found = answer("create")
    assert got == found["exitCode"] == status
    assert (found["error"], found["place"], found["fix"]) == parts


def test_a_local_file_error_names_its_path(cli, tmp_path):
    Path("bad.yaml").write_bytes(b"kind: \xff\n")
    Path("c.yaml").write_text(HEAD + "  addons: [{name: app, sources: {yaml: {path: bad.yaml}}}]")
    for file, named in (("bad.yaml", "bad.yaml"), ("c.yaml", "bad.yaml"), ("no.yaml", "no.yaml")):
        status, _, err = cli(f"validate -f {file}")
        assert status == 2 and named in err
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "absent/a.txt", tmp_path / "folder"):
        with pytest.raises(OSError) as caught:
            kubexm.save_text(path, "text")
        assert caught.value.filename == str(path)  # and not the draft's
    assert not list(tmp_path.glob(".folder*"))


def test_standard_input_is_never_cut_short(monkeypatch):
    monkeypatch.setattr(kubexm, "MAX_DOCUMENT_SIZE", 20)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("# \xe9\xe9\n".encode() * 9)))
    with pytest.raises(kubexm.InputError, match="over the limit"):
        kubexm.load_cluster("-")
