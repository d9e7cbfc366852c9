"""CoreDNS follows a change of its hosts' resolver."""

import pytest

import kubexm as k
from support.hosts import SHAPES, Site, merged
from support.operating import in_folder, put

TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"


@pytest.mark.parametrize(
    ("pod", "has", "chosen", "is_stale"),
    [
        ("kube-system/coredns", "1", "1", False),
        ("kube-system/coredns", "1", "2", True),
        ("kube-system/coredns", "1 2", "2 1", True),
        ("kube-system/coredns", "3 1 2", "3 1 3 2 4", False),  # as the kubelet cuts the list
        ("kube-system/coredns", None, "2", False),  # it has just ended
        ("kube-system/other", "1", "2", False),
        ("shop/coredns", "1", "2", False),
    ],
)
def test_the_servers_of_a_coredns_pod_are_compared(tmp_path, pod, has, chosen, is_stale):
    def servers(numbers):
        return "".join(f"nameserver 192.0.2.{each}\n" for each in numbers.split())

    namespace, name = pod.split("/")
    notes = f'"io.kubernetes.cri.container-name":"{name}",'
    notes += f'"io.kubernetes.cri.sandbox-namespace":"{namespace}"'
    put(tmp_path, f"{TASKS}/1f/config.json", notes)
    put(tmp_path, f"{TASKS}/1f/init.pid", "77")
    put(tmp_path, k.RESOLV_CONF, f"search lan\n{servers(chosen)}")
    if has:
        put(tmp_path, "/proc/77/root/etc/resolv.conf", servers(has))
    done = in_folder(tmp_path, k.DNS_HAS_THE_RESOLVER, paths=[TASKS, "/proc", k.KUBEXM_DIR])
    assert (done.returncode, done.stdout) == ((1, "stale\n") if is_stale else (0, ""))


def with_stale_dns(folder, change):
    site = Site.built(folder, merged(SHAPES["one, kubexm"], change))
    site["w"].has_stale_dns = site["x"].has_stale_dns = True
    return site


def test_a_new_resolver_is_shown_and_applied_by_one_rollout(tmp_path):
    site = with_stale_dns(tmp_path, {})
    [difference] = site.differences()
    assert difference.startswith("w, x: CoreDNS asks the host's earlier resolver")
    check = site.do("create --check", status=3)
    assert (check.json["impact"]["rollouts"], check.events) == (["CoreDNS"], [])
    assert [each.what for each in site.do("create").having("rollout")] == ["CoreDNS"]
    assert site.differences() == []
    assert site.do("create").having("rollout") == []


def test_create_does_not_succeed_while_a_pod_with_the_earlier_resolver_runs(tmp_path):
    site = with_stale_dns(tmp_path, {})
    site.world.watcher = lambda _: setattr(site["x"], "has_stale_dns", True)
    assert "a CoreDNS pod on x still has the earlier resolver" in site.do("create", status=1).said


@pytest.mark.parametrize(
    "change",
    [
        {"dns": {"coredns": {"upstreamDNSServers": ["203.0.113.53"]}}},
        {"kubernetes": {"kubeletConfiguration": {"resolvConf": "/etc/site/resolv.conf"}}},
    ],
)
def test_it_is_nothing_to_a_coredns_that_asks_other_servers(tmp_path, change):
    site = with_stale_dns(tmp_path, change)
    assert site.differences() == []
    assert site.do("create").having("rollout") == []
