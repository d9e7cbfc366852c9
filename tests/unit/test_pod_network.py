"""The bridge network's modes, scripts and faults. Calico and flannel are in test_manifests.py."""

import ipaddress
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import kubexm as k
from kubexm import Facts, HostState, Node
from support.planning import write_cluster

ETH0 = Facts(addresses={"192.0.2.1/24": "eth0"}, probes={"mtu": "/sys/class/net/eth0/mtu:9000"})
OWN = Node("a", "192.0.2.1", "10.244.0.0/24")
VXLAN = {"bridge": {"mode": "vxlan"}}


@pytest.fixture
def bridge(tmp_path):
    def bridge(network=None, **states):
        cluster = write_cluster(tmp_path, {"a": "master", "w": "worker"}, network=network or {})
        return k.Bridge(k.make_model(cluster, states))

    return bridge


def on(subnet, **more):
    return HostState(subnet=ipaddress.IPv4Network(subnet), **more)


@pytest.mark.parametrize(
    ("network", "states", "mode"),
    [
        ({}, {}, "routed"),
        ({}, {"a": on("192.0.2.0/24"), "w": on("192.0.2.0/24")}, "routed"),
        ({}, {"a": on("192.0.2.0/31")}, "vxlan"),  # though the other host is down
        ({}, {"a": on("192.0.2.0/24"), "w": on("192.0.2.2/32")}, "vxlan"),
        ({}, {"a": on("192.0.2.0/31", bridge_mode="routed"), "w": on("192.0.2.2/31")}, "routed"),
        ({}, {"a": on("192.0.2.0/24", bridge_mode="vxlan"), "w": on("192.0.2.0/24")}, "vxlan"),
        (VXLAN, {"a": on("192.0.2.0/24", bridge_mode="routed")}, "vxlan"),
        ({"bridge": {"mode": "routed"}}, {"a": on("192.0.2.0/24", bridge_mode="vxlan")}, "routed"),
    ],
)
def test_the_mode_is_the_files_then_the_clusters_then_the_subnets(bridge, network, states, mode):
    assert bridge(network, **states).mode == mode


@pytest.mark.parametrize(("network", "mtu"), [({}, 9000), (VXLAN, 8950)])
def test_the_bridge_takes_its_nodes_range_and_its_links_mtu(bridge, network, mtu):
    component = bridge(network)
    conflist = component.conflist(component.spec.hosts[0], ETH0, "10.244.7.0/24")
    plugin = json.loads(conflist)["plugins"][0]
    assert (plugin["mtu"], plugin["ipam"]["ranges"]) == (mtu, [[{"subnet": "10.244.7.0/24"}]])


def test_routes_lead_only_to_nodes_with_an_address_and_a_range(bridge):
    peers = [
        Node("z", "192.0.2.9", "10.244.9.0/24"),
        Node("y", "192.0.2.8", "10.244.8.0/24"),
        Node("waiting", "192.0.2.7"),
        Node("odd", "$(x)", "10.244.6.0/24"),
    ]
    assert bridge().routes(peers) == "10.244.8.0/24 via 192.0.2.8\n10.244.9.0/24 via 192.0.2.9"


def test_the_script_of_an_earlier_release_gives_way_to_one_with_the_same_routes(bridge):
    released = (Path(__file__).parents[1] / "data/routes-1").read_text()
    pairs = released.split("wanted='")[1].split("'")[0].splitlines()
    peers = [Node(f"n{n}", pair.split()[2], pair.split()[0]) for n, pair in enumerate(pairs)]
    component = bridge(a=HostState(bridge_mode="routed"))
    snapshot = k.ApiSnapshot({node.name: node for node in [OWN, *peers]})
    component.api = SimpleNamespace(snapshot=lambda _: snapshot, node=lambda _: OWN)
    runner = SimpleNamespace(read=lambda _: released)
    c = SimpleNamespace(host=component.spec.hosts[0], facts=ETH0, runner=runner)
    written = component.routes_steps(leaving="")[0].content(c)
    assert written != released and pairs and all(pair in written for pair in pairs)


def in_new_namespace(script):
    """With a link for 172.16.0.0/16, and the iptables of a host left out."""
    prepare = """mount -t sysfs sysfs /sys; iptables() { :; }
        ip link add eth0 type veth peer name far; ip address add 172.16.0.1/16 dev eth0
        ip link set eth0 up; ip link set far up; ip route add 10.9.0.0/24 via 172.16.9.9\n"""
    argv, path = ["unshare", "-mn", "sh", "-e"], f"/usr/sbin:{os.environ['PATH']}"
    return subprocess.check_output(argv, input=prepare + script, text=True, env={"PATH": path})


@pytest.mark.lab
def test_the_script_follows_5000_nodes_through_both_modes(bridge):
    own = Node("a", "172.16.0.1", "10.128.0.0/24")
    peers = [
        Node(f"n{n}", f"172.16.{n // 250 + 1}.{n % 250 + 1}", f"10.{129 + n // 256}.{n % 256}.0/24")
        for n in range(5000)
    ]
    count = """echo $(ip route show proto 107 | wc -l) $(ip route | grep -c vxlan) \\
        $(ip neigh show nud permanent | wc -l) $(bridge fdb | grep -c dst) $(ip route | wc -l)"""
    stages = [({}, peers), (VXLAN, peers), (VXLAN, peers[:3]), (VXLAN, []), ({}, peers[:2])]
    scripts = [bridge(network).routes_script(own, 1450, nodes) for network, nodes in stages]
    printed = in_new_namespace("".join(f"(\n{script}\n)\n{count}\n" for script in scripts))
    assert printed.splitlines() == [
        "5000 0 0 0 5002",
        "5000 5000 5000 5000 5002",
        "3 3 3 3 5",
        "0 0 0 0 2",
        "2 0 0 0 4",
    ]


@pytest.mark.parametrize(
    ("routes", "is_needed"),
    [([], False), (["192.0.2.0/24 dev eth0"], True), (["default via 192.0.2.9 dev eth0"], False)],
)
def test_services_get_a_route_where_there_is_no_default(bridge, routes, is_needed):
    assert k.ServiceRoute(bridge().model).is_needed(Facts(routes=routes)) == is_needed


def test_calicos_own_builds_of_the_plugins_are_not_drift(bridge):
    files = {f"amd64/cni/{name}": name for name in k.BRIDGE_PLUGINS}
    model = SimpleNamespace(spec=bridge().spec, bundle=SimpleNamespace(folder=lambda _: files))

    def uploaded(kind, present):
        runner = SimpleNamespace(attempt=lambda _: k.Reply(0, present, ""))
        return sorted(kind(model).plugins(SimpleNamespace(runner=runner, facts=ETH0)).values())

    assert uploaded(k.Calico, "") == uploaded(k.Flannel, "portmap") == sorted(k.BRIDGE_PLUGINS)
    assert uploaded(k.Calico, "bridge portmap loopback") == ["bridge", "host-local"]
