"""Rollouts that go wrong or are cut short, deleted objects, and moving between balancers."""

import pytest

from support.hosts import NEXT_VERSION, SHAPES, Site, merged
from support.hosts_keys import KEYS, LOCAL_FILES, nested
from support.hosts_state import BAD

THREE = SHAPES["three, kubeadm"]
BAD_SETTINGS = {
    "kubernetes.kubeletArgs": ("kubelet", {"v": BAD}),
    "kubernetes.kubeletConfiguration": ("kubelet", {"providerID": BAD}),
    "pools.kubeletConfiguration": ("kubelet", {"providerID": BAD}),
    "containerd.config": ("containerd", {"debug": {"level": BAD}}),
    "kubernetes.apiserverArgs": ("kube-apiserver", {"v": BAD}),
    "etcd.extraArgs": ("etcd", {"log-level": BAD}),
}


def restarted(run, daemon):
    """Name the hosts on which a daemon started, in order and each once."""
    return list(dict.fromkeys(event.host for event in run.having("start", daemon)))


def assert_taken_back(site, run, daemon, serving):
    assert len(restarted(run, daemon)) == 1
    assert BAD in run.said, "the error quotes the cause"
    assert sorted(site.world.seen_by(daemon)) == serving
    for machine in site.world.machines.values():
        machine.reboot()
    assert sorted(site.world.seen_by(daemon)) == serving, "it does not survive a reboot"


@pytest.mark.parametrize("command", ["create", "upgrade"])
@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_a_bad_setting_reaches_one_host_and_is_taken_back(tmp_path, name, command):
    site, (daemon, value) = Site.built(tmp_path, THREE), BAD_SETTINGS[name]
    serving, before = sorted(site.world.seen_by(daemon)), site.world.state()
    site.edit(nested({name: value}))
    for _ in range(2):  # trying again takes no second host
        assert_taken_back(site, site.do(command, status=1), daemon, serving)
    assert site.differences()

    site.spec = THREE
    site.do(command)
    assert site.differences() == []
    after = site.world.state()
    assert {name: each for name, each in after.items() if ".failed/" not in name} == before


def test_a_bad_flag_of_etcd_under_systemd_reaches_one_member(tmp_path):
    site = Site.built(tmp_path, SHAPES["three, kubexm"])
    site.edit({"etcd": {"extraArgs": {"log-level": BAD}}})
    assert_taken_back(site, site.do("create", status=1), "etcd", ["a", "b", "c"])


def test_a_bad_kubelet_setting_stops_an_upgrade_at_one_node(tmp_path):
    site = Site.built(tmp_path, THREE)
    site.version = NEXT_VERSION
    site.edit({"kubernetes": {"kubeletConfiguration": {"providerID": BAD}}})
    run = site.do("upgrade", status=1)
    assert [event.host for event in run.having("drain")] == ["a"]
    assert_taken_back(site, run, "kubelet", ["a", "b", "c", "w", "x"])

    site.spec = THREE
    site.do("upgrade")
    assert all(NEXT_VERSION in text for text in site.world.seen_by("kubelet").values())
    assert not any(node["cordoned"] for node in site.world.api.nodes.values())


def test_a_failed_step_halts_the_rollout_and_restores_its_host(tmp_path):
    site, key = Site.built(tmp_path, THREE), KEYS["kubernetes.kubeletArgs"]
    site.edit(key.change)
    site.fail("update kubelet", "c")
    site.do("create", status=1)
    units = site.world.seen_by("/etc/systemd/system/kubelet.service")
    assert [host for host, text in units.items() if key.sign in text] == ["a", "b"]
    assert restarted(site.do("create"), "kubelet") == ["c", "w", "x"]


@pytest.mark.parametrize("moment", ["write", "start_job"])
@pytest.mark.parametrize(
    ("name", "daemon"),
    [("kubernetes.kubeletArgs", "kubelet"), ("containerd.runtimes", "containerd")],
)
def test_a_killed_rollout_resumes_with_the_unfinished_host(tmp_path, name, daemon, moment):
    site, key = Site.built(tmp_path, THREE), KEYS[name]
    site.edit(key.change)
    site.kill(f"update {daemon}", "w", at=moment)
    site.do("create --limit w", status=1)
    assert any("w" in each.partition(":")[0] and daemon in each for each in site.differences())
    assert restarted(site.do("create"), daemon) == ["w", "a", "b", "c", "x"]
    assert key.is_in_effect(site.world)
    assert site.differences() == []


def test_a_killed_rollout_leaves_the_finished_hosts_alone(tmp_path):
    site = Site.built(tmp_path, THREE)
    site.edit(KEYS["kubernetes.apiserverArgs"].change)
    site.kill("update control-plane", "b")
    assert restarted(site.do("create", status=1), "kube-apiserver") == ["a"]
    assert restarted(site.do("create"), "kube-apiserver") == ["b", "c"]


