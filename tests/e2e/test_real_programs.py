"""Upstream's own runtime, etcd, DNS server, networks and balancer, and the benchmark's own tool."""

import json
import shutil
import time

import pytest

from lab import await_answer, check_traffic, images, import_busybox, programs, stock
from lab.bastion import VERSION, eventually, shape
from lab.workload import probing

pytestmark = pytest.mark.lab
RUNTIME = programs.binaries("containerd", "containerd-shim-runc-v2", "ctr", "crictl")
FLANNEL = ["manifests/flannel.yaml", *programs.images("flannel", "flannel-cni-plugin")]
CALICO = programs.images("calico-node", "calico-cni", "calico-kube-controllers")
VIP = "192.0.2.100"


def failed_checks(op, host):
    """Run kube-bench on a host, and return the numbers of the checks that fail."""
    tool = programs.path("kube-bench")
    op.lab.put(host, shutil.make_archive(op.folder / "bench", "tar", tool), "/var/tmp/bench.tar")
    targets = "master,controlplane,etcd,node" if host == "node1" else "node"
    report = op.lab.sh(
        host,
        "mkdir /var/tmp/bench; cd /var/tmp/bench; tar xf ../bench.tar\n"
        # It looks for etcd's unit only where a package would put it.
        "sed -i 's|/usr/lib\\(/systemd/system/etcd.service\\)|/etc\\1|' cfg/config.yaml\n"
        f"./kube-bench run -D cfg --benchmark cis-1.12 --targets {targets} --json\n"
        "rm -r /var/tmp/bench*",
    )
    found = json.loads(report)
    print(f"kube-bench on {host}: {found['Totals']}")
    assert found["Totals"]["total_pass"] > 10
    results = [r for part in found["Controls"] for group in part["tests"] for r in group["results"]]
    return [each["test_number"] for each in results if each["status"] == "FAIL"]


@pytest.mark.long(minutes=12)
class TestFlannelWithNewerPrograms:
    """A hardened control plane with stacked etcd, and a worker."""

    def test_flannel_carries_traffic(self, shared):
        old = programs.lay_over(stock.bundle_folder("1.33.4"), shared.folder / "old", *FLANNEL)
        shutil.copy(programs.path("amd64/images/etcd-3.5.tar"), old / "amd64/images/etcd.tar")
        newer = [*RUNTIME, *programs.binaries("etcdctl", "etcdutl")]
        newer += programs.images("etcd", "coredns", "kube-router")
        programs.lay_over(stock.bundle_folder(VERSION), shared.folder / "new", *FLANNEL, *newer)
        shared.boot(shape(1, 1), old)
        shared.untouched = shared.footprint("node2")
        shared.spec.update(network={"plugin": "flannel"}, security={"profile": "cis"})
        shared.spec["etcd"] = {"type": "kubeadm", "extraArgs": {"quota-backend-bytes": 2**25}}
        shared.run("create")
        assert shared.proved() == ["node1", "node2"]
        assert check_traffic(shared.kubectl, "node1", "node2") == "hello from node1"
        assert shared.versions() == ({("v1.33.4", "containerd://2.1")}, {"3.5.33"})

    def test_containerd_and_etcd_are_upgraded(self, shared):
        shared.spec["global"]["bundle"] = str(shared.folder / "new")
        shared.run("upgrade")
        assert shared.versions() == ({("v1.34.3", "containerd://2.3")}, {"3.6.11"})
        assert await_answer(shared.kubectl, "node1", "node2") == "hello from node1"
        assert "client-node2" in shared.lab.sh("node2", "crictl pods")

    def test_coredns_takes_our_corefile_and_policies_begin_to_be_enforced(self, shared):
        shared.spec["dns"] = {"dnsEtcHosts": ["192.0.2.77 intranet.example"]}
        shared.spec["network"]["policy"] = "enforce"
        shared.run("create")
        answer = shared.kubectl("exec", "client-node2", "--", "nslookup", "intranet.example.")
        assert "192.0.2.77" in answer
        assert "CoreDNS-1.12.1" in shared.kubectl("logs", "-n", "kube-system", "deploy/coredns")

    def test_an_image_is_loaded_under_the_name_that_a_kubelet_asks_for(self, shared):
        archive = shared.folder / "app.tar"
        images.build("index.docker.io/team/app:1", images.tools() / "bin/busybox", archive)
        shared.run("images", "load", archive)
        assert shared.lab.sh("node2", "crictl images -q team/app:1").startswith("sha256:")

    def test_kube_bench_finds_no_failure(self, shared):
        assert [failed_checks(shared, host) for host in shape(1, 1)] == [[], []]

    def test_etcd_is_restored(self, shared):
        shared.kubectl("create", "configmap", "kept")
        shared.run("backup", "-o", "backup.tar")
        shared.kubectl("delete", "configmap", "kept")
        shared.run("restore", "backup.tar", "--yes")
        assert shared.get("configmap/kept")
        assert shared.versions()[1] == {"3.6.11"}

    def test_a_full_database_is_named_and_freed(self, shared):
        shared.lab.sh("node1", "head -c 700000 /dev/urandom | base64 -w0 >/var/tmp/filler")
        for _ in range(60):
            if "NOSPACE" in shared.etcdctl("node1", "alarm list"):
                break
            shared.etcdctl("node1", "put filler </var/tmp/filler || :")
        assert shared.status(1)["etcd"][0]["alarms"] == ["NOSPACE"]
        shared.run("etcd", "defrag")
        shared.kubectl("create", "configmap", "after")

    def test_flannel_is_deleted_and_created_again_with_routes(self, shared):
        shared.run("delete", "--yes")
        assert shared.footprint("node2") == shared.untouched
        shared.spec["network"] = {"plugin": "flannel", "flannel": {"backendMode": "host-gw"}}
        shared.spec["etcd"] = {}
        shared.run("create")
        assert "via 192.0.2.11" in shared.lab.sh("node2", "ip route")
        assert failed_checks(shared, "node1") == []  # with etcd under systemd
        shared.run("delete", "--yes")
        assert shared.footprint("node2") == shared.untouched


