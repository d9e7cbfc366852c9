"""What stops a command before its first change, given what the hosts might say."""

from __future__ import annotations

import json
from dataclasses import FrozenInstanceError, replace
from functools import partial
from types import SimpleNamespace

import pytest
from test_bundle import FILES, image, write_folder

import kubexm
from kubexm import Facts, HostState, InitializationError, InputError, KubexmError
from support.certificates import certificate
from support.planning import ROLES, names, planned, prepare, running, with_records, write_cluster

FORMAT_1 = """\
{"format": 1, "name": "demo", "id": "0123456789abcdef", "version": "v1.33.4",
 "images": {"pause": "registry.k8s.io/pause:3.10"},
 "fixed": {"network.kubePodsCIDR": "10.244.0.0/16", "network.kubeServiceCIDR": "10.96.0.0/16",
           "network.plugin": "bridge", "kubernetes.dnsDomain": "cluster.local",
           "kubernetes.nodeCidrMaskSize": 24, "controlPlaneEndpoint.domain": "api.kubexm.internal",
           "controlPlaneEndpoint.port": 6443, "etcd.type": "kubexm", "etcd.port": 2379,
           "etcd.peerPort": 2380, "etcd.dataDir": "/var/lib/etcd",
           "registry.containerdDataDir": "/var/lib/containerd"},
 "host": {"name": "a", "address": "192.0.2.1", "roles": ["control-plane", "etcd"]}}
"""
AS_WRITTEN = {"format": 3, "profile": "none", "autoRenewCerts": False}  # once it is written anew
PROBES = {
    **dict.fromkeys([*kubexm.PREFLIGHT_PROBES, *kubexm.HOST_PROBES, "foreign"], ""),
    **dict.fromkeys(["record", "marks", "authorities", "serving", "endpoint"], ""),
    **dict.fromkeys(["folders", "overlay", "zone", "selinux"], ""),
    "forwarding": "1",
    "programs": "\n".join(kubexm.NODE_PACKAGES),
}
UNJOINED = {"joined": False, "api_ready": False, "etcd_member": False, "has_etcd_ca": False}
WITH_CA = {**UNJOINED, "has_etcd_ca": True}
SKIPS = {"system": {"skipConfigureOS": True}}
DROP_IN = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf"
STALE_BRIDGE = {
    "addresses": {"192.0.2.2/24": "eth0", "10.244.9.1/24": "cni0"},
    "routes": ["10.244.9.0/24 dev cni0 proto kernel"],
}
HALF_A_GIB = "/ ext4 rw 2 2 268435456"
RHEL_10 = {"package_manager": "dnf", "kernel": "6.12.0-55.el10", "modules": "few", "sources": "yes"}


def folders(**mounts):
    return {"folders": "\n".join(f"/var/lib/{name} {mount}" for name, mount in mounts.items())}


@pytest.fixture
def make(tmp_path):
    return partial(write_cluster, tmp_path)


def connected(cluster, **changes):
    """A runtime of healthy fresh hosts, but for the facts and probes given by host name."""
    runtime = cluster.runtime_builder().offline()
    for host in cluster.hosts:
        own = dict(changes.get(host.name, {}))
        facts = Facts(
            addresses={"127.0.0.1/8": "lo", f"{host.address}/24": "eth0"},
            routes=["default via 192.0.2.254 dev eth0", "192.0.2.0/24 dev eth0"],
            cgroup_controllers=frozenset(["cpu", "cpuset", "memory", "pids"]),
            machine_ids=[host.name],
            probes={key: own.pop(key, usual) for key, usual in PROBES.items()},
        )
        reply = kubexm.Reply(0, own.pop("says", ""), "")
        runner = SimpleNamespace(attempt=lambda *_, reply=reply: reply)
        runtime.connected[host.name] = kubexm.HostRuntime(host, None, replace(facts, **own), runner)
    return runtime


def findings(cluster, bundle=None, **changes):
    runtime = connected(cluster, **changes)
    model = kubexm.make_model(cluster, kubexm.read_states(runtime), bundle)
    return kubexm.preflight(runtime.with_config(kubexm.Installation(model)))


def listening(port):
    return f"0: 00000000:{port:04X} 00000000:0000 0A 00000000:00000000"


