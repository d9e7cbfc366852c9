"""--limit: the hosts that it names, and what a limited `create` does to the others."""

from pathlib import Path

import pytest
import test_signatures
from test_preflight import connected

import kubexm
from kubexm import InputError
from support.planning import ROLES, names, placed, planned, running, write_cluster

run = test_signatures.run

WORKERS = {"w": "worker", "x": "worker"}


@pytest.fixture
def fleet(tmp_path):
    roles = {"m1": "master", "m2": ["master", "worker"], "m3": "master"}
    roles.update(dict.fromkeys(["n1", "n2", "n3", "p09", "p10"], "worker"))
    return write_cluster(tmp_path, roles, roleGroups={"gpu": ["n[2:3]"]})


@pytest.mark.parametrize(
    ("limit", "hosts"),
    [
        ("n1", "n1"),
        ("n1, m2 ,n1", "m2 n1"),
        ("n[1:2]", "n1 n2"),
        ("n[01:02]", "n1 n2"),
        ("p[09:10]", "p09 p10"),
        ("control-plane", "m1 m2 m3"),
        ("master", "m1 m2 m3"),
        ("etcd", "m1 m2 m3"),
        ("worker", "m2 n1 n2 n3 p09 p10"),
        ("gpu,m1", "m1 n2 n3"),
    ],
)
def test_names(fleet, limit, hosts):
    assert sorted(fleet.names_matching(limit)) == hosts.split()


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ("", "no host, role or group ''"),
        ("n1,", "no host, role or group ''"),
        ("n1,n9", "no host, role or group 'n9'"),
        ("n01", "no host, role or group 'n01'"),
        ("n*", r"no host, role or group 'n\*'"),
        ("n[2:4]", "no host, role or group 'n4'"),
        ("n[3:1]", "a range must rise"),
        ("n[1:999999999]", "at most"),
        ("workers", "did you mean .?worker"),
    ],
)
def test_a_name_that_matches_nothing(fleet, limit, said):
    with pytest.raises(InputError, match=said):
        fleet.names_matching(limit)


@pytest.mark.parametrize(
    "command", ["create", "reboot", "stop", "start", "exec true", "support -o s", "images load a"]
)
def test_it_is_exit_2_before_any_connection(run, command):
    write_cluster(Path())
    assert "no host, role or group 'z'" in run(f"{command} -f c.json --limit z", 2)
    assert "no host, role or group ''" in run(f"{command} -f c.json --limit=", 2)


@pytest.fixture
def cluster(tmp_path):
    addons = [{"name": "app", "sources": {"yaml": {"path": ["a.yaml"]}}}]
    network = {"bridge": {"mode": "routed"}}
    spec = {"addons": addons, "network": network, "security": {"profile": "none"}}
    return write_cluster(tmp_path, {**ROLES, **WORKERS}, **spec)


def beyond(nodes, host):
    """The steps on other hosts, but for the proof, which has them as witnesses."""
    return {
        id: hosts for id, hosts in placed(nodes).items() if hosts != host and "prove-" not in id
    }


ON_THE_PRIMARY = dict.fromkeys(
    [
        "configure-kubeadm.write-kubeadm-yaml",
        "configure-kubeadm.validate-kubeadm-s-configuration",
        "upload-config.upload-kubeadm-s-configuration",
        "delete-bootstrap-tokens.delete-the-bootstrap-tokens",
        "save-kubeconfig.save-the-kubeconfig-here",
        "wait-for-dns.wait-for-coredns",
        "back-up-last.take-a-backup",
    ],
    "a",
)
ROUTES = ("write-routes", "write-kubexm-routes-service", "start-kubexm-routes")


def test_a_worker_gets_all_its_steps_and_no_other_is_changed(cluster):
    whole = planned("create", cluster, running(cluster))
    limited = planned("create", cluster, running(cluster), limit="w")
    assert beyond(limited, "w") == ON_THE_PRIMARY

    for_all = {"install-addons", "install-dns", "install-kube-proxy", "wait-for-rollouts"}
    for_all.add("wait-for-addons")
    assert {node.task for node in whole.values()} >= for_all
    assert not {node.task for node in limited.values()} & for_all

    def on_w(nodes):
        own = [node for node in nodes.values() if node.task not in for_all]
        return [node.id for node in own if "w" in names(node.hosts)]

    assert on_w(limited) == on_w(whole)


def test_a_limit_that_names_everything_is_none(cluster):
    limited = planned("create", cluster, running(cluster), limit="master,worker")
    assert placed(limited) == placed(planned("create", cluster, running(cluster)))


def test_a_new_node_gets_a_token_and_routes_and_another_is_left_out(cluster):
    states = {name: each for name, each in running(cluster).items() if name not in WORKERS}
    nodes = planned("create", cluster, states, limit="x")
    assert beyond(nodes, "x") == {
        **ON_THE_PRIMARY,
        "prepare-joins.create-a-bootstrap-token": "a",
        **{f"install-routes.{step}": "a b c x" for step in ROUTES},
    }
    assert any(node.task == "join-nodes" for node in nodes.values())
    assert "w" not in " ".join(placed(nodes).values()).split()


def test_a_node_that_a_killed_run_joined_still_gets_its_routes(cluster):
    nodes = planned("create", cluster, running(cluster, x={"is_unproved": True}), limit="x")
    assert placed(nodes)["install-routes.write-routes"] == "a b c w x"


def test_a_new_cluster_needs_all_its_control_planes(cluster):
    with pytest.raises(InputError, match=r"add b, c to --limit"):
        planned("create", cluster, {}, limit="a,w")
    hosts = " ".join(placed(planned("create", cluster, {}, limit="master,w")).values())
    assert set(hosts.split()) == {"a", "b", "c", "w", kubexm.CONTROL_NODE}


@pytest.mark.parametrize(
    ("state", "said"),
    [({"is_changing_keys": True}, "encryption"), ({"bridge_mode": "vxlan"}, "bridge's mode")],
)
def test_a_change_for_all_hosts_is_refused(cluster, monkeypatch, state, said):
    monkeypatch.setattr(kubexm.Etcd, "members", lambda *_: [])

    def prepare(states):
        create = kubexm.Create(cluster, kubexm.OperationOptions(limit="w"))
        model = kubexm.make_model(cluster, states, None, "v1.33.4")
        kubexm.prepare_operation(create, model, connected(cluster))

    prepare(running(cluster))
    with pytest.raises(InputError, match=f"{said} can change only on all hosts"):
        prepare(running(cluster, b=state))


def test_the_other_commands_keep_to_it(cluster):
    def plan(command, **options):
        return placed(planned(command, cluster, running(cluster), limit="b,x", **options))

    assert plan("exec", words=["true"]) == {"run-command.run-the-command": "b x"}
    assert plan("support", output=Path("s.tar.gz")) == {
        "collect-support.collect-logs-and-files": "b x",
        "collect-support.collect-nodes-and-events": "a",
        "collect-support.write-the-archive": kubexm.CONTROL_NODE,
    }
    assert plan("images load") == {
        "load-images.import-the-images": "b x",
        "prove-images.check-that-tag-and-digest-resolve": "b x",
        "prove-images.remove-the-test-pods": kubexm.CONTROL_NODE,
    }
