"""A file that disagrees with the cluster, and commands that could destroy something."""

import contextlib
import json
import shutil
import subprocess
import tarfile

import pytest

from lab import await_answer, check_traffic, stock
from lab.bastion import PLANE, VERSION, WORKER, eventually, shape
from lab.traffic import pod

pytestmark = [pytest.mark.lab, pytest.mark.long]
PLANES = ["node1", "node2", "node3"]
SCHEDULER = "/etc/kubernetes/manifests/kube-scheduler.yaml"


@contextlib.contextmanager
def edited(op):
    """The cluster file is set back when the block ends."""
    before = json.dumps(op.spec)
    try:
        yield op.spec
    finally:
        op.spec.clear()
        op.spec.update(json.loads(before))


def problems(op, **options):
    return "\n".join(op.status(1, **options)["problems"])


class TestOneControlPlane:
    def test_it_is_created_on_a_port_of_its_own(self, shared):
        shared.boot(shape(1, 2))
        del shared.spec["security"]
        shared.spec["controlPlaneEndpoint"] = {"port": 8443, "internalLoadbalancer": "haproxy"}
        shared.kill_at(["create"], "kubeadm join")
        shared.run("create")
        assert check_traffic(shared.kubectl, "node2", "node3") == "hello from node2"

    def test_the_api_servers_keep_their_port_behind_a_new_balancer(self, shared):
        with edited(shared) as spec:
            spec["controlPlaneEndpoint"] = {"port": 8443, "address": "192.0.2.1"}
            assert shared.status()["nodes"][0]["api"] is True
            report = shared.run("create", "--check", status=3)
        assert "repair" not in report and "bindPort" not in report

    def test_swapped_and_dropped_workers_are_refused(self, shared):
        before = shared.processes("node2", "node3")
        with edited(shared) as spec:
            two, three = spec["hosts"][1:]
            two["address"], three["address"] = three["address"], two["address"]
            assert "joined as node2" in shared.run("stop", "--limit", "node3", "--yes", status=2)
        with edited(shared) as spec:
            del spec["hosts"][2]
            for command in ("stop", "reboot", "upgrade", "delete"):
                output = shared.run(command, "--yes", status=2)
                assert "node3: part of the cluster and running" in output
        assert shared.processes("node2", "node3") == before

    def test_drains_ask_first_and_a_failed_reboot_counts(self, shared):
        cache = pod("cache", "node2", "exec sleep 9999")
        cache["spec"]["volumes"] = [{"name": "scratch", "emptyDir": {}}]
        shared.apply(cache)
        (shared.folder / "fail.sh").write_text("exit 1\n")
        reboot = ("reboot", "--limit", "node2", "--run", "fail.sh")
        output = shared.run(*reboot, status=2)
        assert "default/cache on node2 has no controller" in output
        assert "loses its emptyDir data (scratch)" in output and "not confirmed" in output
        assert shared.get("pod/cache")["metadata"].get("deletionTimestamp") is None

        shared.run(*reboot, "--yes", status=1)
        assert "node2: out of service" in problems(shared)
        output = shared.run("reboot", "--limit", "node3", "--yes", status=2)
        assert "node2: still out of service" in output
        shared.run("reboot", "--limit", "node2", "--limit", "node3", "--yes")
        assert {"node2", "node3"} <= set(shared.proved())
        assert shared.status()["healthy"]

    def test_only_upgrade_replaces_a_program(self, shared):
        patched = shared.folder / "patched"
        shutil.copytree(stock.bundle_folder(VERSION), patched)
        with (patched / "amd64/bin/runc").open("ab") as runc:
            runc.write(b"patched")
        check_traffic(shared.kubectl, "node2", "node3")
        assert "default/web-node2 on node2" in shared.run("upgrade", "--bundle", patched, status=2)
        shared.run("upgrade", "--bundle", patched, "--yes")
        assert len(list(shared.work_dir.glob("after-v1.34.3-*.tar"))) == 1
        assert "it keeps its runc" in shared.run("create")
        assert shared.read("node2", "/usr/local/bin/runc").endswith(b"patched")

    def test_a_chore_applies_no_setting_by_the_way(self, shared):
        with edited(shared) as spec:
            spec["security"] = {"etcdUser": "ture"}
            spec["etcd"] = {"quotaBackendBytes": 3 * 2**30, "snapshotCount": 4321}
            shared.run("etcd", "defrag")
        process = shared.lab.sh("node1", "ps -ww -o user=,args= -C etcd")
        assert process.startswith("etcd ") and "4321" not in process
        assert f"--quota-backend-bytes={3 * 2**30}" in process

    def test_a_scheduler_that_is_gone_or_locked_out_is_named_and_mended(self, shared):
        shared.lab.sh("node1", "sed -i 's|:8443|:1|' /etc/kubernetes/scheduler.conf")
        assert "the kubeconfig of kube-scheduler does not work" in problems(shared)
        shared.run("create")
        assert shared.status()["healthy"]
        shared.lab.sh("node1", f"rm {SCHEDULER}")
        eventually(lambda: not shared.lab.sh("node1", "pgrep kube-scheduler", check=False))
        found = problems(shared, deep=True)
        assert "kube-scheduler has no manifest" in found
        assert "the scheduler has not placed its pod" in found
        shared.run("create")
        assert shared.status()["healthy"]

    def test_after_a_power_cut_exit_0_means_that_pods_work(self, shared):
        check_traffic(shared.kubectl, "node2", "node3")
        shared.reboot("node2")
        shared.run("create")
        assert "node2" in shared.proved()
        boot = shared.lab.sh("node2", "cat /proc/sys/kernel/random/boot_id")
        assert shared.get("node/node2")["status"]["nodeInfo"]["bootID"] == boot

    def test_stop_runs_hooks_and_waits_out_the_grace_period(self, shared):
        # It takes 70 s to end, which is longer than a container gets with no pod to ask.
        script = (
            "mkdir /tmp/cgi-bin; printf '#!/bin/sh\\necho http >>/log/a; echo' >/tmp/cgi-bin/bye; "
            "chmod +x /tmp/cgi-bin/bye; httpd -p 8080 -h /tmp; "
            "trap 'sleep 70; echo ended >>/log/a; exit' TERM; while sleep 1; do :; done"
        )
        slow = pod("slow", "node2", script)
        [main] = slow["spec"]["containers"]
        main["volumeMounts"] = [{"name": "log", "mountPath": "/log"}]
        main["lifecycle"] = {"preStop": {"httpGet": {"path": "/cgi-bin/bye", "port": 8080}}}
        hook = {"exec": {"command": ["/bin/sh", "-c", "echo sidecar >>/log/a"]}}
        waits = ["/bin/sh", "-c", "trap exit TERM; while sleep 1; do :; done"]
        sidecar = {**main, "name": "side", "command": waits, "lifecycle": {"preStop": hook}}
        slow["spec"].update(
            initContainers=[{**sidecar, "restartPolicy": "Always"}],
            terminationGracePeriodSeconds=120,
            volumes=[{"name": "log", "hostPath": {"path": "/srv"}}],
        )
        shared.apply(slow)
        shared.kubectl("wait", "--for=condition=Ready", "pod/slow", "--timeout=60s")
        output = shared.run("stop", "--yes")
        assert shared.lab.sh("node2", "cat /srv/a").split() == ["http", "ended", "sidecar"]
        assert "slow did not end" not in output and "preStop" not in output
        shared.run("start")
        shared.kubectl("delete", "pod", "slow", "--force")

    def test_an_addon_that_cannot_start_fails_the_run(self, shared):
        crashing = pod("crash", "node2", "exit 1")
        (shared.folder / "crash.json").write_text(json.dumps(crashing))
        with edited(shared) as spec:
            spec["addons"] = [{"name": "crash", "sources": {"yaml": {"path": "crash.json"}}}]
            assert "crash on node2" in shared.run("create", status=1)
            spec["addons"][0]["wait"] = False
            shared.run("create")
        shared.kubectl("delete", "pod", "crash")

    def test_outputs_stream_and_replace_nothing(self, shared):
        with shared.start("backup", "-o", "-", stderr=subprocess.DEVNULL) as process:
            with tarfile.open(fileobj=process.stdout.buffer, mode="r|") as tar:
                assert "snapshot.db" in [member.name for member in tar]
            process.stdout.buffer.read()
        assert process.returncode == 0 and not (shared.folder / "-").exists()
        (shared.folder / "config").write_text("contexts: [another]\n")
        assert "--force" in shared.run("kubeconfig", "-o", "config", status=2)
        key = "/etc/kubernetes/encryption/config.yaml"
        secret = shared.lab.sh("node1", f"sed -n 's/.*secret: //p' {key}")
        assert secret in shared.run("exec", "--limit", "node1", "--", "cat", key)
        saved = [shared.work_dir / "result.json", *shared.work_dir.glob("runs/*")]
        assert not [path for path in saved if secret in path.read_text()]

    def test_the_timers_snapshot_restores_with_the_keys_of_a_host(self, shared):
        shared.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b")
        take = "systemctl start kubexm-snapshot.service; ls /var/backups/etcd/*.db | tail -n 1"
        snapshot = shared.read("node1", shared.lab.sh("node1", take))
        (shared.folder / "timer.db").write_bytes(snapshot)
        shared.kubectl("delete", "secret", "kept")
        shared.forget()
        older = stock.bundle_folder("1.33.4", containerd="1.7", etcd="3.5.16")
        restore = ("restore", "--snapshot", "timer.db", "--yes")
        assert "is of v1.34.3, not v1.33.4" in shared.run(*restore, "--bundle", older, status=2)
        shared.kill_at(restore, "replace etcd's data")
        shared.run(*restore)
        assert shared.get("secret/kept")["data"] == {"a": "Yg=="}
        assert await_answer(shared.kubectl, "node2", "node3") == "hello from node2"


