"""Upgrades, expired certificates, timers, and restoring after a disaster."""

import subprocess

import pytest

from lab import check_traffic, stock
from lab.bastion import VERSION, eventually, old_bundle, shape
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]


def test_an_upgrade_under_load_that_is_killed_and_then_held_up(op):
    op.boot(shape(3, 2), old_bundle())
    op.spec["kubernetes"]["apiserverArgs"] = ["event-ttl=2h0m0s"]
    op.run("create")
    assert op.versions() == ({("v1.33.4", "containerd://1.7")}, {"3.5.16"})
    address = deploy_web(op)
    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    assert "`upgrade` changes its version" in op.run("create", status=2)

    with probing(op, "node4", f"http://{address}") as web, probing(
        op, "node5", "https://127.0.0.1:6443/version"
    ) as api:
        op.kill_at(["upgrade"], "kubeadm upgrade apply", 5, changed=True)
        assert "upgrade is unfinished" in op.run("create", status=2)
        op.kubectl("patch", "pdb/web", "--type=merge", "-p", '{"spec": {"minAvailable": 2}}')
        output = op.run("upgrade", "--drain-timeout", "20", status=1)
        assert 'evicting pods/"web-' in output
        assert not any("kubeadm upgrade apply" in step for step in op.changes())
        planes = op.processes("node1", "node2", "node3")
        op.kubectl("patch", "pdb/web", "--type=merge", "-p", '{"spec": {"minAvailable": 1}}')
        op.forget()
        op.run("upgrade")
    assert "node1" in op.proved()  # the run that upgraded it never came to its proof
    redone = [
        step for step, hosts in op.changes().items() if "node1" in hosts and "(prove-" not in step
    ]
    assert not [step for step in redone if "drain" in step or "start" in step or "kubeadm" in step]
    for host, before in planes.items():  # kube-proxy and CoreDNS may roll; the services stay
        assert op.processes(host)[host].split("/")[0] == before.split("/")[0]
    assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})
    assert not any(node["spec"].get("unschedulable") for node in op.get("nodes")["items"])
    assert "--event-ttl=2h0m0s" in op.lab.sh("node2", "ps -ww -o args= -C kube-apiserver")
    assert web.passed and api.passed
    assert not web.failed
    assert not api.failed
    op.run("create")
    assert op.changes() == {}


def test_three_control_planes_with_stacked_etcd_upgrade_while_the_api_answers(op):
    op.boot(shape(3, 1), old_bundle())
    op.spec["etcd"] = {"type": "kubeadm"}
    op.run("create")
    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    with probing(op, "node4", "https://127.0.0.1:6443/version") as api:
        op.run("upgrade")
    assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})
    assert api.passed and not api.failed
    assert "leaked" not in op.lab.sh("node4", "journalctl -u containerd")
    assert "Nothing would change" in op.run("create", "--check")


def test_a_single_node_with_stacked_etcd_upgrades_but_not_over_edits_by_hand(op):
    op.boot(shape(1, 0), old_bundle())
    op.spec["etcd"] = {"type": "kubeadm"}
    op.run("create")
    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    op.lab.sh(
        "node1",
        "sed -i 's/^    - kube-scheduler$/&\\n    - --v=1/' "
        "/etc/kubernetes/manifests/kube-scheduler.yaml",
    )
    assert "kube-scheduler.yaml: - --v=1" in op.run("upgrade", status=1)
    op.spec["kubernetes"]["schedulerArgs"] = ["v=1"]
    manifest = "/etc/kubernetes/manifests/kube-scheduler.yaml"
    op.lab.sh("node1", f"cp {manifest} /root; sed -i /--leader-elect=/d {manifest}")
    assert "- --leader-elect=true (taken out)" in op.run("upgrade", status=1)
    op.lab.sh("node1", f"cp /root/kube-scheduler.yaml {manifest}")
    op.run("upgrade")
    assert op.versions()[0] == {("v1.34.3", "containerd://2.1")}
    assert "--v=1" in op.lab.sh("node1", "ps -ww -o args= -C kube-scheduler")
    assert len(list(op.work_dir.glob("before-v1.34.3-*.tar"))) == 1
    assert check_traffic(op.kubectl, "node1", "node1") == "hello from node1"
    op.spec["global"]["bundle"] = str(old_bundle())
    assert "older than the cluster's" in op.run("upgrade", status=2)


def test_the_oldest_kubernetes_upgrades_and_goes_back_with_no_default_route_or_resolver(op):
    op.boot(shape(1, 1), stock.bundle_folder("1.29.4"))
    for host in shape(1, 1):
        op.lab.sh(host, "ip route del default; : >/etc/resolv.conf")
    op.run("create")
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


@pytest.mark.parametrize("etcd", ["kubexm", "kubeadm"])
def test_restore_after_losing_the_quorum_and_then_every_control_plane(op, etcd):
    planes = ["node1", "node2", "node3"]
    op.boot(shape(3, 1))
    op.spec["etcd"] = {"type": etcd}
    op.run("create")
    authority = op.authorities(*planes)
    op.kubectl("create", "configmap", "a")
    op.run("backup", "-o", "backup.tar")
    for wiped in (planes[:2], planes):
        op.kubectl("create", "configmap", "b")
        for host in wiped:
            op.lab.wipe(host)
        op.forget()
        if wiped == planes:
            assert "`restore` brings one back" in op.run("create", status=2)
        op.run("restore", "backup.tar", "--yes")
        names = {each["metadata"]["name"] for each in op.get("configmaps")["items"]}
        assert names & {"a", "b"} == {"a"}
        assert op.authorities(*planes) == authority
        assert len(op.status()["etcd"]) == 3
        assert check_traffic(op.kubectl, "node1", "node4") == "hello from node1"
    deploy_web(op)
