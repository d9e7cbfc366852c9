"""spec.backup: its rules, the real age, and the timer's own script in a temporary folder."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import kubexm
from kubexm import Backup, InputError
from support.certificates import certificate, private_key
from support.hosts import SHAPES, Site
from support.hosts_keys import RECIPIENT
from support.operating import in_folder, put
from support.planning import prepare, running, write_cluster
from support.snapshots import MARKER, database, with_checksum

pytestmark = pytest.mark.skipif(not shutil.which("age"), reason="needs age")

SNAPSHOT = with_checksum(database([MARKER, "/registry/pods/a/b", "/registry/pods/a/c"]))
ETCDCTL = """case $* in
*'192.0.2.1:2379 '*) exit 1 ;;
*--keys-only*) cat "$ROOT/found" ;;
*'snapshot save'*) echo "$*" >"$ROOT/asked"; cp "$ROOT/database" snapshot.db ;;
esac"""
DATE = 'case $* in *%d*Z) cat "$ROOT/now" ;; *) exec /bin/date "$@" ;; esac'


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Each has the `path` of a private key, its `secret` text and its `public` key."""
    folder, made = tmp_path_factory.mktemp("keys"), {}
    for name in ("age", "other", "ssh"):
        path = folder / name
        if name == "ssh":
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", path], check=True)
            public = Path(f"{path}.pub").read_text().strip()
        else:
            subprocess.run(["age-keygen", "-o", path], check=True, capture_output=True)
            public = path.read_text().splitlines()[1].split()[-1]
        secret = path.read_text().splitlines()[2]
        made[name] = SimpleNamespace(path=path, public=public, secret=secret)
    return made


@pytest.fixture
def cli(capsys):
    def cli(*words):
        status = kubexm.main(list(map(str, words)))
        return status, "".join(capsys.readouterr())

    return cli


@pytest.fixture
def validate(cli, tmp_path):
    def validate(**spec):
        hosts = [{"name": "a", "address": "192.0.2.1", "roles": "master"}]
        document = {"metadata": {"name": "demo"}, "spec": {"hosts": hosts, **spec}}
        return cli("validate", "-f", put(tmp_path, "c.json", json.dumps(document)))

    return validate


# The cluster file.


def test_recipients_lose_their_comments(tmp_path, keys):
    backup = {"recipients": [RECIPIENT, keys["ssh"].public], "destination": "/mnt/backups/"}
    read = write_cluster(tmp_path, backup=backup).backup
    assert read.recipients == [RECIPIENT, " ".join(keys["ssh"].public.split()[:2])]
    assert read.destination == kubexm.Destination(folder="/mnt/backups")


@pytest.mark.parametrize(
    ("backup", "etcd", "said"),
    [
        ({"recipients": ["keys/backup.pub"]}, {}, "expected one public key itself"),
        ({"recipients": [RECIPIENT[:-1]]}, {}, "expected one public key itself"),
        ({"recipients": [f"{RECIPIENT}\n{RECIPIENT}"]}, {}, "expected one public key itself"),
        ({"recipients": [], "destination": "/mnt/b"}, {}, "keys in plain text"),
        ({"destination": "s3://bucket"}, {}, "put a command under destination.command"),
        ({"destination": "/etc"}, {}, "belongs to the system"),
        ({"destination": {"command": "rclone copy $10 far:"}}, {}, "never names the backup"),
        ({"destination": "/mnt/b"}, {"backupPeriod": 0}, "would get nothing"),
    ],
)
def test_mistakes_are_named_once(validate, backup, etcd, said):
    status, printed = validate(backup={"recipients": [RECIPIENT], **backup}, etcd=etcd)
    assert status == 2 and said in printed and "has 1 mistake" in printed


@pytest.mark.parametrize("form", ["list", "text", "whole file", "misspelt", "mapping"])
@pytest.mark.parametrize("kind", ["age", "ssh"])
def test_a_private_key_is_refused_and_never_repeated(validate, keys, kind, form):
    whole, secret = keys[kind].path.read_text(), keys[kind].secret
    backup = {
        "list": {"recipients": [secret]},
        "text": {"recipients": secret},
        "whole file": {"recipients": [whole]},
        "misspelt": {"recipient": whole},
        "mapping": {"recipients": [{"key": whole}]},
    }[form]
    status, said = validate(backup=backup)
    assert status == 2 and secret[20:40] not in said
    assert form != "whole file" or "this is a private key" in said