@pytest.mark.parametrize(
    ("spec", "facts", "check", "said", "fatal"),
    [
        ({}, {"cpus": 1}, "cpu", "has 1 CPU", True),
        ({}, {"memory_mb": 1699}, "memory", "1699 MiB", True),
        (
            {},
            folders(etcd="/mnt ext4 rw 100 100 4096"),
            "disk",
            "/mnt has 0 MiB free, for /var/lib/etcd",
            True,
        ),
        ({}, folders(etcd=HALF_A_GIB, kubelet=HALF_A_GIB), "disk", "/ has", True),
        (
            {},
            {"folders": "/opt/cni/bin /opt xfs rw,noexec 99 99 99999999"},
            "mounts",
            "noexec",
            True,
        ),
        (
            {},
            {"folders": "/usr/local/bin /usr xfs ro 99 99 99999999"},
            "mounts",
            "/usr, which",
            True,
        ),
        (
            {},
            {"iptables": "*filter\n-A FORWARD -j REJECT\nCOMMIT"},
            "forwarding",
            "-j REJECT",
            True,
        ),
        ({}, {"sysctls": "/etc/sysctl.conf:7:x=0"}, "forwarding", "/etc/sysctl.conf:7", False),
        ({}, {"services": "nm-cloud-setup"}, "forwarding", "nm-cloud-setup", True),
        ({}, {"services": "fapolicyd"}, "fapolicyd", "denies", True),
        ({}, {"drop-ins": f"{DROP_IN}:1"}, "units", f"{DROP_IN} replaces", True),
        ({}, {"drop-ins": f"{DROP_IN}:0"}, "units", f"{DROP_IN} will apply", False),
        ({}, {"resolvers": "nameserver 10.96.0.2"}, "ranges", "DNS server 10.96.0.2", True),
        ({}, STALE_BRIDGE, "foreign", "the link cni0, with 10.244.9.1/24", True),
        ({}, {"routes": ["blackhole 10.244.3.0/24"]}, "ranges", "blackhole", True),
        ({}, RHEL_10, "programs", "kernel-modules-extra-6.12.0-55.el10", False),
        ({"kubernetes": {"version": "v1.33.4"}}, {"kernel": "4.18.0-553"}, "kernel", "4.18", False),
        ({}, {"systemd": False}, "systemd", "does not run", True),
        ({}, {"cgroup_controllers": {"cpu", "cpuset", "pids"}}, "cgroups", "memory", True),
        ({"kubernetes": {"version": "v1.35.0"}}, {"cgroup_version": 1}, "cgroups", "v1", True),
        ({}, {"programs": ""}, "programs", "iptables", True),
        ({}, {"programs": "", "sources": "yes"}, "programs", "iptables", False),
        (SKIPS, {"programs": "", "sources": "yes"}, "programs", "iptables", True),
        (SKIPS, {"swap": "/swapfile file 1 0 -2"}, "swap", "swap on", True),
        (SKIPS, {"forwarding": "0"}, "forwarding", "does not forward", True),
        ({}, {"selinux": "1"}, "programs", "lacks container-selinux", True),
        ({}, {"clock_offset": -31}, "clock", "-31 s", True),
        ({}, {"machine_ids": ["b", "a"]}, "clones", "as a", True),
        ({}, {"addresses": {"192.0.2.99/24": "eth0"}}, "address", "not have 192.0.2.2", True),
        (
            {"network": {"bridge": {"mode": "routed"}}},
            {"addresses": {"192.0.2.2/31": "eth0"}},
            "subnet",
            "192.0.2.2/31",
            True,
        ),
        ({}, {"names": "192.0.2.9 api.kubexm.internal"}, "address", "/etc/hosts", True),
        ({}, {"routes": ["10.96.4.0/24 via 192.0.2.9 "]}, "ranges", "10.96.0.0/16", True),
        ({}, {"listening": listening(2380)}, "ports", "2380", True),
        ({}, {"foreign": "docker.service"}, "foreign", "docker.service", True),
        ({}, {"says": "a:6443"}, "firewall", "cannot connect to a:6443", True),
        ({}, {"says": "none"}, "firewall", "not probed", False),
    ],
)
def test_each_check_and_its_waiver(make, spec, facts, check, said, fatal):
    (found,) = findings(make(**spec), b=facts)
    assert (found.host, found.check, found.fatal) == ("b", check, fatal)
    assert said in found.problem
    waived = findings(make(**spec, preflight={"skip": [check]}), b=facts)
    assert [each.fatal for each in waived] == ([] if check == "firewall" else [False])
    assert findings(make(**spec, **{"global": {"skipPreflight": True}}), b=facts) == []


