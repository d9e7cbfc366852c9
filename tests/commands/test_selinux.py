"""Which clusters' pods get SELinux labels, and what their hosts are given for that."""

import pytest

from support.hosts import CONTAINERD_CONFIG, NEXT_VERSION, SHAPES, Site, merged
from support.hosts_state import CONTROL_PLANE, MANIFESTS

ON, OFF = ({"security": {"selinux": each}} for each in (True, False))
VIP = {"controlPlaneEndpoint": {"internalLoadbalancer": "kube-vip", "address": "192.0.2.100"}}


def created(folder, enforcing, change=(), shape="three, kubeadm"):
    site = Site(folder, merged(SHAPES[shape], dict(change)))
    for name, machine in site.world.machines.items():
        machine.has_selinux = name in enforcing
    site.do("create")
    return site


def labelling(site):
    """Name the hosts whose running containerd gives labels."""
    hosts = site.world.running("containerd")
    configs = {each.name: each.loaded("containerd")[CONTAINERD_CONFIG] for each in hosts}
    return "".join(name for name, text in configs.items() if "enable_selinux = true" in text)


def unconfined(site, host):
    """Name the running static pods that may read their host's files."""
    pods = {name: each for name, each in site[host].running.items() if each.is_pod}
    return {name for name, pod in pods.items() if "spc_t" in pod.loaded[f"{MANIFESTS}/{name}.yaml"]}


def test_a_new_cluster_labels_pods_on_the_hosts_that_have_selinux(tmp_path):
    site = created(tmp_path, "abw")
    assert labelling(site) == "abw"
    for host in "ab":  # by init, and by join
        assert unconfined(site, host) >= {*CONTROL_PLANE, "etcd"}
    assert unconfined(site, "w") == {"haproxy"}
    assert unconfined(site, "c") == unconfined(site, "x") == set()
    assert site.do("create").having("start") == []


def test_kube_vip_may_read_its_kubeconfig(tmp_path):
    site = created(tmp_path, "a", VIP, "three, kubexm")
    assert (unconfined(site, "a"), unconfined(site, "b")) == ({*CONTROL_PLANE, "kube-vip"}, set())


@pytest.mark.parametrize(("enforcing", "change"), [("", {}), ("", ON), ("abcwx", OFF)])
def test_off_means_absent(tmp_path, enforcing, change):
    state = created(tmp_path, enforcing, change).world.state()
    texts = {name: str(each) for name, each in state.items()}
    assert [name for name, text in texts.items() if "spc_t" in text or "e_selinux" in text] == []


def test_a_cluster_without_labels_keeps_that_until_its_file_asks(tmp_path):
    site = created(tmp_path, "abcwxy", OFF)
    site.edit({"security": {"selinux": None}, "hosts": {"y": {"roles": "worker"}}})
    site.do("create")
    assert (labelling(site), site.differences()) == ("", [])
    site.edit(ON)
    assert site.differences()
    site.do("create")
    assert (labelling(site), site.differences()) == ("abcwxy", [])
    assert all(unconfined(site, host) >= {*CONTROL_PLANE, "etcd"} for host in "abc")


def test_a_cluster_with_labels_gives_them_to_a_new_node(tmp_path):
    site = created(tmp_path, "ay", shape="one, kubexm")
    site.edit({"hosts": {"y": {"roles": "worker"}}})
    site.do("create")
    assert labelling(site) == "ay"


@pytest.mark.parametrize("shape", ["three, kubexm", "three, kubeadm"])
def test_no_static_pod_is_ever_confined_while_labels_are_turned_on_or_off(tmp_path, shape):
    """A pod that containerd starts with a label of its own cannot read its keys."""
    site, locked_out = created(tmp_path, "abcwx", OFF, shape), set()

    def watch(world):
        event = world.events[-1]
        machine = world.machines.get(event.host)
        process = event.kind == "start" and machine.running.get(event.what)
        if process and process.is_pod and event.host in labelling(site):
            locked_out.update({event.what} - unconfined(site, event.host))

    site.world.watcher = watch
    for change, hosts in ((ON, "abcwx"), (OFF, "")):
        site.edit(change)
        site.do("create")
        assert (labelling(site), locked_out) == (hosts, set())


@pytest.mark.parametrize("shape", ["one, kubexm", "three, kubeadm"])
def test_an_upgrade_leaves_the_static_pods_unconfined(tmp_path, shape):
    site = created(tmp_path, "abc", shape=shape)
    before = {host: unconfined(site, host) for host in "abc"}
    site.version = NEXT_VERSION
    site.do("upgrade")
    assert before["a"] >= set(CONTROL_PLANE)
    assert {host: unconfined(site, host) for host in "abc"} == before
