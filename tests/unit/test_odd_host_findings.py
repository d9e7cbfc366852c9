"""What the preflight finds on hosts as people really have them: their sockets, disks and files."""

import socket
from functools import partial

import pytest
from test_preflight import FORMAT_1, findings, listening

import kubexm as k
from support.operating import in_folder, put
from support.planning import prepare, write_cluster

SERVING = {"record": FORMAT_1, "marks": "joined"}
CALICO, FLANNEL = {"plugin": "calico"}, {"plugin": "flannel"}
PODMAN = "/etc/cni/net.d/87-podman-bridge.conflist"


@pytest.fixture
def make(tmp_path):
    return partial(write_cluster, tmp_path)


def verdicts(found):
    return [(each.host, each.check, each.fatal) for each in found]


def bound(port, address="0.0.0.0"):
    """A UDP socket's row in /proc/net/udp."""
    return f"7: {socket.inet_aton(address)[::-1].hex().upper()}:{port:04X} 00000000:0000 07 0:0"


def kubelet(**settings):
    return {"kubernetes": {"kubeletConfiguration": settings}}


# Ports.

VXLAN_CALICO = {"network": {**CALICO, "calico": {"vxlanMode": "Always"}}}
MOVED_METRICS = {"kubernetes": {"kubeProxyConfiguration": {"metricsBindAddress": "0.0.0.0:9249"}}}
MOVED_SCHEDULER = {"kubernetes": {"schedulerArgs": {"secure-port": "9259"}}}


@pytest.mark.parametrize(
    ("spec", "socket_row", "port"),
    [
        *(({}, listening(n), str(n)) for n in (10248, 10249, 10250, 10256, 10257, 10259)),
        (kubelet(healthzPort=9248), listening(9248), "9248"),
        (kubelet(readOnlyPort=10255), listening(10255), "10255"),
        (MOVED_METRICS, listening(9249), "9249"),
        (MOVED_SCHEDULER, listening(9259), "9259"),
        ({"etcd": {"type": "kubeadm"}}, listening(2381), "2381"),
        ({"network": CALICO}, listening(179), "179"),
        ({"network": CALICO}, listening(9099), "9099"),
        (VXLAN_CALICO, bound(4789), "4789/udp"),
        ({"network": {"bridge": {"mode": "vxlan"}}}, bound(4789), "4789/udp"),
        ({"network": FLANNEL}, bound(8472), "8472/udp"),
    ],
)
def test_a_port_that_a_program_will_bind_must_be_free(make, spec, socket_row, port):
    (found,) = findings(make(**spec), b={"listening": socket_row})
    assert (found.check, found.fatal) == ("ports", True)
    assert found.problem == f"something listens on {port}"


@pytest.mark.parametrize(
    ("spec", "socket_row"),
    [
        ({}, bound(6443)),
        ({}, bound(4789)),
        ({}, listening(2381)),
        ({"network": FLANNEL}, listening(8472)),
        ({"network": {**FLANNEL, "flannel": {"backendMode": "host-gw"}}}, bound(8472)),
        (VXLAN_CALICO, listening(179)),
        (kubelet(healthzPort=0), listening(10248)),
        (MOVED_METRICS, listening(10249)),
        (MOVED_SCHEDULER, listening(10259)),
        ({"kubernetes": {"disableKubeProxy": True}}, listening(10256)),
    ],
)
def test_any_other_port_or_protocol_may_be_taken(make, spec, socket_row):
    assert findings(make(**spec), b={"listening": socket_row}) == []


def test_the_paths_to_probe_grow_with_the_workers_and_not_with_their_pairs(make):
    def paths(workers):
        roles = {"a": "master", **{f"w{number}": "worker" for number in range(workers)}}
        found = k.paths_to_probe(prepare("create", make(roles, network=CALICO), {}))
        return [port for targets in found.values() for _, port in targets]

    assert 179 in paths(20)
    assert len(paths(40)) <= 2 * len(paths(20))


# Disks.


def disk(folder, free, kind="ext4"):
    """A folder that is a file system of 100 GiB, with `free` GiB."""
    return {"folders": f"{folder} {folder} {kind} rw {free} 100 {2**30}"}