def test_a_bad_setting_takes_no_second_host_after_a_kill(tmp_path):
    site = Site.built(tmp_path, THREE)
    site.edit({"kubernetes": {"kubeletArgs": {"v": BAD}}})
    site.kill("update kubelet", "w")
    site.do("create --limit w", status=1)
    run = site.do("create", status=1)
    assert restarted(run, "kubelet") == ["w"]
    assert_taken_back(site, run, "kubelet", ["a", "b", "c", "w", "x"])


def test_a_file_set_back_after_a_kill_leaves_no_trace(tmp_path):
    site = Site.built(tmp_path, THREE)
    before = site.world.state()
    site.edit(KEYS["pools.kubeletConfiguration"].change)
    site.kill("update kubelet", "w")
    site.do("create", status=1)
    site.spec = THREE
    site.do("create")
    assert site.world.state() == before


def test_a_killed_upgrade_resumes_with_the_drained_node(tmp_path):
    site = Site.built(tmp_path, THREE)
    site.version = NEXT_VERSION
    site.kill("update kubelet", "w")
    site.do("upgrade", status=1)
    assert [name for name, node in site.world.api.nodes.items() if node["cordoned"]] == ["w"]
    run = site.do("upgrade")
    assert [event.host for event in run.having("drain")] == ["w", "x"]
    assert restarted(run, "kubelet") == ["w", "x"]
    assert not any(node["cordoned"] for node in site.world.api.nodes.values())
    assert site.differences() == []


@pytest.mark.parametrize(
    "name",
    [
        *("daemonset/kube-proxy", "configmap/kube-proxy", "serviceaccount/kube-proxy"),
        *("deployment/coredns", "configmap/coredns", "service/kube-dns"),
        *("daemonset/calico-node", "runtimeclass/crun", "configmap/extra"),
    ],
)
def test_a_deleted_object_returns(tmp_path, name):
    (tmp_path / "addon.yaml").write_text(LOCAL_FILES["addon.yaml"])
    spec = merged(SHAPES["one, kubexm"], {"network": {"plugin": "calico"}})
    for key in ("addons", "containerd.runtimes", "dns.dnsEtcHosts", "kubernetes.kubeProxyArgs"):
        spec = merged(spec, KEYS[key].change)
    site = Site.built(tmp_path, spec)
    before = site.world.state()
    del site.world.api.objects[name]
    site.do("create --check", status=3)
    assert not site.do("create").having("start")
    assert site.world.state() == before
    site.do("create --check")


@pytest.mark.parametrize("shape", ["one, kubexm", "three, kubeadm"])
def test_a_cluster_moves_to_kube_vip_and_back(tmp_path, shape):
    site, cut_off = Site.built(tmp_path, SHAPES[shape]), set()
    world, before = site.world, site.world.state()
    planes = sorted(world.seen_by("kube-apiserver"))
    world.watcher = lambda _: cut_off.update(n for n in "wx" if not world.is_ready(site[n]))

    site.edit(KEYS["controlPlaneEndpoint.internalLoadbalancer"].change)
    site.do("create")
    assert sorted(world.seen_by("kube-vip")) == planes
    assert world.seen_by("haproxy") == {}
    assert all("192.0.2.100 api." in world.seen_by("/etc/hosts")[name] for name in "wx")
    certificates = world.seen_by("/etc/kubernetes/pki/apiserver.crt")
    assert all("192.0.2.100" in certificates[name] for name in planes)
    assert site.differences() == []

    site.spec = SHAPES[shape]
    site.do("create")
    assert world.state() == before
    assert cut_off == set()


def test_the_old_balancer_stays_while_a_node_still_needs_it(tmp_path):
    vip = merged(THREE, KEYS["controlPlaneEndpoint.internalLoadbalancer"].change)
    site = Site.built(tmp_path, vip)
    site.spec = THREE
    site.fail("update kubelet", "x")
    site.do("create", status=1)
    assert "192.0.2.100" in site.world.seen_by("/etc/hosts")["x"]
    assert site.world.is_ready(site["x"])


def test_a_wait_on_a_worker_names_the_program_that_keeps_restarting_elsewhere(tmp_path):
    site = Site.built(tmp_path, SHAPES["three, kubexm"])
    site["b"].crashed["kube-controller-manager"] = ""
    site.edit({"hosts": {"y": {"roles": "worker"}}})
    is_ready = site.world.is_ready
    site.world.is_ready = lambda machine: machine.name != "y" and is_ready(machine)
    said = site.do("create", status=1).said
    assert f"kube-controller-manager on b has restarted 5 times, after: unknown field {BAD}" in said
