"""When an upgrade may leave a control plane whose static pods a new kubelet has taken over."""

import json
from types import SimpleNamespace

import pytest

import kubexm
from support.planning import prepare, running, write_cluster

PROGRAMS = (*kubexm.CONTROL_PLANE_IMAGES, "etcd")


@pytest.fixture
def look(tmp_path, monkeypatch):
    """Take one look, as one job does again and again. A lease is two seconds of one minute."""
    cluster = write_cluster(tmp_path, etcd={"type": "kubeadm"})
    control_plane = prepare("create", cluster, running(cluster)).control_plane

    def pod(program, digest="new", is_ready=True):
        metadata = {"name": f"{program}-a", "annotations": {"kubernetes.io/config.hash": digest}}
        ready = {"type": "Ready", "status": str(is_ready)}
        return {"metadata": metadata, "spec": {}, "status": {"conditions": [ready]}}

    listing = SimpleNamespace(status=0, stdout=json.dumps({"items": list(map(pod, PROGRAMS))}))
    runner = SimpleNamespace(attempt=lambda *_: listing)
    job = SimpleNamespace(host=cluster.hosts[0], memory={}, runner=runner)

    def look(lease=(), starting=(), old=()):
        pods = [
            pod(each, "old" if each in old else "new", each not in starting) for each in PROGRAMS
        ]
        mirrors = {each.name: each for each in map(kubexm.Pod.from_json, pods)}
        times = [f"2027-01-01T00:00:{second:02}.000000Z" for second in lease]
        leases = [{"spec": dict(zip(("acquireTime", "renewTime"), times))}] if lease else []
        monkeypatch.setattr(
            kubexm.KubernetesApi, "snapshot", lambda *_: SimpleNamespace(pods=mirrors)
        )
        monkeypatch.setattr(kubexm.KubernetesApi, "items", lambda *_: leases)
        try:
            return control_plane.mirror_pods_are_current(job)
        except kubexm.NotYet:
            return False

    return look


def test_ready_pods_need_no_lease(look):
    assert look()
    assert not look(starting=["kube-scheduler"])


def test_a_lease_that_a_stopped_leader_holds_is_waited_out_and_so_is_the_next_ones_start(look):
    leases = [(0, 30), (0, 30), (45, 45), (45, 49), (45, 51)]
    assert [look(lease, starting=["kube-apiserver"]) for lease in leases] == [False] * 4 + [True]


def test_a_leader_on_another_host_is_enough_once_it_is_seen_to_live(look):
    assert [look((0, at), starting=["kube-apiserver"]) for at in (30, 32)] == [False, True]


@pytest.mark.parametrize("state", [{"starting": ["etcd"]}, {"old": ["kube-scheduler"]}])
def test_no_lease_stands_in_for_etcd_or_for_the_takeover(look, state):
    assert not any(look((0, at), **state) for at in (30, 32, 34))
