"""An API server that a run has found ready restarts, as after a kill while its kubelet changed."""

import itertools

import pytest

import kubexm
from support.hosts import NEXT_VERSION, SHAPES, Site

REMOVED_API = (
    'apiserver_requested_deprecated_apis{group="a.io",removed_release="1.34",resource="things",'
    'subresource="",version="v1beta1"} 1\n'
)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    return lambda shape="one, kubexm": Site.built(folder, SHAPES[shape])


def assert_ends_alike_whenever_it_restarts(start, command):
    whole = start.copy()
    whole.do(command)
    for call in itertools.count():
        site = start.copy()
        times = site.restart_api("a", call)
        site.do(command)
        if len(times) <= call:
            break
        assert site.world.state() == whole.world.state(), call
    assert call > 5


@pytest.mark.parametrize("shape", ["one, kubexm", "three, kubeadm"])
@pytest.mark.parametrize("command", ["create", "upgrade"])
def test_a_resumed_run_outlasts_a_restart_at_any_call(build, command, shape):
    site = build(shape)
    site.edit({"kubernetes": {"maxPods": 77}})
    if command == "upgrade":
        site.version = NEXT_VERSION
    site.kill("update kubelet", "a", at="job_result")
    site.do(command, None)
    assert site.is_killed
    assert_ends_alike_whenever_it_restarts(site, command)


@pytest.mark.parametrize("command", ["reboot --limit w", "remove-node w"])
def test_a_drain_outlasts_a_restart_at_any_call(build, command):
    assert_ends_alike_whenever_it_restarts(build(), command)


def test_the_removed_apis_are_read_once_it_is_back(build):
    site = build()
    site.version, site.world.metrics = NEXT_VERSION, {"a": REMOVED_API}
    site.restart_api("a", 0)
    run = site.do("upgrade --check", 3)
    assert run.said.count("Waiting up to 120 s, since the API server on a does not answer") == 1
    assert run.json["impact"]["removedApis"] == ["a.io/v1beta1 things, which 1.34 removes"]


def test_one_that_stays_away_stops_the_run_before_any_change(build):
    site = build()
    site.version, began = NEXT_VERSION, site.now
    site.restart_api("a", 0, seconds=3600)
    run = site.do("upgrade", 1)
    assert "kubexm: the API server on a does not answer: connection refused" in run.said
    assert not run.events
    assert 0 < site.now - began - kubexm.API_RESTART_SECONDS < 10
