"""Clusters whose API or etcd is down, and that kubexm alone brings back."""

import time

import pytest
from scenarios import healthy_members

from lab import check_traffic, stock
from lab.bastion import ETCDCTL, PLANE, VERSION, WORKER, eventually, old_bundle, shape
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]
MANIFESTS = "/etc/kubernetes/manifests"
HAS_BAD_FLAG = f"grep -q no-such-flag {MANIFESTS}/kube-apiserver.yaml"
PLANES = ["node1", "node2", "node3"]
MIB = 2**20


def api_is_down(op):
    return not any(node["api"] for node in op.status(1)["nodes"])


def lose_etcd_data(op, host):
    op.lab.sh(host, "rm -r /var/lib/etcd/member")
    op.reboot(host)


def make_leader(op, host):
    members = {each["name"]: each for each in op.status()["etcd"]}
    (leader,) = [name for name, each in members.items() if each["leader"]]
    if leader != host:
        op.etcdctl(leader, f"move-leader {members[host]['id']}")


@pytest.mark.long(minutes=7.5)
def test_a_worker_that_has_backed_off_from_the_api_is_not_blamed(op):
    def take_the_api_away():
        op.spec["kubernetes"]["apiserverArgs"] = ["no-such-flag=1"]
        op.kill_when(["create"], "node1", HAS_BAD_FLAG)
        del op.spec["kubernetes"]["apiserverArgs"]
        time.sleep(90)  # by then every client waits its longest between two tries

    def kube_proxy_pods():
        pods = op.get("pods", "-n", "kube-system", "-l", "k8s-app=kube-proxy")["items"]
        return {pod["metadata"]["uid"] for pod in pods}

    op.boot(shape(1, 1))
    op.run("create")
    op.run("backup", "-o", "backup.tar")
    before = kube_proxy_pods()
    take_the_api_away()
    op.run("create")
    assert op.proved() == ["node1", "node2"]

    take_the_api_away()
    op.run("restore", "backup.tar", "--yes", "--no-verify")
    after = kube_proxy_pods()
    assert len(after) == 2 and after.isdisjoint(before)
    op.status(deep=True)


