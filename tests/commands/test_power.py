"""The plans and refusals of reboot, stop and start."""

import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

import kubexm
from kubexm import InputError, KubexmError
from support.planning import ROLES, placed, planned, prepare, running, write_cluster

STOPPED = {"is_stopped": True, "api_ready": False}
NODES = {**ROLES, "x": "worker"}


@pytest.fixture
def cluster(tmp_path):
    return write_cluster(tmp_path, NODES)


def stopped(cluster, names):
    return running(cluster, **dict.fromkeys(names, STOPPED))


def waits_for_all(nodes, later, earlier):
    """Whether `later` begins on no host until `earlier` has ended on every one."""

    def leads_back(id):
        return id == earlier or any(map(leads_back, nodes[id].parents))

    node = nodes[later]
    return any(map(leads_back, node.dependencies)) or any(
        waits_for_all(nodes, each, earlier) for each in node.host_dependencies
    )


def assert_in_turn(nodes, *ids):
    for earlier, later in zip(ids, ids[1:]):
        assert waits_for_all(nodes, later, earlier), f"{later} may overtake {earlier}"


def reboots(nodes):
    return {
        node.task: (placed(nodes)[id], node.rolling.slots)
        for id, node in nodes.items()
        if id.endswith(".reboot")
    }


# Rebooting.


def test_control_planes_go_singly_and_before_the_workers(cluster):
    nodes = planned("reboot", cluster, running(cluster), max_unavailable=2)
    assert reboots(nodes) == {"reboot-control-planes": ("a b c", 1), "reboot-workers": ("w x", 2)}
    assert_in_turn(
        nodes, "reboot-control-planes.end-maintenance", "reboot-workers.begin-maintenance"
    )
    assert_in_turn(nodes, "reboot-workers.end-maintenance", "finish-reboots.end-the-rollout")
    assert reboots(planned("reboot", cluster, running(cluster)))["reboot-workers"] == ("w x", 1)


@pytest.mark.parametrize("task", ["reboot-control-planes", "reboot-workers"])
def test_a_host_holds_its_slot_from_the_drain_to_the_uncordon(cluster, tmp_path, task):
    (tmp_path / "patch").write_text("true\n")
    nodes = planned("reboot", cluster, running(cluster), script=tmp_path / "patch")
    chain = [node for node in nodes.values() if node.task == task]
    assert [node.id.partition(".")[2] for node in chain] == [
        "begin-maintenance",
        "drain-the-node",
        "upload-the-script",
        "run-the-script",
        "reboot",
        "wait-for-etcd",
        "wait-for-the-control-plane",
        "wait-for-ready",
        "uncordon-the-node",
        "end-maintenance",
    ]
    assert [node.parents for node in chain[1:]] == [[node.id] for node in chain[:-1]]
    assert all(node.rolling is chain[0].rolling and not node.tolerates for node in chain)
    assert chain[0].rolling.halts


def test_hosts_that_were_begun_come_first(cluster):
    begun = {name: {"is_in_maintenance": True} for name in "cx"}
    nodes = planned("reboot", cluster, running(cluster, **begun))
    assert {task: hosts for task, (hosts, _) in reboots(nodes).items()} == {
        "resume-reboots": "c x",
        "reboot-control-planes": "a b",
        "reboot-workers": "w",
    }
    assert_in_turn(
        nodes, "resume-reboots.end-maintenance", "reboot-control-planes.begin-maintenance"
    )


def test_dedicated_etcd_hosts_go_singly_too(tmp_path):
    roles = {"a": "master", **dict.fromkeys("efg", "etcd"), "w": ["worker"]}
    cluster = write_cluster(tmp_path, roles)
    nodes = planned("reboot", cluster, running(cluster), max_unavailable=5)
    assert reboots(nodes) == {"reboot-control-planes": ("a e f g", 1), "reboot-workers": ("w", 5)}


def test_only_named_hosts_that_have_joined_are_rebooted(cluster):
    states = running(cluster)
    del states["x"]
    nodes = planned("reboot", cluster, states, limit="b,worker")
    assert reboots(nodes) == {"reboot-control-planes": ("b", 1), "reboot-workers": ("w", 1)}


def test_a_host_that_is_down_must_be_left_out(cluster):
    with pytest.raises(KubexmError, match="no answer"):
        planned("reboot", cluster, running(cluster), down="x")
    nodes = planned("reboot", cluster, running(cluster), down="x", limit="w")
    assert reboots(nodes) == {"reboot-workers": ("w", 1)}


def test_it_does_not_reboot_the_machine_that_it_runs_on(cluster):
    cluster.hosts[-1] = replace(cluster.hosts[-1], local=True)
    with pytest.raises(InputError, match="kubexm runs on x itself"):
        prepare("reboot", cluster, running(cluster))
    assert reboots(planned("reboot", cluster, running(cluster), limit="w"))


def test_another_script_is_another_rollout(cluster, tmp_path):
    def marker(content):
        (tmp_path / "patch").write_bytes(content)
        install = prepare("reboot", cluster, running(cluster), script=tmp_path / "patch")
        return kubexm.Reboots(install).marker

    assert marker(b"true\n") == marker(b"\xef\xbb\xbftrue\r\n") != marker(b"false\n")


@pytest.mark.parametrize("content", [None, b"", b" \n", b"\x7fELF\0\0", b"\xff\xff\xff"])
def test_a_script_that_is_none(cluster, tmp_path, content):
    if content is not None:
        (tmp_path / "patch").write_bytes(content)
    with pytest.raises(InputError, match="/patch"):
        prepare("reboot", cluster, running(cluster), script=tmp_path / "patch")


# Stopping and starting.