@pytest.mark.long(minutes=3.5)
def test_calico_carries_traffic_by_vxlan_and_is_deleted_and_created_again(op):
    base = stock.bundle_folder(VERSION)
    op.boot(shape(1, 1), programs.lay_over(base, op.folder / "b", "manifests/calico.yaml", *CALICO))
    untouched = op.footprint("node2")
    op.spec["network"] = {"plugin": "calico", "calico": {"vxlanMode": "Always"}}
    op.run("create")
    assert check_traffic(op.kubectl, "node1", "node2") == "hello from node1"
    assert "Nothing would change" in op.run("create", "--check")
    op.run("delete", "--yes")
    assert op.footprint("node2") == untouched
    op.run("create")
    assert op.proved() == ["node1", "node2"]


@pytest.mark.long(minutes=11)
class TestKubeVip:
    """Three control planes, and a worker from which the address is probed."""

    def holders(self, op, *hosts):
        return [host for host in hosts if op.lab.sh(host, f"ip -o address show to {VIP}")]

    def test_the_address_moves_when_its_holder_loses_power(self, shared):
        for name, version in (("old", "1.33.4"), ("new", VERSION)):
            base = stock.bundle_folder(version)
            programs.lay_over(base, shared.folder / name, *programs.images("kube-vip"))
        shared.boot(shape(3, 1), shared.folder / "old")
        shared.spec["controlPlaneEndpoint"] = {"internalLoadbalancer": "kube-vip", "address": VIP}
        shared.run("create")
        [holder] = self.holders(shared, *shape(3, 0))
        assert ":2112 " not in shared.lab.sh(holder, "ss -ltn")
        shared.lab.stop(holder)
        began = time.monotonic()
        eventually(lambda: shared.lab.sh("node4", f"curl -fksm 1 https://{VIP}:6443/version"), 60)
        print(f"the address answered again after {time.monotonic() - began:.0f} s")
        shared.lab.start(holder)
        eventually(shared.status)
        assert len(self.holders(shared, *shape(3, 0))) == 1

    @pytest.mark.parametrize("command", ["upgrade", "certs renew"])
    def test_no_probe_is_lost(self, shared, command):
        shared.spec["global"]["bundle"] = str(shared.folder / "new")
        with probing(shared, "node4", f"https://{VIP}:6443/version") as api:
            shared.run(*command.split())
        assert api.passed and not api.failed
        assert shared.versions()[0] == {("v1.34.3", "containerd://2.1")}


@pytest.mark.long(minutes=3)
def test_a_contributor_s_own_bundle_makes_a_cluster(op):
    op.boot(shape(1, 1), programs.real_bundle())
    untouched = op.footprint("node2")
    op.run("create")
    for host in shape(1, 1):
        import_busybox(op.lab, host)
    assert check_traffic(op.kubectl, "node1", "node2") == "hello from node1"
    op.run("delete", "--yes")
    assert op.footprint("node2") == untouched
