"""Changed settings reach a few hosts at a time, are taken back if they fail, and leave nothing."""

import pytest

from lab import check_traffic
from lab.bastion import eventually, shape
from lab.workload import deploy_web

pytestmark = [pytest.mark.lab, pytest.mark.long]
HOSTS = ["node1", "node2", "node3"]
READ_BY_DAEMONS = """cat /etc/systemd/system/kubelet.service /var/lib/kubelet/config.yaml \\
  /etc/containerd/config.toml"""


def files_of(op):
    return {host: op.lab.sh(host, READ_BY_DAEMONS) for host in HOSTS}


def begun_on(op, step):
    """The hosts on which the last run tried the step."""
    nodes = [node for node in op.result().values() if node["stepName"] == step]
    return [host for node in nodes for host, job in node["hostResults"].items() if job["startTime"]]


@pytest.mark.long(minutes=16)
class TestOneControlPlane:
    def test_it_is_created(self, shared):
        shared.boot(shape(1, 2))
        (shared.folder / "a.yaml").write_text(
            "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n"
        )
        shared.spec["addons"] = [{"name": "plain", "sources": {"yaml": {"path": ["a.yaml"]}}}]
        assert "Impact" not in shared.run("create")
        deploy_web(shared, spare=2)

    def test_a_bad_kubelet_setting_takes_one_host_and_is_taken_back(self, shared):
        before = files_of(shared)
        shared.spec["kubernetes"]["kubeletArgs"] = ["feature-gates=NoSuchGate=true"]
        output = shared.run("create", status=1)
        del shared.spec["kubernetes"]["kubeletArgs"]
        assert "unrecognized feature gate: NoSuchGate" in output
        assert len(begun_on(shared, "update kubelet")) == 1
        assert files_of(shared) == before
        assert eventually(shared.status)["differences"] == []

    def test_so_does_a_bad_containerd_setting(self, shared):
        before = files_of(shared)
        shared.spec["containerd"] = {"config": {"grpc": {"address": "/proc/nowhere/socket"}}}
        output = shared.run("create", status=1)
        del shared.spec["containerd"]
        assert "/proc/nowhere" in output
        assert len(begun_on(shared, "update containerd")) == 1
        assert files_of(shared) == before
        assert eventually(shared.status)["differences"] == []

    def test_a_damaged_configuration_is_set_back_and_kept_aside(self, shared):
        before, path = files_of(shared), "/var/lib/kubelet/config.yaml"
        shared.lab.sh("node2", f"echo broken >{path}; systemctl restart kubelet")
        assert "was changed by hand" in shared.run("create")
        assert files_of(shared) == before
        assert shared.lab.sh("node2", f"cat /var/lib/kubexm/edited{path}") == "broken"

    def test_a_check_names_what_restarts_and_status_what_a_limit_left(self, shared):
        shared.spec["kubernetes"].update(schedulerArgs=["v=1"], maxPods=99)
        impact = shared.run_json("create", "--check", status=3)["impact"]
        assert impact["groups"] == [
            {"hosts": ["node1"], "restarts": ["kube-scheduler", "kubelet"], "drains": False},
            {"hosts": ["node2", "node3"], "restarts": ["kubelet"], "drains": False},
        ]
        assert not impact["apiAway"]
        assert "node3: restarts kubelet" in shared.run("create", "--limit", "node3")
        assert [each.partition(";")[0] for each in shared.status()["differences"]] == [
            "node1: not as the file says: control-plane, kubelet",
            "node2: not as the file says: kubelet",
        ]
        shared.kill_at(["create"], "check the new path to the API", 1)
        shared.run("create")
        assert shared.status()["differences"] == []
        most = {node["status"]["capacity"]["pods"] for node in shared.get("nodes")["items"]}
        assert most == {"99"}

    def test_deleted_objects_are_put_back(self, shared):
        shared.kubectl("delete", "-n", "kube-system", "daemonset/kube-proxy", "deployment/coredns")
        shared.kubectl("delete", "configmap/a")
        report = shared.run("create", "--check", status=3)
        assert all(f"apply {name}" in report for name in ("kube-proxy", "CoreDNS", "the addon"))
        shared.run("create")
        assert shared.get("configmap/a")
        assert check_traffic(shared.kubectl, "node2", "node3") == "hello from node2"

    def test_a_kube_proxy_setting_has_reached_every_node_when_create_ends(self, shared):
        op = shared
        op.spec["kubernetes"]["kubeProxyArgs"] = ["v=1"]
        op.kill_at(["create"], "apply kube-proxy", changed=True)
        op.run("create")
        assert all("--v=1" in op.lab.sh(host, "ps -ww -o args= -C kube-proxy") for host in HOSTS)
        assert op.status()["healthy"]

        op.spec["kubernetes"]["kubeProxyArgs"] = ["no-such-flag=1"]
        output = op.run("create", status=1)
        assert "CrashLoopBackOff" in output or "ContainersNotReady" in output

        op.spec["kubernetes"]["kubeProxyArgs"] = ["v=2"]
        op.run("create")
        assert all("--v=2" in op.lab.sh(host, "ps -ww -o args= -C kube-proxy") for host in HOSTS)
        assert op.status()["healthy"]

    def test_keys_that_are_taken_out_leave_nothing(self, shared):
        look = "sysctl -n net.ipv4.tcp_keepalive_time; find /etc/containerd | sort"
        before, processes = shared.lab.sh("node2", look), shared.processes("node2")
        shared.spec["system"] = {"sysctlParams": {"net.ipv4.tcp_keepalive_time": "601"}}
        shared.spec["registry"] = {"registryMirrors": ["https://mirror.example"]}
        shared.run("create", "--no-verify")
        assert {"601", "/etc/containerd/certs.d/docker.io/hosts.toml"} <= set(
            shared.lab.sh("node2", look).split()
        )
        del shared.spec["system"], shared.spec["registry"]
        shared.run("create", "--no-verify")
        assert set(shared.lab.sh("node2", look).split()) - set(before.split()) <= {
            "/etc/containerd/certs.d"
        }
        assert shared.processes("node2") == processes
        assert "Nothing would change" in shared.run("create", "--check")

    def test_a_check_of_a_removal_names_the_pods_that_block(self, shared):
        node = shared.get("pods", "-l", "app=web")["items"][0]["spec"]["nodeName"]
        impact = shared.run_json("remove-node", node, "--check", status=3)["impact"]
        assert {"hosts": [node], "restarts": [], "drains": True} in impact["groups"]
        assert "its budget web allows no eviction" in impact["blockers"][0]
        shared.kubectl("delete", "pdb/web")

    def test_a_removal_applies_pending_encryption_whole(self, shared):
        shared.kubectl("create", "secret", "generic", "a", "--from-literal=b=in-the-clear")
        shared.spec["security"]["encryptSecrets"] = True
        assert "The API will be away" in shared.run("remove-node", "node3", "--yes")
        shared.spec["hosts"].pop()
        stored = shared.etcdctl("node1", "get /registry/secrets/default/a | tr -cd '[:print:]'")
        assert "k8s:enc:secretbox" in stored
        assert shared.status()["differences"] == []
