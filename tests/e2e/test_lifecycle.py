"""The one cluster that every test run builds, from create to delete."""

import signal
import sys

import pytest

from lab import await_answer, check_traffic, stock
from lab.bastion import VERSION, eventually, shape

pytestmark = pytest.mark.lab
THREE = ["node1", "node2", "node3"]
FIVE = [*THREE, "node4", "node5"]
ADD_SITE_RULE = "iptables -A INPUT -p tcp --dport 81 -m comment --comment KUBE-own -j DROP"


class TestLifecycle:
    def test_three_fresh_hosts_become_a_cluster(self, shared):
        shared.lab.up(3)
        shared.list_hosts(shape(1, 2))
        del shared.spec["security"]
        shared.run("bundle", "pack", stock.bundle_folder(VERSION), "-o", "bundle.tar", file=False)
        for host in THREE:
            shared.lab.sh(host, f"{ADD_SITE_RULE}; echo '192.0.2.99 printer' >>/etc/hosts")
        shared.before = {host: shared.footprint(host) for host in THREE}
        assert "passed every check" in shared.run("preflight")
        shared.run("create")
        assert shared.ready_nodes() == shared.proved() == THREE
        assert (shared.work_dir / "kubeconfig").stat().st_mode & 0o777 == 0o600
        assert check_traffic(shared.kubectl, "node2", "node3") == "hello from node2"
        assert shared.get("secrets", "-n", "kube-system")["items"] == []

    def test_a_file_that_says_nothing_gives_a_hardened_cluster_and_a_backup(self, shared):
        shared.kubectl("create", "secret", "generic", "a", "--from-literal=b=in-the-clear")
        stored = shared.etcdctl("node1", "get /registry/secrets/default/a | tr -cd '[:print:]'")
        assert "k8s:enc:secretbox" in stored and "in-the-clear" not in stored
        flags = shared.lab.sh("node1", "ps -ww -o args= -C kube-apiserver")
        assert "--audit-log-path=" in flags and "--kubelet-certificate-authority=" in flags
        assert shared.lab.sh("node1", "ps -o user= -C etcd") == "etcd"
        assert shared.lab.sh("node1", "systemctl is-active kubexm-renew.timer") == "active"
        assert len(list(shared.work_dir.glob("after-create-*.tar"))) == 1
        assert (shared.work_dir.parent / ".gitignore").read_text() == "*\n"

    def test_traffic_between_pods_is_not_masqueraded(self, shared):
        client = shared.get("pod/client-node3")["status"]["podIP"]
        flows = shared.lab.sh("node2", "conntrack -L -p tcp --dport 8080 2>/dev/null")
        assert f"src={client} " in flows

    def test_a_second_run_changes_and_restarts_nothing(self, shared):
        before = shared.processes(*THREE)
        shared.run("create")
        assert (shared.changes(), shared.proved()) == ({}, [])
        shared.forget()
        shared.run("kubeconfig")
        shared.run("create")
        assert [step.partition(" (")[0] for step in shared.changes()] == ["take a backup"]
        assert shared.processes(*THREE) == before
        assert "Nothing would change" in shared.run("create", "--check")
        assert shared.status()["differences"] == []

    def test_a_check_shows_a_change_and_does_not_make_it(self, shared):
        shared.spec["system"] = {"sysctlParams": {"net.ipv4.tcp_keepalive_time": "601"}}
        assert "+net.ipv4.tcp_keepalive_time = 601" in shared.run("create", "--check", status=3)
        assert shared.lab.sh("node2", "sysctl -n net.ipv4.tcp_keepalive_time") != "601"
        del shared.spec["system"]

    def test_an_unsafe_change_is_refused_by_name(self, shared):
        shared.spec["network"]["kubePodsCIDR"] = "10.200.0.0/16"
        output = shared.run("create", status=2)
        del shared.spec["network"]["kubePodsCIDR"]
        assert "spec.network.kubePodsCIDR is 10.244.0.0/16 in the cluster" in output

    def test_a_broken_worker_stops_only_itself(self, shared):
        before = shared.processes(*THREE)
        shared.lab.start("node4")
        shared.lab.start("node5")
        shared.lab.sh("node4", "mkdir -p /usr/local/bin/containerd/in-the-way")
        shared.list_hosts(shape(1, 4))
        shared.run("create", status=1)
        assert shared.ready_nodes() == [*THREE, "node5"]
        join = shared.result()["join-nodes.kubeadm-join"]["hostResults"]
        assert (join["node5"]["status"], join["node4"]["status"]) == ("Success", "Skipped")
        assert "install containerd and runc failed on node4" in join["node4"]["message"]
        assert check_traffic(shared.kubectl, "node2", "node5") == "hello from node2"
        assert shared.processes(*THREE) == before

    def test_after_the_repair_and_a_ctrl_c_the_same_command_completes(self, shared):
        shared.lab.sh("node4", "rm -r /usr/local/bin/containerd")
        with shared.start("create", "-v") as process:
            next(line for line in process.stdout if "install containerd and runc" in line)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
        assert process.returncode == 130
        assert shared.result()["join-nodes.kubeadm-join"]["status"] == "Skipped"
        shared.spec["hosts"][3].update(labels={"disk": "ssd"}, taints=[{"key": "gpu"}])
        shared.run("create")
        assert shared.ready_nodes() == FIVE
        node = shared.get("node/node4")
        assert node["metadata"]["labels"]["disk"] == "ssd"
        assert {"key": "gpu", "effect": "NoSchedule"} in node["spec"]["taints"]

    def test_labels_and_taints_follow_the_file(self, shared):
        shared.kubectl("label", "node", "node4", "theirs=yes")
        shared.spec["hosts"][3].update(labels={}, taints=[])
        shared.run("create")
        node = shared.get("node/node4")
        assert {"disk", "theirs"} & node["metadata"]["labels"].keys() == {"theirs"}
        assert "taints" not in node["spec"]

    def test_nodes_are_removed_only_when_asked(self, shared):
        shared.list_hosts(shape(1, 3))
        assert "node5 is in the cluster but not in the file" in shared.run("create")
        assert "node5: part of the cluster and running" in shared.run("stop", "--yes", status=2)
        assert "not confirmed" in shared.run("remove-node", "node4", status=2)
        assert "last working host" in shared.run("remove-node", "node1", "--yes", status=2)
        assert shared.ready_nodes() == FIVE
        shared.run("remove-node", "node4", "--yes")
        shared.list_hosts(shape(1, 2))
        shared.lab.stop("node5")
        shared.kubectl("delete", "pod", "client-node5", "--force")
        shared.run("remove-node", "node5", "--yes")
        assert [node["metadata"]["name"] for node in shared.get("nodes")["items"]] == THREE
        assert len(shared.lab.sh("node2", "ip route show proto 107").splitlines()) == 2
        assert shared.lab.sh("node4", "ls /usr/local/bin; ls /var/lib | grep kube", False) == ""
        shared.lab.stop("node4")

    def test_a_restore_brings_back_what_the_backup_held(self, shared):
        shared.kubectl("create", "configmap", "a")
        shared.run("backup", "-o", "backup.tar")
        archive = shared.folder / "backup.tar"
        assert archive.stat().st_mode & 0o777 == 0o600
        shared.kubectl("create", "configmap", "b")
        (shared.folder / "cut.tar").write_bytes(archive.read_bytes()[:-20000])
        assert "cut short" in shared.run("restore", "cut.tar", "--yes", status=2)
        shared.run("restore", "backup.tar", "--yes")
        assert shared.proved() == THREE
        names = {each["metadata"]["name"] for each in shared.get("configmaps")["items"]}
        assert names & {"a", "b"} == {"a"}
        assert check_traffic(shared.kubectl, "node3", "node2") == "hello from node3"

    def test_a_backup_onto_a_full_disk_keeps_the_earlier_one(self, shared):
        room = (shared.folder / "backup.tar").stat().st_size + 99999
        script = f"""mkdir small; mount -t tmpfs -o size={room} t small; cp backup.tar small/b.tar
            {sys.executable} kubexm.pyz backup -f cluster.json -o small/b.tar --force
            echo status $?; cmp backup.tar small/b.tar && ls -A small"""
        done = shared.lab.run("unshare", "-m", "sh", "-c", script, cwd=shared.folder)
        assert done.stdout.split() == ["status", "1", "b.tar"]
        assert "No space left" in done.stderr

    @pytest.mark.long(minutes=1.5)
    def test_the_cluster_returns_unaided_after_a_power_cut(self, shared):
        # As cloud-init would at boot.
        shared.lab.sh("node2", "sed -i '/BEGIN kubexm/,$d' /etc/hosts")
        for host in THREE:
            shared.lab.stop(host)
        for host in THREE:
            shared.lab.start(host)
            shared.lab.sh(host, ADD_SITE_RULE)  # the power cut took it
        eventually(lambda: shared.ready_nodes() == THREE, 180)
        assert await_answer(shared.kubectl, "node2", "node3", 300) == "hello from node2"

    def test_delete_takes_only_what_kubexm_put_there(self, shared):
        volume = "/var/lib/kubelet/pods/x/volumes/kubernetes.io~csi/a b/mount"
        shared.lab.sh(
            "node3",
            f"mkdir -p /srv/data '{volume}'; echo precious >/srv/data/file; "
            f"mount --bind /srv/data '{volume}'",
        )
        assert "not confirmed" in shared.run("delete", status=2)
        output = shared.run("delete", "--yes")
        [backup] = shared.work_dir.glob("before-delete-*.tar")
        assert "is a mounted volume" in output and f"Their keys are in {backup}" in output
        assert shared.lab.sh("node3", f"cat '{volume}/file'") == "precious"
        shared.lab.sh("node1", "rm -r /var/log/kubernetes")  # the audit log stays, as evidence
        shared.lab.sh("node3", f"umount '{volume}'; rm -r /var/lib/kubelet")
        for host in THREE:
            assert shared.footprint(host) == shared.before[host]

    @pytest.mark.long(minutes=1.5)
    def test_create_works_on_those_hosts_again(self, shared):
        shared.run("create")
        assert shared.ready_nodes() == THREE
        assert "another cluster" in shared.run("restore", "backup.tar", "--yes", status=2)
