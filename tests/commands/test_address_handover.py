"""kube-vip gives up the cluster's address before its host's API server stops."""

import pytest
from test_converging import Sandbox

import kubexm as k
from support.hosts import NEXT_VERSION, SHAPES, Site, merged
from support.hosts_state import API_SERVER
from support.planning import prepare, write_cluster

VIP = {"controlPlaneEndpoint": {"internalLoadbalancer": "kube-vip", "address": "192.0.2.100"}}
NEW_FLAG = {"kubernetes": {"apiserverArgs": {"event-ttl": "2h"}}}


def interruptions(run):
    """List the hosts whose API server was stopped or replaced, and whether kube-vip had left.

    It may win the address back, so only what it did in the same step counts. Or it has ended.
    """
    found, left, ended = [], set(), set()
    serving = {host for host, daemon in run.serving if daemon == API_SERVER}
    for event in run.events:
        if event.kind == "leave":
            left.add((event.host, event.job.id))
        elif event.what == "kube-vip":
            (ended.add if event.kind == "stop" else ended.discard)(event.host)
        elif event.what == API_SERVER:
            if event.host in serving:
                has_left = event.host in ended or (event.host, event.job.id) in left
                found.append((event.host, has_left))
            (serving.add if event.kind == "start" else serving.discard)(event.host)
    return found


@pytest.mark.parametrize("shape", ["three, kubexm", "three, kubeadm"])
@pytest.mark.parametrize(
    ("command", "change", "hosts"),
    [
        ("create", NEW_FLAG, "abc"),
        ("create", {"security": {"encryptSecrets": False}}, "abc"),
        ("upgrade", {}, "abc"),
        ("certs renew", {}, "abc"),
        ("secrets rotate-key", {}, "abc"),
        ("remove-node c", {}, "c"),
        ("stop --limit b", {}, "b"),
    ],
)
def test_the_address_moves_before_each_api_server_stops(tmp_path, shape, command, change, hosts):
    spec = merged(SHAPES[shape], {**VIP, "security": {"encryptSecrets": True}})
    site = Site.built(tmp_path, spec)
    site.edit(change)
    if command == "upgrade":
        site.version = NEXT_VERSION
    if command == "remove-node c" and shape == "three, kubexm":
        hosts = "abc"  # the other API servers lose a member from their list
    assert set(interruptions(site.do(command))) == {(host, True) for host in hosts}


def test_so_it_does_for_a_stacked_etcd_without_which_the_api_server_fails(tmp_path):
    site = Site.built(tmp_path, merged(SHAPES["three, kubeadm"], VIP))
    site.edit({"etcd": {"extraArgs": {"snapshot-count": "5000"}}})
    events = [e for e in site.do("create").events if e.kind == "leave" or e.what == "etcd"]
    for host in "abc":
        assert [each.kind for each in events if each.host == host] == ["leave", "start"]


def test_and_before_a_new_kubelet_which_replaces_both(tmp_path):
    site = Site.built(tmp_path, merged(SHAPES["three, kubexm"], VIP))
    site.version = NEXT_VERSION
    events = [e for e in site.do("upgrade").events if e.job and "upgrade-nodes" in e.job.id]
    for host in "abc":
        own = [e for e in events if e.host == host and (e.kind == "leave" or e.what == "kubelet")]
        assert own[0].kind == "leave" and "start" in [each.kind for each in own]


def test_and_before_a_reboot_and_the_timers_renewal(tmp_path):
    install = prepare("create", write_cluster(tmp_path, **VIP), {})
    plane, host = install.control_plane, install.spec.hosts[0]
    leave = plane.leave_script(host)
    assert "address show to 192.0.2.100" in leave
    for script in (plane.stop_pods_script(host, k.CONTROL_PLANE_PODS), plane.renew_script(host)):
        assert script.index(leave) < script.index("$(container_of $pod-a)")


@pytest.mark.parametrize(("shape", "change"), [("one, kubexm", VIP), ("three, kubexm", {})])
def test_with_nobody_to_take_it_nothing_is_handed_over(tmp_path, shape, change):
    site = Site.built(tmp_path, merged(SHAPES[shape], change))
    site.edit(NEW_FLAG)
    run = site.do("create")
    assert run.having("start", API_SERVER) and not run.having("leave")


@pytest.mark.parametrize(("wins", "signals"), [(0, 0), (1, 1), (2, 2), (9, 3)])
@pytest.mark.parametrize(
    ("address", "lease", "lease_after"),
    [
        ("echo '2: eth0 inet 192.0.2.100/32'", "printf a", "printf b"),
        ("echo '2: eth0 inet 192.0.2.100/32'", "exit 1", "exit 1"),  # its API server is down
        (":", "printf a", "printf b"),  # kube-vip is restarting
        (":", ":", "printf b"),  # and has given up the lease, which nobody has taken yet
    ],
)
def test_only_the_holder_is_ended_and_again_if_it_wins_again(
    tmp_path, wins, signals, address, lease, lease_after
):
    install = prepare("create", write_cluster(tmp_path, **VIP), {})
    host = Sandbox(tmp_path / "host")
    has_lost = f'[ "$(wc -l <"$ROOT/calls")" -ge {wins} ]'
    programs = {
        "ip": f"{has_lost} || {address}",
        "kubectl": f"if {has_lost}; then {lease_after}; else {lease}; fi",
        "runc": 'shift 2; echo "$*" >>"$ROOT/calls"',
        "sleep": ":",
    }
    for name, text in programs.items():
        host.write(f"/stand-ins/{name}", f"#!/bin/sh\n{text}\n", 0o755)
    host.write("/calls", "")
    host.write(
        "/run/containerd/io.containerd.runtime.v2.task/k8s.io/1f/config.json",
        '"io.kubernetes.cri.sandbox-name":"kube-vip-a",'
        '"io.kubernetes.cri.container-type":"container"',
    )
    leave = install.control_plane.leave_script(install.spec.hosts[0])
    assert host.run(k.with_pod_functions(leave), 60).status == 0
    assert host.path("/calls").read_text() == "kill 1f TERM\n" * signals
