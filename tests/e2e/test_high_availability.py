"""Several control planes: losing some, restoring them, and others' etcd and balancer."""

import json
import time

import pytest
from scenarios import healthy_members, problems

import kubexm
from lab import check_traffic, stock
from lab.bastion import PLANE, VERSION, WORKER, eventually, old_bundle, shape
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]
PLANES = ["node1", "node2", "node3"]


def lose_the_first_plane(op):
    op.kubectl("delete", "events", "--all")  # an upgrade may have left some
    op.kubectl("config", "use-context", "lab@node2")
    op.lab.stop("node1")
    cut = time.monotonic()
    briefly = "--request-timeout=5s"
    pod = ("run", "late", f"--image={stock.BUSYBOX_IMAGE}", briefly, "--", "sleep", "9999")
    eventually(lambda: "late" in op.kubectl("get", "pods", briefly) or op.kubectl(*pod), 60)
    print(f"a write after {time.monotonic() - cut:.0f} s")
    eventually(
        lambda: op.get("pod/late")["status"]["phase"] == "Running", cut + 60 - time.monotonic()
    )
    print(f"a new pod after {time.monotonic() - cut:.0f} s")
    eventually(lambda: "node1" not in op.ready_nodes())
    assert op.ready_nodes() == ["node2", "node3", "node4"]
    lapses = op.get("events", "--field-selector", "reason=NodeNotReady,involvedObject.kind=Node")
    assert {event["involvedObject"]["name"] for event in lapses["items"]} <= {"node1"}


class ThreeAndAWorker:
    kind: str
    begins_older = False

    def test_it_is_created(self, shared):
        op = shared
        op.boot(shape(3, 1), old_bundle() if self.begins_older else None)
        op.spec["etcd"] = {"type": self.kind}
        op.run("create")
        assert healthy_members(op) == PLANES
        op.run("create")
        assert op.changes() == {}

    def test_it_is_upgraded_while_the_api_answers(self, shared):
        op = shared
        op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
        listing = "cd /etc/kubernetes; sha256sum pki/*.crt pki/etcd/*.crt {admin,scheduler}.conf"
        before = set(op.lab.sh("node3", f"bash -c '{listing}'").splitlines())
        with probing(op, "node4", "https://127.0.0.1:6443/version") as api:
            op.kill_when(
                ["upgrade"], "node2", "[ -e /var/lib/kubexm/daemons/control-plane.previous ]"
            )
            op.run("upgrade")
        kept = before.intersection(op.lab.sh("node3", f"bash -c '{listing}'").splitlines())
        unrenewed = {line.split()[1] for line in kept}
        assert unrenewed == {"pki/ca.crt", "pki/front-proxy-ca.crt", "pki/etcd/ca.crt"}
        assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})
        assert api.passed and not api.failed
        assert "leaked" not in op.lab.sh("node4", "journalctl -u containerd")
        assert "Nothing would change" in op.run("create", "--check")

    def test_the_first_control_plane_dies_and_is_replaced(self, shared):
        op = shared
        op.kubectl("create", "configmap", "earlier")
        authority = op.authorities(*PLANES)

        lose_the_first_plane(op)
        assert healthy_members(op, status=1) == ["node2", "node3"]
        assert "quorum needs node2" in op.run("remove-node", "node2", "--yes", status=1)

        op.forget()
        op.run("remove-node", "node1", "--yes")
        op.lab.wipe("node1")  # a fresh host under the same name and address, still listed first
        op.run("create")
        assert healthy_members(op) == PLANES
        assert op.authorities(*PLANES) == authority
        assert len(authority) == 1
        assert op.get("configmap/earlier")
        assert check_traffic(op.kubectl, "node1", "node4") == "hello from node1"
        op.kubectl("delete", "pods", "--all", "--grace-period=1")

    def test_restore_after_losing_the_quorum_and_then_every_control_plane(self, shared):
        op = shared
        authority = op.authorities(*PLANES)
        op.kubectl("create", "configmap", "a")
        op.run("backup", "-o", "backup.tar")
        for wiped in (PLANES[:2], PLANES):
            op.kubectl("create", "configmap", "b")
            for host in wiped:
                op.lab.wipe(host)
            op.forget()
            if wiped == PLANES:
                assert "`restore` brings one back" in op.run("create", status=2)
            op.run("restore", "backup.tar", "--yes")
            names = {each["metadata"]["name"] for each in op.get("configmaps")["items"]}
            assert names & {"a", "b"} == {"a"}
            assert op.authorities(*PLANES) == authority
            assert len(op.status()["etcd"]) == 3
            assert check_traffic(op.kubectl, "node1", "node4") == "hello from node1"
        deploy_web(op)

    def test_a_restore_of_one_control_plane_never_splits_the_cluster(self, shared):
        op = shared
        op.run("backup", "-o", "second.tar")
        op.kubectl("create", "configmap", "later")
        op.list_hosts({"node1": PLANE, "node4": WORKER})
        for command in (["restore", "second.tar"], ["create"], ["certs", "renew"]):
            assert "node2, node3: part of the cluster" in op.run(*command, "--yes", status=2)

        for host in PLANES[1:]:
            op.lab.stop(host)
        op.run("restore", "second.tar", "--yes")
        for host in PLANES[1:]:
            op.lab.start(host)
            eventually(lambda host=host: op.lab.sh(host, "ls /var/lib/etcd/member/left-out"))
            eventually(lambda host=host: not op.lab.sh(host, "pgrep -x etcd", check=False), 30)

        op.list_hosts(shape(3, 1))
        assert "restored without node2, node3" in "\n".join(op.status(1)["differences"])
        op.run("create")
        assert [member["healthy"] for member in op.status()["etcd"]] == [True] * 3
        assert "later" not in op.etcdctl("node3", "get /registry/configmaps/ --prefix --keys-only")

    def test_status_names_a_split_that_no_fence_has_prevented(self, shared):
        op = shared
        op.run("backup", "-o", "third.tar")
        for host in PLANES[1:]:
            op.lab.sh(host, "rm /etc/kubexm/fence-member; sync")
            op.lab.stop(host)
        op.list_hosts({"node1": PLANE, "node4": WORKER})
        op.run("restore", "third.tar", "--yes")
        for host in PLANES[1:]:
            op.lab.start(host)
        eventually(lambda: "split into 2 clusters" in problems(op))
        assert "(node1; node2, node3)" in problems(op)
        op.list_hosts(shape(3, 1))
        assert "split into 2 clusters" in op.run("create", status=2)
        op.run("restore", "third.tar", "--yes")
        assert op.status()["healthy"]

    def test_a_removed_member_keeps_no_copy_of_the_data(self, shared):
        op = shared
        op.lab.sh("node3", "systemctl start kubexm-snapshot.service; ls /var/backups/etcd/*.db")
        op.run("remove-node", "node3", "--yes")
        left = "find /var/backups -name '*.db'; ls /var/lib/etcd"
        assert op.lab.sh("node3", left, check=False) == ""