def test_the_paths_that_are_probed_are_those_with_a_new_end(make):
    def paths(cluster, states):
        found = kubexm.paths_to_probe(prepare("create", cluster, states))
        return {
            source.name: " ".join(sorted(f"{host.name}:{port}" for host, port in targets))
            for source, targets in found.items()
        }

    two = {"a": "master", "w": "worker"}
    assert paths(make(two), {}) == {"a": "w:10250", "w": "a:6443"}
    assert paths(make(two), running(make(two))) == {}
    assert paths(
        make({**two, "b": "master"}, preflight={"skip": ["redundancy"]}), running(make(two))
    ) == {
        "a": "b:10250 b:2379 b:2380 b:6443",
        "b": "a:10250 a:2379 a:2380 a:6443 w:10250",
        "w": "b:6443",
    }


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"w": {"cpus": 1, "memory_mb": 900, "listening": listening(2380)}},
        {"b": {"swap": "/swapfile", "forwarding": "0"}},
        {"b": {"addresses": {"192.0.2.2/32": "eth0"}}},
        {"b": {"kernel": "4.18.0-553", "modules": "few"}},
        {"b": {"services": "fapolicyd firewalld", "fapolicyd": "allows"}},
        {"b": {"sysctls": "/etc/sysctl.d/z-cis.conf:1:net.ipv4.ip_forward=0"}},
        {"b": folders(etcd="/var xfs rw,noexec 99 99 99999999")},
        {"w": {"drop-ins": "/etc/systemd/system/etcd.service.d/a.conf:1"}},
        {"b": {"routes": ["10.0.0.0/8 via 192.0.2.9 dev eth0"]}},
        {name: {"clock_offset": 9000} for name in ROLES},
        {"a": {"record": FORMAT_1, "foreign": "etcd.service", "listening": listening(6443)}},
    ],
)
def test_what_is_no_problem(make, changes):
    assert findings(make(), **changes) == []


def test_cgroup_v1_serves_until_1_35_and_then_if_the_file_says_so(make):
    allowed = {"version": "v1.37.0", "kubeletConfiguration": {"failCgroupV1": False}}
    for kubernetes in ({"version": "v1.34.3"}, allowed):
        assert findings(make(kubernetes=kubernetes), b={"cgroup_version": 1}) == []


def test_what_stops_a_new_host_only_warns_of_one_that_serves(make):
    broken = {
        "iptables": "*filter\n-A FORWARD -j DROP\nCOMMIT",
        "folders": "/usr/local/bin /usr xfs ro 1 1 1",
        "drop-ins": f"{DROP_IN}:1",
    }
    found = findings(make(), a={"record": FORMAT_1, "marks": "joined", **broken})
    assert [(each.check, each.fatal) for each in found] == [
        ("mounts", False),
        ("forwarding", False),
        ("units", False),
    ]


def test_a_kubelet_flag_that_is_gone_is_refused(make):
    def checks(version):
        cluster = make(kubernetes={"version": version, "kubeletArgs": ["cloud-config=/a"]})
        return {(each.check, each.fatal) for each in findings(cluster)}

    assert (checks("v1.33.4"), checks("v1.34.0")) == (set(), {("versions", True)})


