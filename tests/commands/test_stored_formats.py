"""What earlier releases left on hosts and bastions opens whole. See data/README.md."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import kubexm as k
from support.planning import prepare

DATA = Path(__file__).parents[1] / "data"


def state_of(format, marks=""):
    probes = dict.fromkeys(["authorities", "endpoint"], "")
    record = (DATA / f"record-{format}.json").read_text()
    probes.update(record=record, marks=f"joined etcd-member etcd-ca {marks}", serving="ok")
    return k.HostState.read("node1", probes)


@pytest.mark.parametrize(
    ("format", "marks", "added"),
    [
        (1, "", {"profile": "none", "autoRenewCerts": False}),
        (1, "renews", {"profile": "none", "autoRenewCerts": True}),
        (2, "cis renews", {"profile": "cis", "autoRenewCerts": True}),
        (3, "", {}),
    ],
)
def test_a_record_loses_nothing_and_gains_what_its_host_shows(format, marks, added):
    stored = json.loads((DATA / f"record-{format}.json").read_text())
    assert stored["format"] == format
    written = {**stored, **added, "networkPolicy": "", "format": 3}
    assert state_of(format, marks).record.to_json() == written


@pytest.mark.parametrize(("format", "marks", "profile"), [(1, "", "none"), (2, "cis", "cis")])
def test_the_file_that_init_wrote_still_tends_its_cluster(format, marks, profile):
    cluster = k.load_cluster(DATA / f"cluster-{format}.yaml")
    assert not cluster.warnings and not cluster.at().reading.mistakes()
    install = prepare("create", cluster, {"node1": state_of(format, marks)}, "v1.34.3")
    assert (install.spec.security.profile, install.changes.init) == (profile, [])
    assert [host.name for host in install.changes.join] == ["node2"]


def test_every_entry_of_a_ledger_is_undone():
    text = (DATA / "ledger").read_text()
    ledger = k.Ledger(text)
    assert [" ".join(each) for each in ledger.entries if each[0]] == text.splitlines()
    undo = ledger.disable_script() + ledger.undo_script()
    assert "swapon -a" in undo
    for subject in ledger.subjects("file", "replaced", "folder", "block", "unit"):
        assert subject in undo or subject.startswith(k.STATE_DIR)  # which goes whole, and last


def test_a_keyring():
    text = (DATA / "keyring-1.json").read_text()
    keys = k.keys_in(text)
    assert keys and {name: key.reveal() for name, key in keys.items()} == json.loads(text)["keys"]


@pytest.mark.parametrize("format", [1, 2])
def test_a_backup_gives_all_its_members_and_can_be_restored(format):
    path = DATA / f"backup-{format}.tar"
    with tarfile.open(path) as tar:
        members = {name: tar.extractfile(name).read() for name in tar.getnames()}
    index, backup = json.loads(members["backup.json"]), k.Backup.open(path)
    assert (index["format"], backup.revision) == (format, index["revision"])
    assert backup.record.to_json().items() >= {**index["cluster"], "format": 3}.items()
    opened = {name[1:]: text.encode() for name, text in backup.texts.items()}
    opened["snapshot.db"] = backup.snapshot.read()
    assert opened == {name: members[name] for name in index["files"]}
    assert backup.keyring == ((DATA / "keyring-1.json").read_text() if format == 2 else "")
    cluster = k.load_cluster(DATA / f"cluster-{format}.yaml")
    install = prepare("restore", cluster, {}, "v1.34.3", backup=backup)
    assert install.model.id == index["cluster"]["id"]


def test_a_bundle_verifies_and_takes_a_partial_one(tmp_path):
    base, part = (shutil.copy(DATA / f"bundle-{format}.tar", tmp_path) for format in (1, 2))
    assert [k.Package(Path(each)).index["format"] for each in (base, part)] == [1, 2]
    assert k.main(["bundle", "verify", base]) == 0
    assert k.main(["bundle", "merge", base, part, "-o", str(tmp_path / "merged.tar")]) == 0
    old, new = k.Bundle(Path(base)), k.Bundle(tmp_path / "merged.tar")
    assert (old.version, len(old.files), len(old.images["amd64"])) == ("v1.34.3", 31, 12)
    wanted = {name: file.read() for name, file in old.files.items()}
    wanted["amd64/bin/runc"] = b"runc, patched"
    assert {name: file.read() for name, file in new.files.items()} == wanted