@pytest.mark.parametrize("etcd", ["kubexm", "kubeadm"])
def test_a_restore_of_one_control_plane_never_splits_the_cluster(op, etcd):
    op.boot(shape(3, 1))
    op.spec["etcd"] = {"type": etcd}
    op.run("create")
    op.run("backup", "-o", "backup.tar")
    op.kubectl("create", "configmap", "later")
    op.list_hosts({"node1": PLANE, "node4": WORKER})
    for command in (["restore", "backup.tar"], ["create"], ["certs", "renew"]):
        assert "node2, node3: part of the cluster" in op.run(*command, "--yes", status=2)

    for host in PLANES[1:]:
        op.lab.stop(host)
    op.run("restore", "backup.tar", "--yes")
    for host in PLANES[1:]:
        op.lab.start(host)
        eventually(lambda host=host: op.lab.sh(host, "ls /var/lib/etcd/member/left-out"))
        eventually(lambda host=host: not op.lab.sh(host, "pgrep -x etcd", check=False), 30)

    op.list_hosts(shape(3, 1))
    assert "restored without node2, node3" in "\n".join(op.status(1)["differences"])
    op.run("create")
    assert [member["healthy"] for member in op.status()["etcd"]] == [True] * 3
    assert "later" not in op.etcdctl("node3", "get /registry/configmaps/ --prefix --keys-only")

    op.lab.sh("node3", "systemctl start kubexm-snapshot.service; ls /var/backups/etcd/*.db")
    op.run("remove-node", "node3", "--yes")
    assert op.lab.sh("node3", "find /var/backups -name '*.db'; ls /var/lib/etcd", check=False) == ""


def test_status_names_a_split_that_no_fence_has_prevented(op):
    op.boot(shape(3, 0))
    op.run("create")
    op.run("backup", "-o", "backup.tar")
    for host in PLANES[1:]:
        op.lab.sh(host, "rm /etc/kubexm/fence-member; sync")
        op.lab.stop(host)
    op.list_hosts(shape(1, 0))
    op.run("restore", "backup.tar", "--yes")
    for host in PLANES[1:]:
        op.lab.start(host)
    eventually(lambda: "split into 2 clusters" in problems(op))
    assert "(node1; node2, node3)" in problems(op)
    op.list_hosts(shape(3, 0))
    assert "split into 2 clusters" in op.run("create", status=2)
    op.run("restore", "backup.tar", "--yes")
    assert op.status()["healthy"]