@pytest.mark.long(minutes=20)
class TestUnderSystemd(ThreeAndAWorker):
    kind = "kubexm"
    test_it_is_upgraded_while_the_api_answers = None  # test_hardening.py has that


@pytest.mark.long(minutes=22)
class TestStacked(ThreeAndAWorker):
    kind, begins_older = "kubeadm", True
    test_status_names_a_split_that_no_fence_has_prevented = None  # once is enough


HOLD_UP_THE_API_SERVER = """systemd-run sh -c '
until pkill -STOP -x kube-apiserver; do sleep 0.1; done
sleep 75; pkill -CONT -x kube-apiserver && touch /root/held-up'"""


@pytest.mark.long(minutes=2.5)
def test_a_control_plane_joins_though_its_api_server_takes_over_a_minute(op):
    op.boot(shape(2, 0))
    op.spec["hosts"][1]["roles"] = ["control-plane"]
    op.spec["preflight"] = {"skip": ["redundancy"]}
    op.lab.sh("node2", HOLD_UP_THE_API_SERVER)
    op.run("create")
    assert op.lab.sh("node2", "ls /root/held-up")
    assert op.ready_nodes() == op.proved() == ["node1", "node2"]


EXTERNAL_ETCD = f"""\
cd /root; kubeadm() {{ ./kubeadm init phase certs $1 --kubernetes-version {VERSION}; }}
for name in etcd-ca etcd-server etcd-peer apiserver-etcd-client; do kubeadm $name; done
pki=/etc/kubernetes/pki/etcd
systemd-run ./etcd --data-dir /root/data --client-cert-auth --trusted-ca-file $pki/ca.crt \\
  --cert-file $pki/server.crt --key-file $pki/server.key \\
  --listen-client-urls https://192.0.2.14:2379 --advertise-client-urls https://192.0.2.14:2379
cat >/etc/haproxy/haproxy.cfg <<END
listen api
  bind :8443
  timeout connect 2s
  timeout client 1h
  timeout server 1h
  retries 3
  option redispatch 1
  server one 192.0.2.11:6443 check inter 500 rise 1
  server two 192.0.2.12:6443 check inter 500 rise 1
END
systemctl restart haproxy"""


