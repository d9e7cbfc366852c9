"""The oldest Kubernetes, expired certificates, and the timers."""

import subprocess

import pytest

from lab import check_traffic, stock
from lab.bastion import VERSION, eventually, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]


@pytest.mark.long(minutes=6)
def test_the_oldest_kubernetes_upgrades_and_goes_back_with_no_default_route_or_resolver(op):
    op.boot(shape(1, 1), stock.bundle_folder("1.29.4"))
    for host in shape(1, 1):
        op.lab.sh(host, "ip route del default; : >/etc/resolv.conf")
    op.run("create", "--no-verify")
    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    assert "skips a minor" in op.run("upgrade", status=2)
    op.spec["global"]["bundle"] = str(stock.bundle_folder("1.30.3"))
    op.run("upgrade")
    assert op.versions()[0] == {("v1.30.3", "containerd://2.1")}
    assert check_traffic(op.kubectl, "node1", "node2", 60) == "hello from node1"

    op.spec["global"]["bundle"] = str(stock.bundle_folder("1.29.4"))
    op.run("restore", *op.work_dir.glob("before-v1.30.3-*.tar"), "--yes")
    eventually(lambda: op.versions()[0] == {("v1.29.4", "containerd://2.1")}, 30)
    assert "v1.29.4" in op.kubectl("get", "--raw=/version")
    assert check_traffic(op.kubectl, "node2", "node1") == "hello from node2"


def days_left(op, status):
    found = op.run_json("certs", "check", status=status)
    return {(each["host"], each["path"]): each["daysLeft"] for each in found["certificates"]}


@pytest.mark.long(minutes=5.5)
def test_expired_certificates_are_renewed_and_the_timers_work(op):
    op.boot(shape(1, 1))
    kubernetes = op.spec["kubernetes"]
    kubernetes.update(certificateValidity="70s")
    op.spec["etcd"] = {"keepBackupNumber": 2}
    op.run("create")
    # The worker's certificate comes from the cluster, which issues none shorter than ten minutes.
    short = op.lab.sh(
        "node1",
        "kubeadm kubeconfig user --client-name system:node:node2 --org system:nodes"
        " --validity-period 5s --config /etc/kubexm/kubeadm.yaml"
        " | sed -n 's/.*client-.*-data: //p' | while read x; do echo $x | base64 -d; done",
    )
    op.lab.sh("node2", f"echo '{short}' >/var/lib/kubelet/pki/kubelet-client-current.pem")
    admin = ("node1", "/etc/kubernetes/admin.conf")
    eventually(lambda: days_left(op, 1)[admin] < 0)
    for host in ("node1", "node2"):
        op.lab.stop(host)
        op.lab.start(host)
    assert sum(days < 0 for days in days_left(op, 1).values()) >= 10
    assert not op.status(1)["nodes"][0]["api"]

    kubernetes["certificateValidity"] = "1200h"
    op.forget()
    op.run("certs", "renew")
    assert min(days_left(op, 0).values()) == 49
    assert check_traffic(op.kubectl, "node1", "node2") == "hello from node1"

    del kubernetes["certificateValidity"]
    op.run("create")
    op.lab.sh(
        "node1", "systemctl is-active kubexm-renew.timer; systemctl start kubexm-renew.service"
    )
    assert days_left(op, 0)[admin] == 364
    before = op.processes("node1")
    op.lab.sh("node1", "systemctl start kubexm-renew.service")
    assert op.processes("node1") == before

    op.run("backup", "-o", "backup.tar")
    op.kubectl("create", "configmap", "later")
    folder = "/var/backups/etcd"
    op.lab.sh(
        "node1",
        f"mkdir -p {folder}; mount -t tmpfs tmpfs {folder}; "
        f"touch {folder}/snapshot-0.db; "
        "for _ in 1 2 3; do systemctl start kubexm-snapshot.service; done",
    )
    kept = op.lab.sh("node1", f"ls {folder}").split()
    assert len(kept) == 3 and "snapshot-0.db" in kept
    op.lab.sh(
        "node1",
        f"mount -o remount,size=$(du -sk {folder} | cut -f1)k {folder}; "
        "if systemctl start kubexm-snapshot.service; then exit 1; fi",
    )
    assert op.lab.sh("node1", f"ls {folder}").split() == kept

    with (op.folder / "timer.db").open("wb") as out:
        subprocess.run(
            op.lab.host_command("node1", "cat", f"{folder}/{kept[-1]}"), stdout=out, check=True
        )
    op.kubectl("delete", "configmap", "later")
    op.run("restore", "backup.tar", "--snapshot", "timer.db", "--yes")
    assert op.get("configmap/later")