@pytest.mark.long(minutes=10)
class TestTheOnlyControlPlane:
    def test_a_bad_flag_whose_run_was_killed_is_repaired(self, shared):
        shared.boot(shape(1, 0), old_bundle())
        shared.spec["etcd"] = {"type": "kubeadm"}
        shared.run("create", "--no-verify")
        shared.kubectl("create", "configmap", "planted")
        shared.spec["kubernetes"]["apiserverArgs"] = ["no-such-flag=1"]
        shared.kill_when(["create"], "node1", HAS_BAD_FLAG)
        eventually(lambda: not shared.lab.sh("node1", "pgrep kube-apiserver", check=False))
        del shared.spec["kubernetes"]["apiserverArgs"]
        shared.forget()
        shared.run("create")
        assert shared.get("configmap/planted")
        assert "Nothing would change" in shared.run("create", "--check")

    def test_what_was_broken_by_hand_is_repaired_and_the_edit_is_kept_aside(self, shared):
        shared.lab.sh(
            "node1",
            f"rm {MANIFESTS}/kube-scheduler.yaml /etc/kubernetes/scheduler.conf; "
            "echo broken >/var/lib/kubelet/config.yaml; "
            "sed -i 's/^    - kube-apiserver$/&\\n    - --no-such-flag/' "
            f"{MANIFESTS}/kube-apiserver.yaml",
        )
        shared.reboot("node1")
        assert "kube-apiserver.yaml: - --no-such-flag" in shared.run("create")
        shared.lab.sh("node1", "grep -q no-such-flag /var/lib/kubexm/edited-*/kube-apiserver.yaml")
        assert shared.status()["healthy"]

    def test_an_upgrade_does_not_go_over_edits_by_hand(self, shared):
        op = shared
        op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
        op.lab.sh(
            "node1",
            f"sed -i 's/^    - kube-scheduler$/&\\n    - --v=1/' {MANIFESTS}/kube-scheduler.yaml",
        )
        assert "kube-scheduler.yaml: - --v=1" in op.run("upgrade", status=1)
        op.spec["kubernetes"]["schedulerArgs"] = ["v=1"]
        manifest = f"{MANIFESTS}/kube-scheduler.yaml"
        op.lab.sh("node1", f"cp {manifest} /root; sed -i /--leader-elect=/d {manifest}")
        assert "- --leader-elect=true (taken out)" in op.run("upgrade", status=1)
        op.lab.sh("node1", f"cp /root/kube-scheduler.yaml {manifest}")
        op.spec["global"]["bundle"] = str(old_bundle())

    def cut_an_upgrade_off_with_the_api_down(self, op):
        op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
        op.spec["kubernetes"]["apiserverArgs"] = ["no-such-flag=1"]
        op.kill_when(["upgrade"], "node1", HAS_BAD_FLAG)
        op.reboot("node1")
        del op.spec["kubernetes"]["apiserverArgs"]
        assert api_is_down(op)

    def test_restore_goes_back_from_an_upgrade_that_left_the_api_down(self, shared):
        shared.run("backup", "-o", "backup.tar")
        self.cut_an_upgrade_off_with_the_api_down(shared)
        assert len(list(shared.work_dir.glob("before-v1.34.3-*.tar"))) == 1
        shared.spec["global"]["bundle"] = str(old_bundle())
        shared.run("restore", "backup.tar", "--yes")
        assert "v1.33.4" in shared.kubectl("get", "--raw=/version")
        assert shared.get("configmap/planted")

    def test_upgrade_carries_on_from_there_too(self, shared):
        self.cut_an_upgrade_off_with_the_api_down(shared)
        shared.forget()
        shared.run("upgrade")
        assert shared.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})
        assert shared.get("configmap/planted")
        assert check_traffic(shared.kubectl, "node1", "node1") == "hello from node1"
        assert "--v=1" in shared.lab.sh("node1", "ps -ww -o args= -C kube-scheduler")
        assert "older than the cluster's" in shared.run(
            "upgrade", "--bundle", old_bundle(), status=2
        )

    def test_its_stacked_member_does_not_start_empty(self, shared):
        lose_etcd_data(shared, "node1")
        logs = "cat /var/log/pods/kube-system_etcd-*/etcd/*.log"
        eventually(lambda: "cannot fetch cluster info" in shared.lab.sh("node1", logs), 60)
        assert [member["dataLost"] for member in shared.status(1)["etcd"]] == [True]
        assert "`restore` a backup" in shared.run("create", status=2)