def test_gaps_in_the_bundle(make, tmp_path):
    programs = ["kubelet", "kubectl", *kubexm.CONTAINERD_BINARIES, *kubexm.ETCD_BINARIES]
    images = [*kubexm.CONTROL_PLANE_IMAGES, "kube-proxy", "pause", "coredns"]
    files = {
        **FILES,
        **{f"amd64/bin/{name}": b"" for name in programs if name != "etcdutl"},
        **{f"amd64/cni/{name}": b"" for name in kubexm.BRIDGE_PLUGINS},
        "amd64/images/all.tar": image(*(f"registry.k8s.io/{name}:v1.34.3" for name in images)),
    }
    found = findings(
        make(), kubexm.Bundle(write_folder(tmp_path / "b", files)), c={"arch": "arm64"}
    )
    assert [(each.host, each.problem[len("the bundle lacks ") :]) for each in found] == [
        ("a", "amd64/bin/etcdutl"),
        ("b", "amd64/bin/etcdutl"),
        ("c", "the folder arm64"),
        ("w", "the image docker.io/library/haproxy:3.2.19-alpine for amd64"),
    ]
    assert "a, b" in kubexm.findings_table(found)


def test_the_host_record_of_format_1_is_read_and_written_in_todays(make):
    cluster = make()
    states = kubexm.read_states(connected(cluster, a={"record": FORMAT_1, "marks": "joined"}))
    model = kubexm.make_model(cluster, states)
    assert (model.id, model.version, model.initialized) == ("0123456789abcdef", "v1.33.4", True)
    install = kubexm.Installation(replace(model, images={"pause": model.images["pause"]}))
    assert install.record_of(cluster.hosts[0]).to_json() == {
        **json.loads(FORMAT_1),
        **AS_WRITTEN,
        "networkPolicy": "none",
    }


def test_each_mark_becomes_its_field():
    upgrading = {**json.loads(FORMAT_1), "upgradingFrom": {"version": "v1.32.3", "images": {}}}
    marks = (
        "joined founder etcd-ca etcd-member haproxy deleting restoring unsettled vxlan approver "
        "containerd-drop-ins changing-keys stopped unproved in-maintenance kube-vip labels-pods "
        "policy-rules rotating moving kubexm-backup lacks-age"
    )
    probes = {**PROBES, "record": json.dumps(upgrading), "marks": marks, "serving": "ok"}
    probes.update(endpoint="127.0.0.1 api.kubexm.internal", etcd="lost", keys="kubexm-0001-0a")
    probes["path flags"] = "client-ca-file=/etc/kubernetes/pki/ca.crt"
    probes.update({"api port": "8443", "fellows": "https://192.0.2.2:2379", "daemons": "format 1"})
    probes["authorities"] = "==> /etc/kubernetes/pki/ca.crt\nthe CA"
    state = HostState.read("a", probes)
    assert all(
        vars(state)[name]
        for name in vars(state).keys() - {"damage", "subnet", "kernel", "has_selinux"}
    )
    assert state.unfinished == {"delete", "restore", "upgrade", "rotation", "move"}
    assert (state.daemons.format, state.failed_units) == ("1", ["kubexm-backup"])
    assert (state.record.running.version, state.record.to_json()) == (
        "v1.32.3",
        {**upgrading, **AS_WRITTEN, "networkPolicy": ""},
    )
    assert HostState.read("a", {**probes, "record": ""}) == HostState()
    with pytest.raises(FrozenInstanceError):
        state.joined = False


def holding(*authorities):
    return f"==> {kubexm.CLUSTER_CA}\n" + "".join(map(certificate, authorities)).strip()


@pytest.mark.parametrize("held", [["ca 1"], ["ca 1", "ca 2"], ["ca 2", "ca 1"]])
def test_hosts_in_the_middle_of_a_rotation_are_of_one_cluster(make, held):
    a, b = ({"record": FORMAT_1, "authorities": holding(*each)} for each in (["ca 1"], held))
    states = kubexm.read_states(connected(make(), a=a, b=b))
    assert states["b"].authorities == {kubexm.CLUSTER_CA: "".join(map(certificate, held))}


@pytest.mark.parametrize(
    ("probes", "said"),
    [
        ({"record": FORMAT_1.replace('"demo"', '"other"')}, "b belongs to the cluster other"),
        ({"record": FORMAT_1.replace("0123", "ffff")}, "different clusters: a; b"),
        ({"record": FORMAT_1, "authorities": holding("ca 2")}, "different clusters"),
        ({"record": '{"format": 4}'}, "newer kubexm"),
        ({"record": "{", "authorities": holding("ca 2")}, "different clusters"),
    ],
)
def test_hosts_that_are_not_this_clusters(make, probes, said):
    ours = {"record": FORMAT_1, "authorities": holding("ca 1")}
    with pytest.raises(KubexmError, match=said):
        kubexm.read_states(connected(make(), a=ours, b=probes))