@pytest.mark.parametrize("kind", ["kubexm", "kubeadm"])
def test_the_backup_is_first_and_etcd_last(tmp_path, kind):
    cluster = write_cluster(tmp_path, NODES, etcd={"type": kind})
    nodes = planned("stop", cluster, running(cluster))
    expected = {
        "back-up-before-stop.take-a-backup": "a",
        "stop-hosts.stop-the-kubelet-and-disable-the-units": "a b c w x",
        "stop-hosts.stop-the-workloads": "a b c w x",
        "stop-hosts.stop-the-system-pods": "a b c w x",
        "stop-hosts.stop-the-api-server": "a b c",
        "stop-hosts.stop-etcd": "a b c",
    }
    assert placed(nodes) == expected
    assert_in_turn(nodes, *expected)
    # With no backup, nothing stops.
    assert not nodes["stop-hosts.stop-the-kubelet-and-disable-the-units"].tolerates


def test_some_hosts_are_drained_instead(cluster):
    nodes = planned("stop", cluster, running(cluster), limit="c,w")
    assert placed(nodes) == {
        "drain-before-stop.check-the-quorum": "a",
        "drain-before-stop.begin-maintenance": "c w",
        "drain-before-stop.drain-the-node": "c w",
        "stop-hosts.stop-the-kubelet-and-disable-the-units": "c w",
        "stop-hosts.stop-the-workloads": "c w",
        "stop-hosts.stop-the-system-pods": "c w",
        "stop-hosts.stop-the-api-server": "c",
        "stop-hosts.stop-etcd": "c",
    }
    first = ["drain-before-stop.check-the-quorum", "drain-before-stop.drain-the-node"]
    assert_in_turn(nodes, *first, "stop-hosts.stop-the-kubelet-and-disable-the-units")


@pytest.mark.parametrize(
    ("limit", "already", "down"),
    [("b,c", "", ""), ("master", "", ""), ("c", "b", ""), ("c", "", "b")],
)
def test_the_rest_must_keep_a_quorum(cluster, limit, already, down):
    with pytest.raises(InputError, match="etcd no quorum"):
        prepare("stop", cluster, stopped(cluster, already), limit=limit, down=down)


def test_stop_asks_unless_all_is_stopped(cluster):
    def question(names):
        install = prepare("stop", cluster, stopped(cluster, names))
        return kubexm.Stop(cluster, install.options).question(install)

    assert question("abcw").answer == "demo"
    assert question("abcwx") is None


def test_etcd_starts_first_and_the_workers_last(cluster):
    nodes = planned("start", cluster, stopped(cluster, NODES))
    expected = {
        "release-hosts.enable-the-units": "a b c w x",
        "start-etcd.wait-for-etcd": "a b c",
        "start-control-planes.start-the-kubelet": "a b c",
        "start-nodes.start-the-kubelet": "a b c w x",
    }
    assert placed(nodes).items() >= expected.items()
    assert_in_turn(nodes, *list(expected)[1:])
    assert nodes["start-etcd.start-stopped-members"].rolling is None  # one alone has no quorum


@pytest.mark.parametrize("limit", ["w", "a", "a,worker"])
def test_too_few_cannot_be_started(cluster, limit):
    with pytest.raises(InputError, match="too few members of etcd"):
        prepare("start", cluster, stopped(cluster, NODES), limit=limit)


def test_a_quorum_can(cluster):
    nodes = planned("start", cluster, stopped(cluster, NODES), limit="a,b")
    assert {hosts for id, hosts in placed(nodes).items() if "prove-" not in id} == {"a b"}


@pytest.mark.parametrize(
    "command", ["create", "upgrade", "reboot", "certs renew", "etcd defrag", "images load"]
)
def test_other_commands_ask_for_start(cluster, command):
    with pytest.raises(InputError, match="x: stopped by `stop`; run `start` first"):
        prepare(command, cluster, stopped(cluster, "x"))


def test_a_stopped_host_holds_up_neither_the_others_nor_a_look_at_it(cluster):
    assert reboots(planned("reboot", cluster, stopped(cluster, "x"), limit="w"))
    nodes = planned("exec", cluster, stopped(cluster, NODES), words=["true"])
    assert placed(nodes) == {"run-command.run-the-command": "a b c w x"}


@pytest.mark.parametrize("command", ["reboot", "stop", "start"])
def test_they_need_a_cluster_with_no_work_half_done(cluster, command):
    with pytest.raises(InputError, match="`create`"):
        prepare(command, cluster, {})
    with pytest.raises(InputError, match="restore is unfinished"):
        prepare(command, cluster, running(cluster, b={"unfinished": frozenset(["restore"])}))


@pytest.mark.parametrize(("left", "noted"), [(None, ""), ("\n", ""), ("cordoned\n", "cordoned")])
def test_stop_drains_a_node_whose_reboot_was_given_up(cluster, tmp_path, left, noted):
    marker = tmp_path / "marker"

    def succeeds(script):
        script = script.replace(kubexm.MAINTENANCE, str(marker))
        return subprocess.run(["sh", "-ec", script]).returncode == 0

    if left is not None:
        marker.write_text(left)
    api = SimpleNamespace(node=lambda c: kubexm.Node("w"), model=SimpleNamespace(primary=None))
    drain = replace(kubexm.stop_drain(prepare("stop", cluster, running(cluster))), api=api)
    begin, evict = drain.before()
    c = SimpleNamespace(host=None, runner_on=lambda host: SimpleNamespace(succeeds=succeeds))
    assert not succeeds(begin.unless(c))
    assert succeeds(begin.script(c)) and succeeds(begin.unless(c))
    assert not evict.unless(c)
    assert marker.read_text().split() == [*noted.split(), "stop"]
