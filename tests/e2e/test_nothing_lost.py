"""Clusters that are treated carelessly, and lose nothing."""

import pytest

from lab.bastion import eventually, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]
RECORD = "/var/lib/kubexm/cluster.json"
THEIRS = "/etc/kubernetes/audit/a [b].yaml"
SNAPSHOTS = "/var/lib/etcd/backups"


@pytest.mark.long(minutes=4.5)
class TestCarelessUse:
    def test_hooks_that_share_a_script_each_get_their_own_materials(self, shared):
        shared.boot(shape(1, 3))
        for host in ("node1", "node2"):
            shared.lab.sh(host, f"mkdir -p /etc/kubernetes/audit; echo theirs >'{THEIRS}'")
        shared.lab.sh("node1", f"mkdir -p {SNAPSHOTS}; touch {SNAPSHOTS}/theirs")
        for name, mode in (("key", 0o600), ("run", 0o750)):
            (shared.folder / name).touch()
            (shared.folder / name).chmod(mode)
        script = "stat -c '%n %a' * >>/root/seen"
        hooks = [{"bash": script, "materials": [name]} for name in ("key", "run")]
        shared.spec.update(system={"preInstall": hooks}, etcd={"backupDir": SNAPSHOTS})
        shared.run("create")
        assert shared.lab.sh("node2", "cat /root/seen").splitlines() == ["key 600", "run 750"]

    def test_a_changed_cluster_name_is_applied(self, shared):
        shared.spec["kubernetes"]["clusterName"] = "other"
        shared.run("create")
        assert "--cluster-name=other " in shared.lab.sh("node1", "pgrep -af ^kube-controller")
        assert "Nothing would change" in shared.run("create", "--check")

    def test_a_wrong_endpoint_address_moves_no_node(self, shared):
        workers = ["node2", "node3", "node4"]
        before = shared.processes(*workers)
        shared.spec["controlPlaneEndpoint"] = {"address": "192.0.2.1"}  # the bastion
        assert "it cannot connect to 192.0.2.1:6443" in shared.run("create", status=1)
        for host in workers:
            assert "192.0.2.11 api.kubexm.internal" in shared.lab.sh(host, "cat /etc/hosts")
        assert shared.processes(*workers) == before
        del shared.spec["controlPlaneEndpoint"]
        shared.run("create")

    def test_a_renamed_host_is_drained_and_removed_by_its_record(self, shared):
        shared.spec["hosts"][3]["name"] = "renamed"
        assert "renamed, which joined as node4" in shared.run("remove-node", "renamed", "--yes")
        assert "drain node4 (drain-node.drain-the-node)" in shared.changes()
        assert [node["metadata"]["name"] for node in shared.get("nodes")["items"]] == [*shape(1, 2)]
        assert shared.lab.sh("node4", "ls /usr/local/bin") == ""
        shared.spec["hosts"].pop()

    def test_a_damaged_record_affects_only_its_host(self, shared):
        for host in ("node2", "node3"):
            shared.lab.sh(host, f"echo '{{' >{RECORD}")
        errors = [node["error"] for node in shared.status(1)["nodes"]]
        assert errors[0] is None and "`remove-node node3` cleans the host" in errors[2]
        assert "reach the host failed on node2" in shared.run(
            "remove-node", "node3", "--yes", status=1
        )
        assert shared.ready_nodes() == ["node1", "node2"]
        assert shared.lab.sh("node3", "ls /usr/local/bin") == ""
        shared.spec["hosts"].pop()

    def test_delete_takes_every_key_and_leaves_the_snapshots_and_the_sites_file(self, shared):
        shared.lab.sh("node1", "systemctl start kubexm-snapshot.service")
        shared.lab.sh("node1", "touch /var/lib/etcd/later")
        snapshots = shared.lab.sh("node1", f"ls {SNAPSHOTS}")
        assert snapshots.startswith("snapshot-")
        assert "node2 (192.0.2.12), whose record is damaged" in shared.run("delete", "--yes")
        assert shared.lab.sh("node1", f"ls {SNAPSHOTS}") == snapshots
        assert shared.lab.sh("node1", "ls -A /var/lib/etcd").split() == ["backups", "later"]
        shared.lab.sh("node1", "rm /var/lib/etcd/later")
        for host in ("node1", "node2"):
            left = shared.lab.sh(host, "find /etc/kubernetes /usr/local/bin -mindepth 1")
            assert left.splitlines() == ["/etc/kubernetes/audit", THEIRS]
        assert "passed every check" in shared.run("preflight")


@pytest.mark.long(minutes=3.5)
def test_a_restored_member_that_loses_its_data_does_not_start_empty(op):
    env, journal = "/etc/kubexm/etcd-bootstrap.env", "journalctl -b -u etcd -o cat"
    op.boot(shape(1, 0))
    op.spec["etcd"] = {"backupDir": SNAPSHOTS}
    op.run("create", "--no-verify")
    op.run("backup", "-o", "backup.tar")
    op.lab.sh("node1", "systemctl start kubexm-snapshot.service")
    op.run("restore", "backup.tar", "--yes")
    backup = (op.folder / "backup.tar").read_bytes()
    again = ["backup", "-o", "backup.tar", "--force"]

    op.lab.sh("node1", "systemctl stop etcd; rm -r /var/lib/etcd/member")
    op.reboot("node1")
    eventually(lambda: "cannot fetch cluster info" in op.lab.sh("node1", journal), 60)
    assert "etcd on node1 has lost this cluster's data" in op.run("status", status=1)
    assert "`restore` a backup" in op.run("create", status=2)
    assert "no etcd member is healthy" in op.run(*again, status=1)

    op.lab.sh("node1", f"sed -i s/=existing/=new/ {env}; systemctl restart etcd")
    assert "it has lost this cluster" in op.run(*again, status=1)
    assert (op.folder / "backup.tar").read_bytes() == backup
    assert "`restore` a backup" in op.run("create", status=2)
    snapshots = op.lab.sh("node1", f"ls {SNAPSHOTS}")
    op.lab.sh("node1", "systemctl start kubexm-snapshot.service", check=False)
    assert op.lab.sh("node1", f"ls {SNAPSHOTS}") == snapshots

    op.run("delete", "--yes")  # here the data folder is all kubexm's
    assert op.lab.sh("node1", "ls /var/lib/etcd") == "backups"
    assert op.lab.sh("node1", f"ls -A {SNAPSHOTS}") == snapshots  # with no list to prune them by
