"""Clusters, bundles and backups that earlier releases made, taken over by today's kubexm."""

import subprocess
import sys
from pathlib import Path

import pytest

from lab import check_traffic, stock
from lab.bastion import VERSION, old_bundle, shape
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]
FIRST, LATEST = "79db149", "c8cde92"
HOSTS = shape(3, 1)


def archive_of(release, folder):
    """Build a release's archive from the repository's history."""
    for name in ("kubexm.py", "build_zipapp.py"):
        show = ["git", "show", f"{release}:{name}"]
        (folder / name).write_bytes(subprocess.check_output(show, cwd=Path(__file__).parent))
    subprocess.run([sys.executable, "build_zipapp.py", "-o", "old.pyz"], cwd=folder, check=True)
    return folder / "old.pyz"


def containers(op):
    return [pod["status"]["containerStatuses"] for pod in op.get("pods")["items"]]


@pytest.mark.long(minutes=8.5)
@pytest.mark.parametrize("release", [LATEST, FIRST])
def test_its_cluster_converges_without_an_outage(op, pyz, release, tmp_path_factory):
    op.boot(HOSTS)
    op.spec["security"] = {"profile": "cis"}
    if release == FIRST:
        del op.spec["security"]
    (op.folder / "plain.yaml").write_text("apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n")
    op.spec["kubernetes"].update(autoRenewCerts=True, kubeProxyArgs=["v=1"])
    op.spec["hosts"][3].update(labels={"disk": "ssd"})
    op.spec["addons"] = [{"name": "plain", "sources": {"yaml": {"path": ["plain.yaml"]}}}]
    op.spec["system"] = {"preInstall": ["echo once >>/run/hooked"]}
    untouched = op.footprint("node4")
    op.use(archive_of(release, tmp_path_factory.mktemp("release")))
    op.run("bundle", "pack", op.spec["global"].pop("bundle"), "-o", "bundle.tar", file=False)
    op.run("create")
    address = deploy_web(op, apart=True)
    op.run("backup", "-o", "backup.tar")
    op.kubectl("create", "configmap", "later")
    before = containers(op)

    op.use(pyz)
    with probing(op, "node4", f"http://{address}") as web, probing(
        op, "node4", "https://127.0.0.1:6443/version"
    ) as api:
        op.run("create")
    print(op.changes())
    assert web.passed and not web.failed
    assert api.passed and not api.failed
    assert containers(op) == before
    assert op.lab.sh("node2", "cat /run/hooked") == "once"
    is_encrypting = "--encryption-provider-config" in op.lab.sh(
        "node2", "pgrep -af ^kube-apiserver"
    )
    assert is_encrypting == (release == LATEST)
    assert "Nothing would change" in op.run("create", "--check")
    assert op.status()["differences"] == []

    op.run("restore", "backup.tar", "--yes")
    names = {each["metadata"]["name"] for each in op.get("configmaps")["items"]}
    assert names & {"a", "later"} == {"a"}
    op.run("delete", "--yes")
    assert op.footprint("node4") == untouched
    for host in HOSTS:
        assert op.lab.sh(host, "ls /etc/systemd/system | grep -E 'kube|etcd'", check=False) == ""


@pytest.mark.long(minutes=8.5)
def test_an_upgrade_that_it_began_is_finished(op, pyz, tmp_path_factory):
    op.boot(HOSTS, old_bundle())
    op.spec["etcd"] = {"type": "kubeadm"}
    del op.spec["security"]
    op.use(archive_of(LATEST, tmp_path_factory.mktemp("release")))
    op.run("create")
    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    op.kill_at(["upgrade"], "install the new kubelet and containerd", changed=True)

    op.use(pyz)
    op.forget()
    assert "upgrade is unfinished" in op.run("create", status=2)
    op.run("upgrade")
    assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})
    assert not any(node["spec"].get("unschedulable") for node in op.get("nodes")["items"])
    assert check_traffic(op.kubectl, "node4", "node4") == "hello from node4"
    assert "Nothing would change" in op.run("create", "--check")
