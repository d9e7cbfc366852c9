"""Every changing command meets a fault, and is run again. FAULT_SEED draws other faults."""

import os
import random

import pytest

from lab import check_traffic, stock
from lab.bastion import VERSION, eventually, old_bundle, shape
from lab.faults import Fault, draw, planned_jobs, run_into

pytestmark = [pytest.mark.lab, pytest.mark.long]
SEED = os.environ.get("FAULT_SEED", "1")
PLANTED = "/etc/kubernetes/planted"
FREEZE_A_PROCESS = """\
set -e
cd /sys/fs/cgroup/freezer 2>/dev/null || cd /sys/fs/cgroup
mkdir frozen; cd frozen
sleep 600 >/dev/null 2>&1 &
echo $! >cgroup.procs
if [ -e freezer.state ]; then echo FROZEN >freezer.state; else echo 1 >cgroup.freeze; fi
"""


@pytest.mark.long(minutes=0.2)
def test_the_lab_cuts_the_power_of_a_host_with_a_frozen_process(op):
    """A power cut may come while runc has frozen a container."""
    op.boot(shape(1, 0))
    op.lab.sh("node1", FREEZE_A_PROCESS)
    op.reboot("node1")
    assert op.lab.sh("node1", "find /sys/fs/cgroup/ -name frozen") == ""


@pytest.mark.parametrize("etcd", ["kubexm", "kubeadm"])
@pytest.mark.parametrize(
    "planes",
    [
        pytest.param(1, marks=pytest.mark.long(minutes=13)),
        pytest.param(3, marks=pytest.mark.long(minutes=24)),
    ],
)
def test_each_command_carries_on_after_a_fault(op, planes, etcd):
    everyone = shape(planes, 1)
    worker = f"node{planes + 1}"

    def survive(title, *command):
        chance = random.Random(f"{SEED} {planes} {etcd} {title}")
        run_into(op, command, draw(chance, planned_jobs(op, command)))
        op.forget()
        op.run(*command)
        for host in everyone:
            assert op.lab.sh(host, f"cat {PLANTED}") == "theirs"

    def assert_whole():
        status = eventually(op.status, 60)  # a host that was cut last may still be starting
        assert status["differences"] == []
        op.run("kubeconfig")
        assert op.get("configmap/planted")["data"] == {"is": "intact"}
        assert not any(node["spec"].get("unschedulable") for node in op.get("nodes")["items"])

    op.boot(everyone, old_bundle())
    op.spec["etcd"] = {"type": etcd}
    op.spec["preflight"] = {"skip": ["redundancy"]}  # three control planes begin as two
    for host in everyone:
        op.lab.sh(host, f"mkdir /etc/kubernetes; echo theirs >{PLANTED}")
    untouched = op.footprint(worker)

    op.list_hosts(shape(max(planes - 1, 1), 0))
    survive("create", "create", "--no-verify")  # the changed flags end with a proof of all
    op.kubectl("create", "configmap", "planted", "--from-literal=is=intact")
    assert_whole()

    op.list_hosts(everyone)
    survive("grow", "add-nodes", "--no-verify")
    assert_whole()

    op.spec["kubernetes"].update(schedulerArgs=["v=1"], maxPods=100)
    op.spec["etcd"]["snapshotCount"] = 5000
    survive("change", "create")
    assert_whole()
    assert "--snapshot-count=5000" in op.lab.sh("node1", "ps -ww -o args= -C etcd")
    assert "--v=1" in op.lab.sh("node1", "ps -ww -o args= -C kube-scheduler")

    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    survive("upgrade", "upgrade")
    assert_whole()
    assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})

    for command in ("certs renew", "etcd defrag", "backup -o backup.tar --force"):
        survive(command, *command.split())
        assert_whole()

    op.kubectl("delete", "configmap", "planted")
    survive("restore", "restore", "backup.tar", "--yes")
    assert_whole()
    assert check_traffic(op.kubectl, "node1", worker) == "hello from node1"

    leaving = "node1" if planes > 1 else worker
    survive("remove", "remove-node", leaving, "--yes")
    op.list_hosts({host: roles for host, roles in everyone.items() if host != leaving})
    assert_whole()

    survive("delete", "delete", "--yes")
    assert op.footprint(worker) == untouched
    for host in everyone:
        assert op.lab.sh(host, "find /etc/kubernetes /usr/local/bin -mindepth 1") == PLANTED


@pytest.mark.long(minutes=1.5)
def test_a_host_that_boots_during_delete_starts_nothing_again(op):
    op.boot(shape(1, 0))
    untouched = op.footprint("node1")
    op.run("create")
    once_stopped = Fault("reset-hosts.stop-the-node-s-containers", "node1", False, delay=300)
    run_into(op, ["delete", "--yes"], once_stopped)
    op.reboot("node1")
    op.lab.sh("node1", "systemctl is-system-running --wait", check=False)
    assert op.lab.sh("node1", "ls /etc/systemd/system/kubelet.service")  # it was cut off in time
    states = op.lab.sh("node1", "systemctl is-active kubelet containerd etcd", check=False)
    assert states.split() == ["inactive"] * 3
    op.run("delete", "--yes")
    assert op.footprint("node1") == untouched
