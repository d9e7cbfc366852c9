"""Encrypted backups that leave the hosts, what `status` says of them, and a return from one."""

import base64
import hashlib
import json
import subprocess

import pytest
from scenarios import problems

from lab import check_traffic, premises, stock
from lab.bastion import VERSION, eventually, shape
from lab.machine import call, checked

pytestmark = [pytest.mark.lab, pytest.mark.long]
PLANES, SHARE = ("node1", "node2", "node3"), "/mnt/backups"


def rclone(op, *arguments):
    program = stock.conda_program("rclone", "rclone")
    options = ["--config", op.folder / "rclone.conf"]
    return checked(op.lab.run(program, *options, *arguments, env=op.environment))


def give_rclone(op):
    for host in PLANES:
        op.lab.put(host, stock.conda_program("rclone", "rclone"), "/usr/bin/rclone")
        op.lab.put(host, op.folder / "rclone.conf", "/root/.config/rclone/rclone.conf")


def mount_share(op):
    for host in PLANES:
        op.lab.sh(host, f"mkdir -p {SHARE}; mount -t tmpfs share {SHARE}")


def metrics(op, status):
    op.run("status", "--prometheus", "-o", "kubexm.prom", status=status)
    text = (op.folder / "kubexm.prom").read_text()
    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    return text.splitlines()


@pytest.fixture(scope="class")
def op(shared):
    (shared.folder / "rclone.conf").write_text(premises.RCLONE_CONF)
    shared.boot(shape(3, 1), stock.bundle_with_age(VERSION))
    with premises.object_store(shared.lab, shared.folder):
        eventually(lambda: rclone(shared, "mkdir", "site:backups") == "")
        yield shared


@pytest.mark.long(minutes=9)
class TestASiteWithAShareAndABucket:
    def test_create_tries_the_destination(self, op):
        call(stock.age().with_name("age-keygen"), "-o", op.folder / "age.key")
        call("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", op.folder / "ssh.key")
        recipients = [
            call(stock.age().with_name("age-keygen"), "-y", op.folder / "age.key"),
            (op.folder / "ssh.key.pub").read_text(),
        ]
        destination = {"folder": SHARE, "command": 'rclone copy "$1" site:backups'}
        op.spec["backup"] = {"recipients": recipients, "destination": destination}
        op.spec["etcd"] = {"keepBackupNumber": 2}
        op.spec["security"] = {"profile": "cis"}
        give_rclone(op)
        assert f"{SHARE} is no folder on a mounted volume" in op.run("create", status=1)
        assert "kubexm-backup.service failed" in problems(op)

        mount_share(op)
        op.run("create")
        assert len(rclone(op, "lsf", "site:backups").split()) == 3
        assert op.status()["backupAgeSeconds"] < 120
        assert "Nothing would change" in op.run("create", "--check")
        op.run("create")
        assert op.changes() == {}

    def test_the_timer_prunes_only_its_own(self, op):
        op.lab.sh("node1", f"touch {SHARE}/theirs.tar.age")
        op.lab.sh("node1", "for _ in 1 2; do sleep 1; systemctl start kubexm-backup; done")
        assert len(op.lab.sh("node1", f"ls -A {SHARE}").split()) == 3
        kept = op.lab.sh("node1", "ls -A /var/backups/etcd").split()
        assert [name.endswith("Z.tar.age") for name in kept] == [True, True]

    def test_a_backup_on_the_bastion_is_encrypted_even_if_killed(self, op):
        snapshot = "[ -e /var/lib/kubexm/snapshot.db ] || [ -e /var/lib/kubexm/backup.age ]"
        watch = f"timeout 60 sh -c 'until {snapshot}; do sleep 0.01; done'"
        op.kill_when(["backup", "-o", "now.age"], "node1", watch)
        op.run("backup", "-o", "now.age", "--force")
        plain = ["grep", "-rlaE", "BEGIN RSA PRIVATE|/registry/", op.folder, "--exclude=*.pyz"]
        found = subprocess.run([*plain, "--exclude-dir=cache"], capture_output=True, text=True)
        assert [path for path in found.stdout.split() if "/runs/" not in path] == []
        assert list(op.work_dir.glob("after-create-*.tar.age"))

        opened = subprocess.check_output(
            [stock.age(), "-d", "-i", op.folder / "ssh.key", op.folder / "now.age"]
        )
        assert b"snapshot.db" in subprocess.check_output(["tar", "t"], input=opened)
        said = op.run("backup", "verify", "now.age", "--identity=age.key", "--json", file=False)
        counts = json.loads(said)["objects"]
        for kind in ("nodes", "configmaps", "services", "clusterroles", "serviceaccounts"):
            assert counts[kind] == len(op.get(kind, "-A")["items"]), kind

    def test_monitoring_is_told_and_create_mends_it(self, op):
        assert 'kubexm_healthy{cluster="lab"} 1' in metrics(op, 0)
        op.lab.sh("node2", "systemctl -q disable --now kubexm-renew.timer")
        op.lab.sh("node3", "mv /usr/bin/rclone /root; ! systemctl start kubexm-backup")
        op.lab.sh("node3", "mv /root/rclone /usr/bin")
        said = problems(op)
        assert "node2: kubexm-renew.timer is stopped or disabled" in said
        assert "node3: kubexm-backup.service failed" in said
        failed = 'kubexm_timer_failed{cluster="lab",host="node3",timer="kubexm-backup"} 1'
        assert failed in metrics(op, 1)

        op.run("create")
        run = json.loads((op.work_dir / "result.json").read_text())["run"]
        for name, path in (("fileSha256", "cluster.json"), ("kubexmSha256", "kubexm.pyz")):
            assert run[name] == hashlib.sha256((op.folder / path).read_bytes()).hexdigest()
        for host, changed in (("node2", True), ("node3", True), ("node4", False)):
            lines = map(json.loads, op.lab.sh(host, "journalctl -t kubexm -o cat").splitlines())
            assert [each for each in lines if each["id"] == run["id"]] == [run] * changed

        op.kubectl("cordon", "node4")
        assert "yes,cordoned" in op.run("status")
        op.run("status", "--strict", status=1)
        op.kubectl("uncordon", "node4")
        assert "`certs renew`" in op.run("status", "--warn-days=400", status=1)
        op.run("status", "--strict")

    def test_the_cluster_returns_from_the_buckets_copy_alone(self, op):
        op.kubectl("create", "secret", "generic", "kept", "--from-literal=word=precious")
        op.lab.sh("node2", "systemctl start kubexm-backup")
        for host in PLANES:
            op.lab.wipe(host)
        op.forget()
        newest = max(name for name in rclone(op, "lsf", "site:backups").split() if "node2" in name)
        rclone(op, "copyto", f"site:backups/{newest}", op.folder / "last.age")

        assert "--identity" in op.run("restore", "last.age", "--yes", status=2)
        restore = ["restore", "last.age", "--identity", "age.key", "--yes"]
        op.kill_at(restore, "write the CAs on node1")
        op.run(*restore)
        assert base64.b64decode(op.get("secret/kept")["data"]["word"]) == b"precious"
        assert check_traffic(op.kubectl, "node4", "node1") == "hello from node4"
        assert op.status()["differences"] == []