@pytest.mark.parametrize(
    ("spec", "folder", "least", "kept"),
    [
        # Without a bundle, images are taken to need 2.25 GiB, and the kubelet half of one.
        ({}, "/var/lib/containerd", 18, "15.0 GiB"),
        ({}, "/var/lib/kubelet", 11, "10.0 GiB"),
        (kubelet(evictionHard={"imagefs.available": "5%"}), "/var/lib/containerd", 8, "5.0 GiB"),
        (kubelet(evictionHard={"nodefs.available": "20Gi"}), "/var/lib/kubelet", 21, "20.0 GiB"),
        (kubelet(evictionHard={"memory.available": "1Gi"}), "/var/lib/containerd", 3, ""),
        (
            kubelet(evictionHard={"memory.available": "1Gi"}, mergeDefaultEvictionSettings=True),
            "/var/lib/containerd",
            18,
            "15.0 GiB",
        ),
        (
            {
                "kubernetes": {
                    "kubeletArgs": {"eviction-hard": "pid.available<9,nodefs.available<2%"}
                }
            },
            "/var/lib/kubelet",
            3,
            "2.0 GiB",
        ),
        (
            {
                "pools": {
                    "worker": {
                        "kubeletConfiguration": {"evictionHard": {"nodefs.available": "30%"}}
                    }
                }
            },
            "/var/lib/kubelet",
            31,
            "30.0 GiB",
        ),
    ],
)
def test_space_is_counted_above_the_kubelets_threshold(make, spec, folder, least, kept):
    cluster = make(**spec)
    assert findings(cluster, w=disk(folder, least)) == []
    (found,) = findings(cluster, w=disk(folder, least - 1))
    assert (found.check, found.fatal) == ("disk", True)
    assert f"the kubelet keeps {kept} unused" in found.fix if kept else "kubelet" not in found.fix


@pytest.mark.parametrize(
    ("threshold", "size"),
    [
        ("10%", 100),
        ("7.5%", 75),
        ("100%", 0),
        ("0%", 0),
        ("2Gi", 2 * 2**30),
        ("1.5G", 1_500_000_000),
        ("500Mi", 500 * 2**20),
        ("3k", 3000),
        ("4096", 4096),
        (None, 0),
        ("plenty", 0),
    ],
)
def test_a_threshold_is_a_share_or_a_quantity(threshold, size):
    assert k.eviction_reserve(threshold, 1000) == size


@pytest.mark.parametrize("kind", ["tmpfs", "ramfs"])
@pytest.mark.parametrize(
    "folder", ["/var/lib/etcd", "/var/lib/kubelet", "/var/lib/kubexm", "/etc/kubernetes"]
)
def test_what_must_outlast_a_reboot_may_not_lie_in_memory(make, folder, kind):
    (found,) = findings(make(), b=disk(folder, 99, kind))
    assert (found.check, found.fatal) == ("mounts", True)
    assert f"{folder} is on {folder}, which is {kind}" in found.problem
    found = findings(make(), a={**SERVING, **disk(folder, 99, kind)})
    assert verdicts(found) == [("a", "mounts", False)]


@pytest.mark.parametrize(("host", "folder"), [("w", "/var/lib/etcd"), ("b", "/var/log/pods")])
def test_logs_and_unused_folders_may(make, host, folder):
    assert findings(make(), **{host: disk(folder, 99, "tmpfs")}) == []


def test_containerds_folder_must_hold_overlays_unless_it_needs_none(make):
    refusal = {"overlay": "mount: merged: wrong fs type, bad option, bad superblock on overlay"}
    (found,) = findings(make(registry={"containerdDataDir": "/srv/images"}), w=refusal)
    assert (found.check, found.fatal) == ("mounts", True)
    assert found.problem.startswith("/srv/images cannot hold the overlays")
    native = {"plugins": {"io.containerd.grpc.v1.cri": {"containerd": {"snapshotter": "native"}}}}
    assert findings(make(containerd={"config": native}), w=refusal) == []
    assert findings(make({"a": "control-plane", "e": "etcd"}), e=refusal) == []


@pytest.mark.parametrize(
    ("version", "host", "is_refused"),
    [("v1.35.0", "b", True), ("v1.35.0", "w", False), ("v1.36.0", "b", False)],
)
def test_only_an_older_control_plane_writes_to_usr_libexec(make, version, host, is_refused):
    read_only = {"folders": "/usr/libexec/kubernetes /usr xfs ro 9 9 4096"}
    found = findings(make(kubernetes={"version": version}), **{host: read_only})
    assert verdicts(found) == [(host, "mounts", True)] * is_refused


# The time zone and the resolver.


@pytest.mark.parametrize(
    ("files", "debs", "is_refused"),
    [
        (["Asia/Tokyo"], [], False),
        (["UTC"], [], True),
        (["UTC"], ["tzdata"], True),
        (["Asia/Tokyo/x"], [], True),
        ([], [], True),
        ([], ["tzdata"], False),
    ],
)
def test_the_time_zone_must_be_there_or_on_its_way(make, tmp_path, files, debs, is_refused):
    cluster = make(system={"timezone": "Asia/Tokyo", "debs": debs})
    for name in files:
        put(tmp_path, f"/usr/share/zoneinfo/{name}")
    probe = k.preflight_probes(cluster)["zone"]
    said = in_folder(tmp_path, probe, paths=["/usr/share"]).stdout.strip()
    found = findings(cluster, b={"zone": said})
    assert verdicts(found) == [("b", "timezone", True)] * is_refused
    assert all("Asia/Tokyo" in each.problem for each in found)


