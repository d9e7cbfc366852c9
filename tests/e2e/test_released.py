"""Clusters that the released kubexm made, taken over by today's."""

import subprocess
import sys
from pathlib import Path

import pytest

from lab import check_traffic, stock
from lab.bastion import VERSION, old_bundle, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]
RELEASE = "79db149"
HOSTS = shape(3, 1)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Its archive, built from the repository's history."""
    folder = tmp_path_factory.mktemp("released")
    for name in ("kubexm.py", "build_zipapp.py"):
        show = ["git", "show", f"{RELEASE}:{name}"]
        (folder / name).write_bytes(subprocess.check_output(show, cwd=Path(__file__).parent))
    subprocess.run([sys.executable, "build_zipapp.py", "-o", "kubexm.pyz"], cwd=folder, check=True)
    return folder / "kubexm.pyz"


def test_its_cluster_shows_no_work_and_is_deleted_whole(op, pyz, released):
    op.boot(HOSTS)
    (op.folder / "plain.yaml").write_text("apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n")
    op.spec["kubernetes"].update(autoRenewCerts=True, kubeProxyArgs=["v=1"])
    op.spec["hosts"][3].update(labels={"disk": "ssd"}, taints=[{"key": "gpu"}])
    op.spec["addons"] = [{"name": "plain", "sources": {"yaml": {"path": ["plain.yaml"]}}}]
    op.spec["system"] = {"preInstall": ["true"]}
    before = {host: op.footprint(host) for host in HOSTS}
    op.use(released)
    op.run("bundle", "pack", op.spec["global"].pop("bundle"), "-o", "bundle.tar", file=False)
    op.run("create")

    op.use(pyz)
    processes = op.processes(*HOSTS)
    assert "Nothing would change" in op.run("create", "--check")
    op.run("create")
    assert op.changes() == {}
    assert op.processes(*HOSTS) == processes
    status = op.status(deep=True)
    assert (status["differences"], [node["proved"] for node in status["nodes"]]) == ([], [True] * 4)
    assert "Nothing would change" in op.run("create", "--check")

    op.run("delete", "--yes")
    assert {host: op.footprint(host) for host in HOSTS} == before


def test_an_upgrade_that_it_began_is_finished(op, pyz, released):
    op.boot(HOSTS, old_bundle())
    op.spec["etcd"] = {"type": "kubeadm"}
    op.use(released)
    op.run("create")
    op.use(pyz)
    assert "Nothing would change" in op.run("create", "--check")

    op.use(released)
    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    op.kill_at(["upgrade"], "install the new kubelet and containerd", changed=True)
    op.use(pyz)
    op.forget()
    assert "upgrade is unfinished" in op.run("create", status=2)
    op.run("upgrade")
    assert not [step for step in op.changes() if "kubeadm upgrade" in step]
    assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})
    assert op.lab.sh("node1", "ls /var/lib/kubexm/applied/node-upgrade", check=False) == ""
    assert check_traffic(op.kubectl, "node4", "node4") == "hello from node4"
    assert "Nothing would change" in op.run("create", "--check")