@pytest.mark.long(minutes=2)
def test_external_etcd_behind_an_existing_balancer(op):
    op.boot(shape(2, 2))
    op.spec["hosts"].pop()
    op.lab.install("node4", "haproxy")
    for program in ("kubeadm", "etcd"):
        source = stock.bundle_folder(VERSION) / "amd64/bin" / program
        op.lab.put("node4", source, f"/root/{program}")
    op.lab.sh("node4", EXTERNAL_ETCD)
    files = {
        "caFile": "etcd/ca.crt",
        "certFile": "apiserver-etcd-client.crt",
        "keyFile": "apiserver-etcd-client.key",
    }
    for key, name in files.items():
        (op.folder / key).write_text(op.lab.sh("node4", f"cat /etc/kubernetes/pki/{name}") + "\n")
    op.spec["etcd"] = {
        "type": "external",
        "external": {"endpoints": ["https://192.0.2.14:2379"], **{key: key for key in files}},
    }
    op.spec["controlPlaneEndpoint"] = {"address": "192.0.2.14", "port": 8443}
    op.run("create")
    assert op.ready_nodes() == ["node1", "node2", "node3"]
    assert "https://192.0.2.14:8443" in op.kubectl("cluster-info")
    assert check_traffic(op.kubectl, "node3", "node1") == "hello from node3"

    op.lab.start("node5")
    first = op.spec["hosts"]
    op.list_hosts({"node5": ["control-plane"]})
    assert "the external etcd has keys under /registry/" in op.run("create", status=1)
    assert (
        op.lab.sh("node5", "ls -A /usr/local/bin /var/lib/kubexm", check=False) == "/usr/local/bin:"
    )
    op.spec["kubernetes"]["apiserverArgs"] = ["etcd-prefix=/second"]
    assert "passed every check" in op.run("preflight")
    op.spec["hosts"] = first

    # There is no kube-vip image to run, so this is as far as its manifest can be tried.
    op.spec["controlPlaneEndpoint"] = {"address": "192.0.2.200", "internalLoadbalancer": "kube-vip"}
    op.run("validate")
    cluster = kubexm.load_cluster(op.folder / op.file)
    facts = kubexm.Facts(addresses={"192.0.2.11/24": "eth0"})
    manifest = kubexm.KubeVip(kubexm.make_model(cluster, {})).pod(cluster.hosts[0], facts)
    pod = json.loads(
        op.kubectl(
            "create", "--dry-run=server", "--validate=strict", "-ojson", "-f-", input=manifest
        )
    )
    variables = {each["name"]: each["value"] for each in pod["spec"]["containers"][0]["env"]}
    assert (variables["address"], variables["vip_interface"]) == ("192.0.2.200", "eth0")


@pytest.mark.long(minutes=1.5)
def test_etcd_on_its_own_host_and_a_file_that_mixes_two_clusters(op):
    op.boot({"node1": ["etcd"], "node2": ["control-plane"], "node3": PLANE})
    everyone = op.spec["hosts"]
    op.spec["hosts"] = everyone[:2]
    op.run("create")
    assert op.ready_nodes() == ["node2"]
    programs = op.lab.sh("node1", "ls /usr/local/bin").split()
    assert programs == ["etcd", "etcdctl", "etcdutl", "kubeadm"]
    op.spec["hosts"] = everyone[2:]
    op.kill_at(["create"], "record the folders")  # enough to make it another cluster's
    op.spec["hosts"] = everyone
    for command in (["create"], ["delete", "--yes"]):
        said = op.run(*command, status=2)
        assert "mixes hosts of different clusters: node1, node2; node3" in said