def test_a_file_without_a_time_zone_needs_no_zones(make, tmp_path):
    done = in_folder(tmp_path, k.preflight_probes(make())["zone"], paths=["/usr/share"])
    assert (done.returncode, done.stdout) == (0, "")


DNSMASQ = {"resolvers": "nameserver 127.0.0.1", "listening": bound(53, "127.0.0.1")}


def test_a_resolver_that_pods_cannot_ask_is_refused_with_the_key(make):
    (found,) = findings(make(), b=DNSMASQ)
    assert (found.check, found.fatal) == ("resolver", True)
    assert "127.0.0.1" in found.problem and "dns.coredns.upstreamDNSServers" in found.fix
    assert verdicts(findings(make(), a={**SERVING, **DNSMASQ})) == [("a", "resolver", False)]
    waived = make(preflight={"skip": ["resolver"]})
    assert verdicts(findings(waived, b=DNSMASQ)) == [("b", "resolver", False)]


@pytest.mark.parametrize(
    ("spec", "probes"),
    [
        ({"dns": {"coredns": {"upstreamDNSServers": ["192.0.2.53"]}}}, {}),
        (kubelet(resolvConf="/etc/site/resolv.conf"), {}),
        ({"kubernetes": {"kubeletArgs": {"resolv-conf": "/etc/site/resolv.conf"}}}, {}),
        ({}, {"resolvers": "nameserver 127.0.0.1\nnameserver 192.0.2.53"}),
        ({}, {"listening": bound(53)}),
        ({}, {"listening": f"{bound(53, '127.0.0.1')}\n{bound(53, '192.0.2.2')}"}),
        ({}, {"listening": ""}),  # a host with no DNS at all
        ({}, {"resolvers": "nameserver 127.0.0.53", "listening": bound(53, "127.0.0.53")}),
    ],
)
def test_a_resolver_that_costs_pods_nothing(make, spec, probes):
    assert findings(make(**spec), b={**DNSMASQ, **probes}) == []


# What was there before.

OLD_CLUSTER = "name shop\nserver https://192.0.2.77:6443"


@pytest.mark.parametrize(
    ("foreign", "other", "problem", "fix"),
    [
        (PODMAN, "", f"has {PODMAN}, by which containerd", "move that out of /etc/cni/net.d"),
        ("docker.service", "", "has another runtime", "uninstall it"),
        (f"{PODMAN}\ndocker.service", "", "has another runtime", "uninstall it"),
        (
            f"/etc/kubernetes/kubelet.conf\n{PODMAN}",
            OLD_CLUSTER,
            "has leftovers of the cluster shop at https://192.0.2.77:6443, of which nothing runs",
            "move those files away",
        ),
        ("/etc/kubernetes/pki/ca.crt", "", "has leftovers of another cluster", "reset the host"),
        (
            "/etc/kubernetes/kubelet.conf\nkubelet.service",
            f"{OLD_CLUSTER}\nrunning kubelet",
            "belongs to the cluster shop at https://192.0.2.77:6443, which is alive",
            "Only if that cluster is finished",
        ),
        (PODMAN, "running k3s", "belongs to another cluster, which is alive, since k3s", "Only if"),
    ],
)
def test_a_leftover_is_told_from_a_live_cluster(make, foreign, other, problem, fix):
    (found,) = findings(make(), b={"foreign": foreign, "other cluster": other})
    assert (found.check, found.fatal) == ("foreign", True)
    assert found.problem.startswith(problem) and fix in found.fix


# SELinux.


@pytest.mark.parametrize("mode", ["0", "1"])
@pytest.mark.parametrize(
    ("manager", "package"), [("dnf", "container-selinux"), ("apt-get", "selinux-policy-default")]
)
def test_selinux_needs_its_policy_for_containers(make, mode, manager, package):
    host = {"selinux": mode, "package_manager": manager}
    (found,) = findings(make(), w=host)
    assert (found.check, found.problem, found.fatal) == ("programs", f"lacks {package}", True)
    assert verdicts(findings(make(), w={**host, "sources": "yes"})) == [("w", "programs", False)]
    assert findings(make(), w={**host, "container policy": "container_runtime_exec_t"}) == []
    assert findings(make(security={"selinux": False}), w=host) == []


def test_a_cluster_whose_pods_have_no_labels_is_told_until_its_file_chooses(make):
    host = {**SERVING, "selinux": "1", "container policy": "container_runtime_exec_t"}
    (found,) = findings(make(), a=host)
    assert (found.check, found.fatal) == ("selinux", False) and "security.selinux" in found.fix
    assert findings(make(), a={**host, "selinux": "0"}) == []
    assert findings(make(), a={**host, "marks": "joined labels-pods"}) == []
    for choice in (True, False):
        assert findings(make(security={"selinux": choice}), a=host) == []
