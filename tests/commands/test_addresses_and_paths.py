"""An upgrade through several bundles, and `change-address`, on make-believe hosts."""

import json
import shutil

import pytest

import kubexm
from support.hosts import SHAPES, Site
from support.hosts_state import API_SERVER, ENDPOINT, PKI

MIDDLE, LAST = "v1.34.3", "v1.35.1"
MOVE, NEW = "change-address", "192.0.2.77"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    return lambda shape="one, kubexm": Site.built(folder, SHAPES[shape])


# Several bundles.


def upgrade(site, *versions):
    return " ".join(["upgrade", *(f"--bundle {site.bundle(each)}" for each in versions)])


def kubelets(site):
    machines = site.world.running("kubelet")
    return {m.name: m.loaded("kubelet")["/usr/local/bin/kubelet"].split()[1] for m in machines}


def follow_versions(site):
    """Give a list that gets each new pair of the API server's version and the oldest kubelet's."""
    pairs = []

    def watch(world):
        if world.running(API_SERVER) and len(kubelets(site)) == 3:
            manifest = site["a"].loaded(API_SERVER)[f"{kubexm.MANIFESTS}/{API_SERVER}.yaml"]
            pair = (json.loads(manifest)[0][0], min(kubelets(site).values()))
            pairs.extend([] if pair in pairs else [pair])

    site.world.watcher = watch
    return pairs


def deprecated(group, version, resource, removed):
    labels = f'group="{group}",removed_release="{removed}",resource="{resource}",subresource=""'
    return f'apiserver_requested_deprecated_apis{{{labels},version="{version}"}} 1\n'


def test_the_minors_come_in_turn_whatever_the_order_of_the_flags(build):
    site = build()
    pairs, first = follow_versions(site), site.version
    run = site.do(upgrade(site, LAST, MIDDLE))  # which takes stdout as one JSON document
    assert pairs == [(first, first), (MIDDLE, first), (MIDDLE, MIDDLE), (LAST, MIDDLE), (LAST,) * 2]
    assert f"The next is to {LAST}" in run.said and "run" in run.json


@pytest.mark.parametrize("is_late", [False, True])
def test_the_same_command_carries_on_after_a_failure(build, is_late):
    site = build()
    command = upgrade(site, MIDDLE, LAST)
    if is_late:
        site.do(upgrade(site, MIDDLE))
    site.fail("update kubelet", "x")
    site.do(command, 1)
    assert kubelets(site)["a"] == (LAST if is_late else MIDDLE) != kubelets(site)["x"]
    pairs = follow_versions(site)
    site.do(command)
    assert kubelets(site) == dict.fromkeys("awx", LAST)
    assert {api for api, _ in pairs} == ({LAST} if is_late else {MIDDLE, LAST})
    assert site.do(command).having("start") == []


@pytest.mark.parametrize(
    ("versions", "said"),
    [
        ((MIDDLE, "v1.36.1"), f"{MIDDLE} to v1.36.1 skips a minor; add a bundle of v1.35"),
        ((MIDDLE, MIDDLE), f"another bundle holds {MIDDLE} too"),
        ((LAST, "v1.36.1"), "v1.34"),
    ],
)
def test_a_broken_path_is_refused_before_any_change(build, versions, said):
    site = build()
    run = site.do(upgrade(site, *versions), 2)
    assert said in run.said and not run.events


def test_so_is_a_later_bundle_that_lacks_a_program(build, tmp_path):
    site = build()
    lacking = shutil.copytree(site.bundle(LAST), tmp_path / "lacking")
    (lacking / "amd64/bin/kubelet").unlink()
    run = site.do(f"{upgrade(site, MIDDLE)} --bundle {lacking}", 2)
    assert f"{lacking}: " in run.said and "kubelet" in run.said and not run.events


def test_the_file_s_version_is_that_of_the_last_bundle(build):
    site = build()
    site.edit({"kubernetes": {"version": MIDDLE}})
    assert f"asks for {MIDDLE}" in site.do(upgrade(site, MIDDLE, LAST), 2).said
    site.edit({"kubernetes": {"version": LAST}})
    site.do(upgrade(site, MIDDLE, LAST))
    assert kubelets(site) == dict.fromkeys("awx", LAST)