@pytest.mark.parametrize("record", ["{", FORMAT_1[:50], '{"format": 1}', "[1]", "[" * 99999])
def test_a_damaged_record_fails_only_its_own_host(make, record):
    runtime = connected(make(), a={"record": FORMAT_1}, b={"record": record}, w={"record": record})
    states = kubexm.set_aside_damaged(runtime, kubexm.read_states(runtime), "w".__eq__)
    assert (list(states), list(runtime.failures)) == (["a", "c", "w"], ["b"])
    assert "is damaged. `remove-node b` cleans the host" in str(runtime.failures["b"])
    assert names(kubexm.recorded_hosts(prepare("delete", make(), states).model)) == ["a", "w"]
    assert [(each.host, each.check) for each in findings(make(), w={"record": record})] == [
        ("w", "record")
    ]


@pytest.mark.parametrize(
    ("fields", "down", "primary"),
    [
        ({}, "", "a"),
        ({}, "a", "b"),
        ({"a": {"api_ready": False}, "b": UNJOINED}, "", "c"),
        ({"a": UNJOINED, "b": WITH_CA, "c": UNJOINED}, "", "b"),
        ({"a": WITH_CA, "b": WITH_CA, "c": {**UNJOINED, "began_init": True}}, "", "c"),
    ],
)
def test_the_primary_is_chosen_by_evidence(make, fields, down, primary):
    cluster = make(dict(reversed(list(ROLES.items()))))
    install = prepare("delete", cluster, running(cluster, **fields), down=down)
    assert install.model.primary.name == primary


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"network": {"kubePodsCIDR": "10.9.0.0/16"}}, "is 10.244.0.0/16 in the cluster"),
        ({"network": {"plugin": "calico"}}, "cannot become calico"),
        ({"etcd": {"type": "kubeadm"}}, "spec.etcd.type is kubexm"),
        ({"roles": {**ROLES, "c": "worker"}}, "c cannot give up the role control-plane"),
        ({"roles": {**ROLES, "w": "master"}}, "w is a worker, and cannot become a control plane"),
        ({"roles": {"b": "master", "a": "master"}}, r"a \(192.0.2.2\) joined as a \(192.0.2.1\)"),
    ],
)
def test_changes_that_cannot_be_made(make, change, said):
    with pytest.raises(InputError, match=said):
        prepare("create", make(**change), running(make()))


def test_changes_that_can(make):
    states = running(make(network={"plugin": "none"}))
    cluster = make({**ROLES, "a": ["master", "worker"], "new": "worker"}, kubernetes={"maxPods": 9})
    changes = prepare("create", cluster, states, down="c").changes
    assert (changes.init, names(changes.join), changes.new_etcd_members) == ([], ["new"], [])


def test_only_the_nodes_whose_endpoint_moves_roll(make):
    cluster = make({**ROLES, "x": "worker", "new": "worker"})
    before = make({**ROLES, "x": "worker"})
    states = with_records(before, running(before))
    moved = {f"kubelet{kubexm.ENDPOINT_FILE}": "644 other", kubexm.ENDPOINT_FILE: "644 other"}
    records = states["w"].daemons
    records = replace(records, signatures={**records.signatures, **moved})
    states["w"] = replace(states["w"], daemons=records, endpoint_address="192.0.2.1")
    nodes = planned("create", cluster, states).values()
    rolling = {
        n.step.name: names(n.hosts) for n in nodes if n.rolling and n.task == "update-kubelets"
    }
    assert list(rolling.items()) == [
        ("check the new path to the API", ["w"]),
        ("update kubelet", ["w"]),
    ]