# Commands, on make-believe hosts.


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build(**spec):
        return Site.built(tmp_path_factory.mktemp("site"), {**SHAPES["one, kubexm"], **spec})

    return build


@pytest.fixture
def site(build, keys):
    return build(backup={"recipients": [keys["age"].public, keys["ssh"].public]})


def files_with(text, *folders):
    files = [each for folder in folders for each in folder.rglob("*") if each.is_file()]
    return [each for each in files if text.encode() in each.read_bytes()]


@pytest.mark.parametrize(
    "spec",
    [
        {"backup": {"recipents": [RECIPIENT]}},
        {"backup": {"recipients": [RECIPIENT[:-1]]}},
        {"backup": [RECIPIENT]},
        {"backups": {"recipients": [RECIPIENT]}},
        {"security": {"recipients": [RECIPIENT]}},
        {"security": {"backup": {"recipients": [RECIPIENT]}}},
        {"system": {"backup": {"recipients": [RECIPIENT]}}},
    ],
    ids=lambda spec: json.dumps(spec).replace(RECIPIENT[:-1], ""),
)
def test_a_slip_in_the_file_never_gives_a_plain_backup(build, spec):
    site = build()
    site.edit(spec)
    earlier = files_with("PRIVATE KEY", site.folder)
    run = site.do("backup -o {here}/saved.tar", None)
    assert run.status != 0 and files_with("PRIVATE KEY", site.folder) == earlier


