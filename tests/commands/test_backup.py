"""Opening a backup: format 1 as it was first written, and what damage does to it."""

import hashlib
import io
import json
import tarfile

import pytest
from test_preflight import FORMAT_1

import kubexm
from kubexm import Backup, InputError
from support.certificates import certificate
from support.history import History
from support.planning import write_cluster

AUTHORITY = certificate("ca 0").encode()
KEYS = (
    "ca.key",
    "sa.key",
    "sa.pub",
    "front-proxy-ca.key",
    "front-proxy-ca.crt",
    "etcd/ca.key",
    "etcd/ca.crt",
)


def snapshot(body):
    return body + hashlib.sha256(body).digest()


FILES = {
    "etc/kubernetes/pki/ca.crt": AUTHORITY,
    **{f"etc/kubernetes/pki/{name}": name.encode() for name in KEYS},
    "snapshot.db": snapshot(b"at the backup"),
    "etc/kubexm/kubeadm.yaml": b"the settings",
}


def archive(**changes):
    index = {
        "format": 1,
        "created": "2026-01-02T03:04:05+00:00",
        "cluster": json.loads(FORMAT_1),
        "revision": 42,
        **changes,
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()},
    }
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for name, data in {"backup.json": json.dumps(index).encode(), **FILES}.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return out.getvalue()


@pytest.fixture
def saved(tmp_path):
    def saved(data, name="backup.tar"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return saved


def test_format_1_opens(saved):
    backup = Backup.open(saved(archive()))
    assert (backup.record.cluster_id, backup.revision) == ("0123456789abcdef", 42)
    assert backup.keys() == {
        f"/{name}": data.decode() for name, data in FILES.items() if "/pki/" in name
    }
    assert backup.snapshot.read() == FILES["snapshot.db"]


def test_one_cut_anywhere_before_the_end_of_its_data_is_refused(saved):
    whole = archive()
    for length in range(0, len(whole.rstrip(b"\0")), 97):
        with pytest.raises(InputError, match=r"backup\.tar"):
            Backup.open(saved(whole[:length]))


@pytest.mark.parametrize(
    ("before", "name"),
    [(b"at the backup", "snapshot.db"), (b"the settings", "kubeadm.yaml"), (AUTHORITY, "ca.crt")],
)
def test_a_changed_member_is_named(saved, before, name):
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        Backup.open(saved(archive().replace(before, before.upper())))


@pytest.mark.parametrize("before, after", [(b": 42", b": 43"), (b'"format": 2', b'"format": 1')])
def test_a_changed_index_is_noticed_in_a_backup_made_today(saved, tmp_path, before, after):
    History(kubexm, "single", tmp_path)
    whole = (tmp_path / "backup.tar").read_bytes()
    assert Backup.open(saved(whole, "copy.tar")).revision == 42
    with pytest.raises(InputError, match=r"backup\.json is corrupt"):
        Backup.open(saved(whole.replace(before, after, 1), "copy.tar"))


@pytest.mark.parametrize(
    "changes",
    [
        {"cluster": []},
        {"cluster": {"name": "demo"}},
        {"revision": None},
        {"format": "1"},
        *(
            {"cluster": {**json.loads(FORMAT_1), key: value}}
            for key, value in (
                ("version", "new"),
                ("fixed", None),
                ("host", {}),
                ("upgradingFrom", 1),
            )
        ),
    ],
)
def test_a_damaged_index_is_refused(saved, changes):
    with pytest.raises(InputError, match="not a whole backup"):
        Backup.open(saved(archive(**changes)))


def test_a_later_format_asks_for_a_later_kubexm(saved):
    with pytest.raises(InputError, match="use a newer kubexm"):
        Backup.open(saved(archive(format=3)))


def test_a_later_snapshot_must_be_whole_and_of_the_same_cluster(saved, tmp_path):
    def opened(data):
        paths = {"archive": saved(archive()), "snapshot": saved(data, "later.db")}
        restore = kubexm.Restore(write_cluster(tmp_path), kubexm.OperationOptions(**paths))
        restore.open_inputs()
        return restore.backup

    later = snapshot(bytes(kubexm.CHUNK - 5) + AUTHORITY)  # the CA lies across two reads
    with pytest.raises(InputError, match="not a whole etcd snapshot"):
        opened(later[:-1])
    with pytest.raises(InputError, match="another cluster"):
        opened(snapshot(certificate("ca 1").encode()))
    assert opened(later).snapshot.read() == later


def test_a_missing_snapshot_is_not_called_damaged(tmp_path):
    with pytest.raises(InputError, match=r"absent\.db: there is no such file"):
        kubexm.open_snapshot(tmp_path / "absent.db")
