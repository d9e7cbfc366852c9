"""Several control planes: losing one, replacing it, growing, and others' etcd and balancer."""

import json
import time

import pytest

import kubexm
from lab import check_traffic, stock
from lab.bastion import PLANE, VERSION, WORKER, eventually, shape
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]


def healthy_members(op, status=0):
    return [member["name"] for member in op.status(status)["etcd"] if member["healthy"]]


def lose_the_first_plane(op):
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
    assert op.ready_nodes() == ["node2", "node3", "node4", "node5"]
    lapses = op.get("events", "--field-selector", "reason=NodeNotReady,involvedObject.kind=Node")
    assert {event["involvedObject"]["name"] for event in lapses["items"]} <= {"node1"}


@pytest.mark.parametrize("etcd", ["kubexm", "kubeadm"])
def test_the_first_control_plane_dies_and_is_replaced(op, etcd):
    op.boot(shape(3, 2))
    op.spec["etcd"] = {"type": etcd}
    op.run("create")
    assert healthy_members(op) == ["node1", "node2", "node3"]
    op.run("create")
    assert op.changes() == {}
    op.kubectl("create", "configmap", "earlier")
    authority = op.authorities("node1", "node2", "node3")

    lose_the_first_plane(op)
    assert healthy_members(op, status=1) == ["node2", "node3"]
    assert "quorum needs node2" in op.run("remove-node", "node2", "--yes", status=1)

    op.forget()
    op.run("remove-node", "node1", "--yes")
    op.lab.wipe("node1")  # a fresh host under the same name and address, still listed first
    op.run("create")
    assert healthy_members(op) == ["node1", "node2", "node3"]
    assert op.authorities("node1", "node2", "node3") == authority
    assert len(authority) == 1
    assert op.get("configmap/earlier")
    assert check_traffic(op.kubectl, "node1", "node5") == "hello from node1"


HOLD_UP_THE_API_SERVER = """systemd-run sh -c '
until pkill -STOP -x kube-apiserver; do sleep 0.1; done
sleep 75; pkill -CONT -x kube-apiserver && touch /root/held-up'"""


def test_a_control_plane_joins_though_its_api_server_takes_over_a_minute(op):
    op.boot(shape(2, 0))
    op.spec["hosts"][1]["roles"] = ["control-plane"]
    op.spec["preflight"] = {"skip": ["redundancy"]}
    op.lab.sh("node2", HOLD_UP_THE_API_SERVER)
    op.run("create")
    assert op.lab.sh("node2", "ls /root/held-up")
    assert op.ready_nodes() == op.proved() == ["node1", "node2"]


@pytest.mark.parametrize("etcd", ["kubexm", "kubeadm"])
def test_one_control_plane_grows_to_three_under_a_workload(op, etcd):
    op.boot({"node1": PLANE, "node2": WORKER, "node3": PLANE, "node4": PLANE})
    op.spec["etcd"] = {"type": etcd}
    everyone = op.spec["hosts"]
    op.spec["hosts"] = everyone[:2]
    op.run("create")
    address = deploy_web(op)
    op.spec["hosts"] = everyone[::-1]
    op.spec["kubernetes"]["apiserverArgs"] = ["event-ttl=2h0m0s"]
    with probing(op, "node2", f"http://{address}") as web:
        op.run("add-nodes")
    assert web.passed and not web.failed
    assert healthy_members(op) == ["node1", "node3", "node4"]
    stored = op.get("configmap/kubeadm-config", "-n", "kube-system")["data"]["ClusterConfiguration"]
    assert stored.count("192.0.2.14") == (2 if etcd == "kubexm" else 1)
    for plane in ("node1", "node3", "node4"):
        running = op.lab.sh(plane, "ps -ww -o args= -C kube-apiserver")
        assert "--event-ttl=2h0m0s" in running
        assert running.count(":2379") == (3 if etcd == "kubexm" else 1)
    op.kubectl("get", "nodes", "--server=https://192.0.2.11:6443", "--tls-server-name=node4")
    assert "127.0.0.1 api.kubexm.internal" in op.lab.sh("node2", "cat /etc/hosts")
    op.run("create")
    assert op.changes() == {}

    op.run("remove-node", "node1", "--yes")  # a live one, which also ran kubeadm init
    op.spec["hosts"] = everyone[1:]
    assert healthy_members(op) == ["node3", "node4"]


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
