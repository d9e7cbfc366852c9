"""A file that disagrees with the cluster, and commands that could destroy something."""

import contextlib
import json
import shutil
import subprocess
import tarfile

import pytest
from scenarios import impatient, problems

from lab import await_answer, check_traffic, stock
from lab.bastion import VERSION, eventually, shape
from lab.traffic import pod

pytestmark = [pytest.mark.lab, pytest.mark.long]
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


@pytest.mark.long(minutes=14.5)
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
        assert shared.status()["nodes"][0]["api"] is True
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
        with impatient(shared, START_PATIENCE=15):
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
        crashing = pod("crash", "node2", "sleep 1; exit 1")  # so it is seen Ready at each start
        (shared.folder / "crash.json").write_text(json.dumps(crashing))
        with edited(shared) as spec:
            spec["addons"] = [{"name": "crash", "sources": {"yaml": {"path": "crash.json"}}}]
            with impatient(shared, ROLLOUT_PATIENCE=45):
                shared.kill_at(["create"], "apply the addon crash", 2)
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