def test_one_check_tells_of_the_whole_path(build):
    site = build("three, kubexm")
    site.world.metrics = {
        "a": deprecated("", "v1", "endpoints", "") + deprecated("b.io", "v1", "later", "1.36"),
        "c": "other_metric 1\n" + deprecated("a.io", "v1beta1", "things", "1.35"),
    }
    run = site.do(f"{upgrade(site, MIDDLE, LAST)} --check", 3)
    [later] = run.json["impact"]["laterUpgrades"]
    assert later.startswith(f"{MIDDLE} becomes {LAST}") and not run.events
    assert run.json["impact"]["removedApis"] == ["a.io/v1beta1 things, which 1.35 removes"]


def test_it_asks_only_if_an_api_that_is_in_use_would_go(build):
    site = build()
    site.says_yes, site.answer = False, "\n"
    site.world.metrics = {"a": deprecated("a.io", "v1beta1", "things", "1.35")}
    run = site.do(upgrade(site, MIDDLE, LAST), 2)
    assert "a.io/v1beta1 things, which 1.35 removes" in run.said and not run.events
    assert "a.io" not in site.do(upgrade(site, MIDDLE)).said


# Another address.


def move(site, host="a", address=NEW):
    site[host].address = address
    site.edit({"hosts": {host: {"address": address}}})
    return site


def assert_moved(site):
    assert NEW in site["a"].read(f"{PKI}/apiserver.crt")
    assert [site[host].loaded("kubelet")[ENDPOINT].split()[0] for host in "wx"] == [NEW] * 2
    assert [host for host in "awx" if not site.world.is_ready(site[host])] == []
    assert site.differences() == []
    assert site.do("create").having("start") == []


@pytest.mark.parametrize("shape", ["one, kubexm", "one, kubeadm"])
def test_the_only_control_plane_moves_with_its_keys_and_objects(build, shape):
    site = move(build(shape))
    site.world.api.objects["configmap/mine"] = {"data": "kept"}
    key = site["a"].read(f"{PKI}/ca.key")
    run = site.do(MOVE)
    assert [each.what for each in run.having("update")] == [f"--peer-urls=https://{NEW}:2380"]
    assert site.world.api.objects["configmap/mine"] == {"data": "kept"}
    assert site["a"].read(f"{PKI}/ca.key") == key
    assert [each for each in run.having("write") if each.what.startswith("/var/lib/etcd/m")] == []
    assert_moved(site)


def test_a_worker_may_move_with_it(build):
    site = move(move(build()), "w", "192.0.2.78")
    assert f"This moves a to {NEW}, w to 192.0.2.78" in site.do(MOVE).said
    assert "192.0.2.78" in site["w"].read(kubexm.RECORD)
    assert_moved(site)


def test_a_move_that_is_killed_at_any_step_is_finished_by_the_same_command(build):
    start = move(build())
    steps = {each.job.step.name: each.host for each in start.copy().do(MOVE).events if each.host}
    assert {"record the move", "stop the control plane and etcd"} < steps.keys()
    for step, host in list(steps.items())[: list(steps).index("record the move as done")]:
        site = start.copy()
        site.kill(step, host, at="change")
        site.do(MOVE, None)
        assert site.is_killed, step
        assert MOVE in site.do("create", 2).said, step
        site.do(MOVE)
        assert site.differences() == [] and site.world.is_ready(site["w"]), step


def test_other_commands_point_to_it_only_where_it_works(build):
    assert "run `change-address`" in move(build()).do("create", 2).said
    assert "run `change-address`" in str(move(build()).do("status", None).json)
    for site in (move(build("three, kubexm")), move(build(), "w")):
        said = site.do("create", 2).said
        assert "remove-node" in said and MOVE not in said


@pytest.mark.parametrize(
    ("shape", "moved", "change", "said"),
    [
        ("three, kubexm", "a", {}, "for a control plane that is alone"),
        ("one, kubexm", "w", {}, "a has the address with which it joined"),
        ("one, kubexm", "a", {"hosts": {"a": {"address": "192.0.2.9"}}}, "give it that first"),
        ("one, kubexm", "a", {"security": {"encryptSecrets": True}}, "Secrets' encryption too"),
        ("one, kubexm", "a", {"network": {"kubePodsCIDR": "10.240.0.0/16"}}, "kubePodsCIDR"),
    ],
)
def test_what_a_move_refuses(build, shape, moved, change, said):
    site = move(build(shape), moved)
    site.edit(change)
    run = site.do(MOVE, 2)
    assert said in run.said and not run.events
