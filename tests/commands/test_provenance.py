"""Each run says who ran what: in its log, in its result, and in the changed hosts' journals."""

import hashlib
import json
import re
from pathlib import Path

import pytest

import kubexm
from support.operating import Site, in_folder, put


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(kubexm, "local_user", lambda: "ann")
    monkeypatch.setattr(kubexm.socket, "gethostname", lambda: "bastion")
    monkeypatch.delenv("SUDO_USER", raising=False)
    return Site(tmp_path)


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def last_run(site):
    return json.loads((site.cluster.work_dir / "result.json").read_text())["run"]


def last_log(site):
    return max((site.cluster.work_dir / "runs").glob("*.log"))


def test_the_result_and_the_log_name_the_operator_and_the_inputs(site):
    run, bundle = last_run(site), kubexm.Bundle(site.bundle)
    bundle.verify()
    assert run == {
        "id": run["id"],
        "operator": "ann@bastion",
        "command": f"kubexm create --bundle {site.bundle} -f {site.cluster.path}",
        "check": False,
        "fileSha256": digest(site.cluster.path),
        "bundleSha256": hashlib.sha256(bundle.new_listing()).hexdigest(),
        "kubexmSha256": digest(kubexm.__file__),
    }
    assert json.dumps(run) in last_log(site).read_text()


def test_sudo_s_user_is_named_and_a_chore_has_no_bundle(site, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "bob")
    site.do("certs renew")
    run = last_run(site)
    assert (run["operator"], run["bundleSha256"]) == ("ann@bastion (by sudo from bob)", None)


def test_a_check_is_named_as_one(site):
    site.do("certs renew --check", 3)
    assert last_run(site)["check"] is True
    assert last_log(site).name.endswith("-certs-renew-check.log")


def test_a_host_s_journal_gets_one_line_for_each_run(site, tmp_path, monkeypatch):
    scripts, execute = [], kubexm.Console.execute

    def watched(console, *arguments):
        scripts.append(console.journal_script())
        return execute(console, *arguments)

    monkeypatch.setattr(kubexm.Console, "execute", watched)
    monkeypatch.setenv("SUDO_USER", "o'neil $(exit 9) %s")
    site.do("certs renew")
    root, [script] = tmp_path / "host", scripts

    def journal_after(*scripts, logger='echo "$@" >>"$ROOT/journal"; cat >>"$ROOT/journal"'):
        for each in scripts:
            done = in_folder(root, each, paths=["/run/kubexm-run"], **{"systemd-cat": logger})
            assert (done.returncode, done.stdout) == (0, "")
        return (root / "journal").read_text().splitlines()

    put(root, "journal")
    (root / "run").mkdir()
    assert journal_after(script) == []  # a host that kubexm has no record on
    put(root, "cluster.json")
    assert journal_after(script, script) == ["-t kubexm", json.dumps(last_run(site))]
    assert len(journal_after(script.replace(last_run(site)["id"], "2"))) == 4
    assert len(journal_after(script.replace(last_run(site)["id"], "3"), logger="exit 1")) == 4


def test_the_line_goes_with_a_step_s_change(site, monkeypatch):
    preambles, walk = [], Site.walk

    def watched(fleet, runtime, graph):
        preambles.append(runtime.before_change)
        walk(fleet, runtime, graph)

    monkeypatch.setattr(Site, "walk", watched)
    site.do(f"create --bundle {site.bundle}")
    [preamble] = preambles
    assert kubexm.MARK_UNPROVED in preamble
    assert re.findall(r"'(\{.*\})' \| systemd-cat", preamble) == [json.dumps(last_run(site))]