@pytest.mark.parametrize(
    ("command", "fields", "options", "said"),
    [
        ("create", {}, {"version": "v1.34.3"}, "`upgrade` changes its version"),
        ("create", {"w": {"unfinished": {"delete"}}}, {}, "w: an earlier delete is unfinished"),
        ("create", {"a": {"unfinished": {"restore"}}}, {}, "run restore again"),
        ("create", dict.fromkeys("abc", UNJOINED), {}, "no control plane in the file runs"),
        ("upgrade", {}, {"version": "v1.35.0"}, "upgrade to v1.34 first"),
        ("upgrade", {}, {"version": "v1.33.3"}, "older than the cluster's v1.33.4"),
        ("upgrade", {"w": UNJOINED}, {"version": "v1.34.3"}, "w has not joined"),
        ("remove-node", {}, {"node": "a", "down": "bc"}, "a is the last working host"),
        ("backup", dict.fromkeys(ROLES, UNJOINED), {}, "`create` makes one"),
        ("certs renew", dict.fromkeys(ROLES, UNJOINED), {}, "`create` makes one"),
    ],
)
def test_refusals(make, command, fields, options, said):
    with pytest.raises(InputError, match=said):
        prepare(command, make(), running(make(), **fields), **options)


def test_hosts_that_a_command_cannot_do_without(make):
    cluster = make()
    assert names(prepare("create", cluster, {}, down="w").changes.init) == ["a"]
    for command, states, down in [
        ("create", {}, "c"),  # it may hold a cluster already
        ("upgrade", running(cluster), "w"),
        ("restore", running(cluster), "b"),
    ]:
        with pytest.raises(InitializationError, match=f"{down}: no answer"):
            prepare(command, cluster, states, down=down)


def test_an_unfinished_upgrade_allows_only_its_own_end(make):
    states = running(make())
    record, newer = states["a"].record, kubexm.Installed("v1.34.3", {})
    record = replace(record, installed=newer, upgrading_from=record.installed)
    states["a"] = replace(states["a"], record=record, unfinished={"upgrade"})
    assert prepare("upgrade", make(), states, "v1.34.3").model.version == "v1.34.3"
    with pytest.raises(InputError, match="run upgrade again"):
        prepare("create", make(), states, "v1.34.3")


def test_removal_plans_without_the_node_and_without_newcomers(make):
    install = prepare("remove-node", make({**ROLES, "new": "worker"}), running(make()), node="a")
    assert (names(install.spec.hosts), install.model.primary.name) == (["b", "c", "w"], "b")


@pytest.mark.parametrize("typed", ["renamed", "c"])
def test_a_renamed_host_is_removed_by_its_record(make, typed):
    states = running(make())
    states["renamed"] = states.pop("c")
    cluster = make({"a": "master", "b": "master", "renamed": "master", "w": "worker"})
    cluster.hosts[2].address = "192.0.2.99"
    install = prepare("remove-node", cluster, states, node=typed)
    assert (install.changes.remove, install.changes.leaving.name) == ("c", "renamed")
    assert names(install.spec.hosts) == ["a", "b", "w"]
    unstarted = [kubexm.Member(n, "", f"https://192.0.2.{n}:2380", "", True) for n in ("99", "3")]
    assert kubexm.Removal(install)._member_among(unstarted).id == "3"


def test_a_host_that_was_replaced_is_not_taken_for_its_replacement(make):
    states = running(make())
    states["old"] = states["c"]
    install = prepare("remove-node", make({**ROLES, "old": "master"}), states, node="old")
    assert (install.changes.remove, install.changes.remove_address) == ("old", "192.0.2.5")


def test_the_last_control_plane_with_a_damaged_record_is_told_the_way(make):
    with pytest.raises(InputError, match=r"^damaged$"):
        prepare("remove-node", make({"a": "master"}), {"a": HostState(damage="damaged")}, node="a")


@pytest.mark.parametrize(("entry", "refused"), [("old", False), ("member", True), ("ol", True)])
def test_a_data_folder_may_hold_snapshots_and_nothing_else(make, entry, refused):
    cluster = make(etcd={"backupDir": "/var/lib/etcd/old/snapshots"})
    assert bool(findings(cluster, b={"foreign": f"/var/lib/etcd/{entry}"})) is refused


@pytest.mark.parametrize("command", ["upgrade", "certs renew"])
def test_a_role_that_create_has_yet_to_apply_is_refused(make, command):
    cluster = make({"a": ["master", "etcd"], "w": ["worker", "etcd"]})
    with pytest.raises(InputError, match=r"^w .*run `create` first"):
        prepare(command, cluster, running(make({"a": "master", "w": "worker"})))