@pytest.mark.parametrize("kind", ["age", "ssh"])
def test_each_recipient_restores_it_and_no_plain_text_is_stored_here(
    site, keys, kind, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    site.world.api.objects["configmap/mine"] = {"data": "kept"}
    site.world.watcher = lambda _: plain.extend(files_with("configmap/mine", site.folder, tmp_path))
    plain = []
    assert "age has encrypted it" in site.do("backup -o {here}/saved").said
    site.world.watcher = None
    assert [path for path in site["a"].files if path.endswith((".age", "snapshot.db"))] == []
    del site.world.api.objects["configmap/mine"]
    assert "--identity" in site.do("restore {here}/saved", 2).said
    site.do(f"restore {{here}}/saved --identity {keys[kind].path}")
    assert site.world.api.objects["configmap/mine"] == {"data": "kept"}
    assert [*plain, *files_with("PRIVATE KEY", site.folder, tmp_path)] == []
    assert [script for script in site.scripts if keys[kind].secret in script] == []


def test_automatic_backups_are_encrypted_too_and_earlier_plain_ones_named(build, keys):
    site = build()
    site.do("create")
    site.edit({"backup": {"recipients": [keys["age"].public]}})
    assert "not encrypted; delete or encrypt each" in site.do("create").said
    site.do("delete")
    [plain], last = files_with("PRIVATE KEY", site.folder), site.folder.rglob("before-delete-*")
    assert plain.name.startswith("after-") and plain.suffix == ".tar"
    assert [Backup.open(each, keys["age"].path).record.cluster_name for each in last] == ["demo"]


def test_a_new_destination_is_tried_at_once_and_until_it_works(site):
    site.edit({"backup": {"destination": "/mnt/backups"}})
    site["a"].broken.add("kubexm-backup.service")
    assert "Correct spec.backup" in site.do("create", 1).said
    site["a"].broken.clear()
    assert [each.what for each in site.do("create").having("run")] == ["kubexm-backup.service"]
    assert site.do("create").having("run") == []


def test_a_check_does_not_show_the_command_which_may_hold_a_password(site):
    site.edit({"backup": {"destination": {"command": 'curl -u me:hunter22 -T "$1" far'}}})
    said = site.do("create --check", 3).said
    assert "send-backup" in said and "hunter22" not in said


def test_create_repeats_what_a_timer_has_failed_to_do(build):
    site = build()
    site["a"].failed.add("kubexm-renew.service")
    assert [each.what for each in site.do("create").having("run")] == ["kubexm-renew.service"]
    assert site["a"].failed == set()


def test_no_command_leaves_the_timer_without_its_age(build, keys):
    site = build()
    site.edit({"backup": {"recipients": [keys["age"].public]}})
    site.do("remove-node x", None)
    encrypts = "age --recipient" in site["a"].read("/etc/kubexm/make-backup")
    assert site["a"].has("/usr/local/bin/age") or not encrypts


# The timer's script.


class Timer:
    """A control plane's files below `root`. The first etcd member that it knows is down."""

    def __init__(self, root, **backup):
        self.root, etcd = root, {"keepBackupNumber": 2, "backupDir": "/srv/kept"}
        cluster = write_cluster(root, backup=backup, etcd=etcd)
        install, host = prepare("create", cluster, running(cluster)), cluster.hosts[0]
        self.prefix, self.record = f"demo-{install.model.id}-a-", install.model.state(host).record
        for file in install.backups.files():
            put(root, file.path, file.text(host, kubexm.Facts()))
        self.texts = {
            path: certificate(f"{Path(path).stem} 0") if ".crt" in path else private_key(path)
            for path in (*kubexm.BACKUP_KEY_FILES, kubexm.KUBEADM_CONFIG, kubexm.KEYRING)
        }
        for path, text in self.texts.items():
            put(root, path, text)
        servers = "    - --etcd-servers=https://192.0.2.1:2379,https://192.0.2.2:2379\n"
        put(root, f"{kubexm.MANIFESTS}/kube-apiserver.yaml", servers)
        put(root, kubexm.RECORD, kubexm.to_json(self.record.to_json()))
        put(root, "found", MARKER)
        (root / "database").write_bytes(SNAPSHOT)

    def run(self, day=1, mount="/mnt"):
        put(self.root, "now", f"202701{day:02}T000000Z")
        done = in_folder(
            self.root,
            (self.root / "etc/kubexm/make-backup").read_text(),
            paths=["/etc/kubernetes", "/etc/kubexm", "/srv/kept", "/mnt/far"],
            etcdctl=ETCDCTL,
            etcdutl="echo 'fe01cf57, 42, 3, 4.1 kB'",
            findmnt=f"echo {mount}",
            date=DATE,
            # The archive is to name the files as a host has them, without the temporary folder.
            cp='[ "$1" = --parents ] || exec /bin/cp "$@"; shift; to=$PWD; cd "$ROOT"\n'
            'for f; do [ "$f" = . ] || /bin/cp --parents "${f#"$ROOT"/}" "$to" || exit; done',
        )
        assert not (self.root / "var/lib/kubexm/backup-draft").exists()
        return done

    def days_in(self, folder):
        return [int(each.name[len(self.prefix) :][6:8]) for each in self.backups(folder)]

    def backups(self, folder):
        return sorted((self.root / folder).glob(f"*{self.prefix}2027*Z.tar*"))

    @property
    def noted(self):
        path = self.root / kubexm.BACKED_UP_BY_TIMER[1:]
        return path.read_text().strip() if path.exists() else None


@pytest.fixture(scope="module")
def sealed(tmp_path_factory, keys):
    timer = Timer(tmp_path_factory.mktemp("host"), recipients=[keys["age"].public])
    assert timer.run().returncode == 0
    return timer.backups("srv/kept")[0]


def test_the_timer_s_backup_opens_with_kubexm_and_with_tar(tmp_path):
    timer = Timer(tmp_path)
    assert [timer.run(day).returncode for day in (1, 2)] == [0, 0]
    [path] = timer.backups("var/lib/kubexm/backups")
    assert (path.name, path.stat().st_mode & 0o777) == (timer.noted, 0o600)
    assert "--endpoints https://192.0.2.2:2379 snapshot" in (tmp_path / "asked").read_text()
    backup = Backup.open(path)
    assert (backup.texts, backup.record, backup.revision) == (timer.texts, timer.record, 42)
    assert backup.snapshot.read() == SNAPSHOT
    (tmp_path / "out").mkdir()
    done = subprocess.run(["tar", "-xf", path], cwd=tmp_path / "out", capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (tmp_path / "out/snapshot.db").read_bytes() == SNAPSHOT
    assert (tmp_path / f"out{kubexm.CLUSTER_CA}").read_text() == timer.texts[kubexm.CLUSTER_CA]


def test_it_keeps_the_newest_in_both_places_and_spares_other_files(tmp_path, keys):
    timer = Timer(tmp_path, recipients=[keys["ssh"].public], destination="/mnt/far")
    fellow = timer.prefix.replace("-a-", "-a-2-")
    others = ["notes", f"{timer.prefix}mine.tar.age", f"{fellow}20200101T000000Z.tar.age"]
    spared = [put(tmp_path, f"{at}/{name}") for at in ("srv/kept", "mnt/far") for name in others]
    put(tmp_path, "var/lib/kubexm/backups/plain.tar")
    assert [timer.run(day).returncode for day in (1, 2, 3)] == [0, 0, 0]
    assert timer.days_in("srv/kept") == timer.days_in("mnt/far") == [2, 3]
    assert all(each.exists() for each in spared) and len(os.listdir(tmp_path / "mnt/far")) == 5
    assert Backup.open(timer.backups("mnt/far")[-1], keys["ssh"].path).texts == timer.texts
    assert files_with("PRIVATE KEY", *(tmp_path / each for each in ("var", "srv", "mnt"))) == []
    assert not (tmp_path / "var/lib/kubexm/backups").exists()


def test_a_share_that_is_not_mounted_is_a_failure(tmp_path):
    timer = Timer(tmp_path, recipients=[RECIPIENT], destination="/mnt/far")
    (tmp_path / "mnt/far").mkdir(parents=True)
    done = timer.run(mount="/")
    assert done.returncode == 1 and "no folder on a mounted volume" in done.stderr
    assert (timer.days_in("srv/kept"), timer.days_in("mnt/far"), timer.noted) == ([1], [], None)


def test_the_site_s_command_gets_the_file_and_may_fail(tmp_path):
    command = 'cp "$1" "$ROOT"/sent/\necho done'
    timer = Timer(tmp_path, recipients=[RECIPIENT], destination={"command": command})
    assert (timer.run(1).returncode, timer.noted) == (1, None)
    (tmp_path / "sent").mkdir()
    assert timer.run(2).returncode == 0
    assert (
        os.listdir(tmp_path / "sent")
        == [timer.noted]
        == [f"{timer.prefix}20270102T000000Z.tar.age"]
    )


def test_an_etcd_that_lacks_the_cluster_pushes_no_good_backup_out(tmp_path):
    timer = Timer(tmp_path)
    timer.run(1)
    put(tmp_path, "found", "")
    done = timer.run(2)
    assert done.returncode == 1 and "no etcd member" in done.stderr
    assert timer.days_in("var/lib/kubexm/backups") == [1]


# Opening one.


def test_verify_counts_the_objects(cli, sealed, keys):
    status, said = cli("backup", "verify", sealed, "--identity", keys["age"].path, "--json")
    found = json.loads(said)
    assert (status, found["name"], found["version"]) == (0, "demo", "v1.33.4")
    assert found["objects"] == {"configmaps": 1, "pods": 2}
    status, said = cli("backup", "verify", sealed, "--identity", keys["age"].path)
    assert status == 0 and "is whole: 3 objects of demo v1.33.4" in said


@pytest.mark.parametrize(
    ("snapshot", "said"),
    [
        (SNAPSHOT[:-1] + b"?", "fails etcd's checksum"),
        (with_checksum(b"k8s:enc:secretbox:v1:kubexm-0002-0123abcd:"), "key kubexm-0002-0123abcd"),
    ],
    ids=["checksum", "key"],
)
def test_verify_refuses_what_would_not_restore(cli, tmp_path, snapshot, said):
    timer = Timer(tmp_path)
    (tmp_path / "database").write_bytes(snapshot)
    timer.run()
    status, printed = cli("backup", "verify", *timer.backups("var/lib/kubexm/backups"))
    assert status == 2 and said in printed


def test_another_identity_is_refused_and_a_file_that_is_none_is_not_quoted(sealed, keys, tmp_path):
    with pytest.raises(InputError, match="no identity matched"):
        Backup.open(sealed, keys["other"].path)
    with pytest.raises(InputError, match="cannot open") as caught:
        Backup.open(sealed, put(tmp_path, "notes", "hunter2\n"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("length", [30, 200, 3000, -1])
def test_one_that_is_cut_is_refused(sealed, keys, tmp_path, length):
    (tmp_path / "cut").write_bytes(sealed.read_bytes()[:length])
    with pytest.raises(InputError, match=r"cannot open .*cut"):
        Backup.open(tmp_path / "cut", keys["age"].path)


def test_a_machine_without_age_takes_the_bundle_s(sealed, keys, tmp_path, monkeypatch):
    program, arch = shutil.which("age"), kubexm.architecture_of(os.uname().machine)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="this machine has no age"):
        Backup.open(sealed, keys["age"].path)
    put(tmp_path, f"bundle/{arch}/bin/age", f'#!/bin/sh\nexec {program} "$@"\n')
    opened = Backup.open(sealed, keys["age"].path, lambda: kubexm.Bundle(tmp_path / "bundle"))
    assert opened.snapshot.read() == SNAPSHOT
