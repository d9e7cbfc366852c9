"""A node that joins later is told of the images that only `images load` brought."""

from dataclasses import replace

import pytest

import kubexm as k
from support.hosts import SHAPES, Site
from support.planning import planned, running, write_cluster

APP, PINNED = "registry.test/app:1", f"{k.PINNED}=pinned"
LOADED = dict.fromkeys([APP, "registry.test/app@sha256:0"], PINNED)


@pytest.fixture
def site(tmp_path):
    site = Site.built(tmp_path, SHAPES["one, kubexm"])
    site.edit({"hosts": {"y": {"roles": "worker"}}})
    for name in "awx":
        site[name].images.update(LOADED)
    return site


@pytest.mark.parametrize("command", ["create", "create --limit y"])
def test_a_new_node_is_told_what_it_lacks(site, command):
    said = site.do(command).said
    assert f"y lacks {APP}, which other nodes got by `images load`; run that with --limit y" in said


def test_nothing_is_said_of_images_that_it_has_or_that_came_otherwise(site):
    site["y"].images.update(LOADED)
    site["w"].images.update({"pulled.test/a:1": "-", "of-an-older.test/bundle:1": PINNED})
    assert " lacks " not in site.do("create").said.replace("images that it lacks", "")


def test_a_worker_is_not_told_to_load_the_control_plane_s_images(site):
    [image] = [name for name in site["a"].images if "kube-apiserver" in name]
    for name in "awx":
        site[name].images.update(
            dict.fromkeys([image, f"{k.split_image(image)[0]}@sha256:0"], PINNED)
        )
    assert f"y lacks {APP}, which" in site.do("create").said


def test_a_broken_worker_does_not_fail_the_new_one(site):
    site["w"].stop("containerd")
    assert f"y lacks {APP}," in site.do("create --limit y").said


def test_planning_does_not_compare_each_host_with_each_other(tmp_path, monkeypatch):
    def comparisons(workers):
        roles = {"a": "master", **{f"w{number}": "worker" for number in range(workers)}}
        cluster, count = write_cluster(tmp_path, roles), []
        states = {name: replace(each, is_unproved=True) for name, each in running(cluster).items()}
        with monkeypatch.context() as patch:
            patch.setattr(k.Host, "__eq__", lambda a, b: count.append(1) or a.name == b.name)
            planned("create", cluster, states)
        return len(count)

    assert comparisons(100) <= 3 * comparisons(50) + 100