def test_a_restore_says_what_it_intends_and_leaves_the_states_as_reported(make):
    cluster, states = make({**ROLES, "new": "worker"}), running(make())
    install = prepare("restore", cluster, states)
    assert names(install.changes.init) == names(install.changes.new_etcd_members) == list("abc")
    assert (names(install.changes.join), names(install.serving_nodes())) == (["new"], ["w"])
    assert install.model.states == {**states, "new": HostState()}


def test_a_backup_must_be_of_this_cluster(make):
    record = kubexm.HostRecord.from_json(json.loads(FORMAT_1))
    keys = {kubexm.CLUSTER_CA: certificate("ca 0")}
    backup = kubexm.Backup("backup.tar", record, keys, SimpleNamespace(find_all=lambda _: set()))
    assert prepare("restore", make(), {}, backup=backup).model.id == "0123456789abcdef"
    with pytest.raises(InputError, match="a backup of another cluster"):
        prepare("restore", make(), running(make()), backup=backup)
    with pytest.raises(InputError, match=r"is of v1.33.4, not v1.34.3"):
        prepare("restore", make(), {}, "v1.34.3", backup=backup)
    with pytest.raises(InputError, match="was bridge in the backup"):
        prepare("restore", make(network={"plugin": "none"}), {}, backup=backup)


def test_only_our_firewall_rules_are_removed():
    saved = """\
*filter
:INPUT ACCEPT [0:0]
:MINE - [0:0]
-A INPUT -m comment --comment "not KUBE-SERVICES" -j MINE
COMMIT
*nat
:PREROUTING ACCEPT [0:0]
:DOCKER - [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-SVC-A - [0:0]
-A PREROUTING -m comment --comment "service portals" -j KUBE-SERVICES
-A PREROUTING -j DOCKER
-A KUBE-SERVICES -j KUBE-SVC-A
COMMIT
"""
    assert kubexm.rule_removals(saved, kubexm._OUR_CHAINS).splitlines() == [
        "*nat",
        '-D PREROUTING -m comment --comment "service portals" -j KUBE-SERVICES',
        *("-F KUBE-SERVICES", "-F KUBE-SVC-A", "-X KUBE-SERVICES", "-X KUBE-SVC-A"),
        "COMMIT",
    ]


def test_etcd_moves_up_one_minor_from_a_late_patch():
    assert kubexm.etcd_step_problem((3, 5, 9), (3, 5, 30)) == ""
    assert kubexm.etcd_step_problem((3, 5, 32), (3, 6, 5)) == ""
    for old, new in [((3, 5, 31), (3, 6, 5)), ((3, 5, 33), (3, 7, 0)), ((3, 6, 11), (3, 5, 33))]:
        assert "etcd cannot go from" in kubexm.etcd_step_problem(old, new)


@pytest.mark.parametrize(("command", "version"), [("upgrade", "v1.34.3"), ("create", "v1.33.4")])
def test_stacked_etcd_reaches_a_late_patch_first(make, command, version):
    cluster = make(etcd={"type": "kubeadm"}, artifacts={"versions": {"etcd-image": "3.6.5-0"}})

    def running_etcd(tag):
        installed = kubexm.Installed("v1.33.4", {"etcd": f"example.com/etcd:{tag}"})
        return {
            name: replace(state, record=replace(state.record, installed=installed))
            for name, state in running(cluster).items()
        }

    def attempt(tag):
        runtime, states = cluster.runtime_builder().offline(), running_etcd(tag)
        model = kubexm.make_model(cluster, states, None, version)
        model = replace(model, images=kubexm.upstream_images(cluster, version))
        kind = next(each for each in kubexm.OPERATIONS if each.name == command)
        return kubexm.prepare_operation(kind(cluster, kubexm.OperationOptions()), model, runtime)

    if command == "create":  # which replaces no image at all
        for tag in ("3.5.32-0", "3.5.21-0"):
            with pytest.raises(InputError, match=f"runs etcd {tag}, and the bundle has 3.6.5-0"):
                attempt(tag)
        return
    assert attempt("3.5.32-0").config.model.images["etcd"].endswith(":3.6.5-0")
    with pytest.raises(InputError, match=r"from 3.5.21 to 3.6.5.*3.5.32.*etcd-image"):
        attempt("3.5.21-0")