class ThreeMembers:
    kind: str

    def test_one_grows_to_three_under_a_workload_though_a_learner_was_left(self, shared):
        op = shared
        op.boot(shape(3, 1))
        op.spec["etcd"] = {"type": self.kind, "quotaBackendBytes": 32 * MIB}
        everyone = op.spec["hosts"]
        op.list_hosts({"node1": PLANE, "node4": WORKER})
        op.run("create", "--no-verify")
        op.kubectl("create", "configmap", "planted")
        address = deploy_web(op, apart=True)
        op.etcdctl("node1", "member add node3 --learner --peer-urls https://192.0.2.13:2380")
        op.spec["hosts"] = everyone[::-1]
        op.spec["kubernetes"]["apiserverArgs"] = ["event-ttl=2h0m0s"]
        with probing(op, "node4", f"http://{address}") as web:
            op.run("add-nodes")
        assert web.passed and not web.failed
        assert healthy_members(op) == PLANES
        members = [(each["name"], each["learner"]) for each in op.status()["etcd"]]
        assert members == [(name, False) for name in PLANES]
        config = op.get("configmap/kubeadm-config", "-n", "kube-system")
        stored = config["data"]["ClusterConfiguration"]
        assert stored.count("192.0.2.13") == (2 if self.kind == "kubexm" else 1)
        for plane in PLANES:
            running = op.lab.sh(plane, "ps -ww -o args= -C kube-apiserver")
            assert "--event-ttl=2h0m0s" in running
            assert running.count(":2379") == (3 if self.kind == "kubexm" else 1)
        op.kubectl("get", "nodes", "--server=https://192.0.2.11:6443", "--tls-server-name=node3")
        assert "127.0.0.1 api.kubexm.internal" in op.lab.sh("node4", "cat /etc/hosts")
        op.run("create")
        assert op.changes() == {}
        op.spec["hosts"] = everyone

    @pytest.mark.parametrize("host", ["node1", "node3"])
    def test_a_member_that_lost_its_data_is_added_back(self, shared, host):
        node = shared.get(f"node/{host}")["metadata"]["uid"]
        make_leader(shared, "node2")
        lose_etcd_data(shared, host)
        report = f"etcd on {host} has lost this cluster's data; `create` adds it back"
        eventually(lambda: report in shared.run("status", status=1), 60)
        shared.run("create")
        assert [each["name"] for each in shared.status()["etcd"]] == PLANES
        assert "planted" in shared.etcdctl(host, "get /registry/configmaps --prefix --keys-only")
        assert shared.get(f"node/{host}")["metadata"]["uid"] == node

    def test_a_leader_that_lost_its_data_gets_it_from_the_next(self, shared):
        """Only a leader that knew how long its log was turns such a member away."""
        make_leader(shared, "node3")
        lose_etcd_data(shared, "node3")
        own_copy = "get /registry/configmaps --prefix --keys-only --consistency s"
        eventually(lambda: "planted" in shared.etcdctl("node3", own_copy))
        shared.run("create")
        assert [each["name"] for each in shared.status()["etcd"]] == PLANES

    def test_a_full_etcd_shows_and_is_backed_up(self, shared):
        put = f"head -c {MIB} /dev/zero | tr '\\0' x | {ETCDCTL} put /filler/$n"
        shared.lab.sh("node1", f"for n in $(seq 60); do {put} || break; done")
        shared.lab.sh("node1", f"! {ETCDCTL} put a b")
        status = shared.status(1)
        assert "`etcd defrag` frees it" in status["differences"][0]
        assert any(member["alarms"] == ["NOSPACE"] for member in status["etcd"])
        assert max(member["sizeBytes"] for member in status["etcd"]) > 30 * MIB  # one suffices
        assert {member["quotaBytes"] for member in status["etcd"]} == {32 * MIB}
        shared.run("backup", "-o", "backup.tar")

    def test_defrag_needs_room_for_the_live_data_and_no_api(self, shared):
        for host in PLANES:
            shared.lab.sh(host, f"rm {MANIFESTS}/kube-apiserver.yaml")
        eventually(lambda: api_is_down(shared))
        shared.spec["etcd"]["quotaBackendBytes"] = 16 * MIB
        assert "raise etcd.quotaBackendBytes" in shared.run("etcd", "defrag", status=1)
        shared.etcdctl("node1", "del /filler/ --prefix")
        shared.run("etcd", "defrag")
        assert len(list(shared.work_dir.glob("before-defrag-*.tar"))) == 2
        for member in shared.status(1)["etcd"]:
            assert member["healthy"] and member["sizeBytes"] < 10 * MIB
        shared.etcdctl("node2", "put a b")

    def test_create_repairs_every_control_plane(self, shared):
        shared.run("create")
        assert shared.status()["healthy"]
        assert shared.get("configmap/planted")

    def test_the_live_member_that_ran_kubeadm_init_is_removed(self, shared):
        shared.run("remove-node", "node1", "--yes")
        del shared.spec["hosts"][0]
        assert healthy_members(shared) == ["node2", "node3"]


@pytest.mark.long(minutes=12)
class TestThreeUnderSystemd(ThreeMembers):
    kind = "kubexm"


@pytest.mark.long(minutes=12)
class TestThreeStacked(ThreeMembers):
    kind = "kubeadm"
