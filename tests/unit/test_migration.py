"""Giving an older host its records. The real script runs, with its paths in a temporary folder."""

from types import SimpleNamespace

import pytest
from test_converging import Sandbox

import kubexm as k
from support.planning import names, planned, running, write_cluster

STATE, UNITS = "/var/lib/kubexm", "/etc/systemd/system"
TOML, MIRRORS = "/etc/containerd/config.toml", "/etc/containerd/certs.d"
PODS = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]
SYSCTLS, CIS_SYSCTLS = "/etc/sysctl.d/zz-kubexm.conf", "/etc/sysctl.d/zz-kubexm-kubelet.conf"
# What earlier releases wrote and noted in the ledger, by the daemon that it now belongs to.
WRITTEN = {
    "containerd": [
        f"{UNITS}/containerd.service",
        f"{UNITS}/containerd.service.d/00-kubexm.conf",
        TOML,
        f"{MIRRORS}/docker.io/hosts.toml",
        "/etc/kubexm/containerd-proxy.env",
    ],
    "kubelet": [
        f"{UNITS}/kubelet.service",
        f"{UNITS}/kubelet.service.d/00-kubexm.conf",
        "/etc/kubexm/endpoint",
        "/etc/kubexm/kubelet.conf.d/50-pools.conf",
    ],
    "haproxy": ["/etc/kubexm/haproxy/haproxy.cfg", "/etc/kubernetes/manifests/haproxy.yaml"],
    "kube-vip": ["/etc/kubernetes/manifests/kube-vip.yaml"],
    "etcd": [f"{UNITS}/etcd.service"],
    "kubexm-snapshot": [
        f"{UNITS}/kubexm-snapshot.service",
        f"{UNITS}/kubexm-snapshot.service.d/guard.conf",
        f"{UNITS}/kubexm-snapshot.timer",
        "/etc/kubexm/snapshot-etcd",
        "/etc/kubexm/holds-cluster",
    ],
    "kubexm-renew": [f"{UNITS}/kubexm-renew.timer", "/etc/kubexm/renew-certificates"],
    "kubexm-approve": ["/etc/kubexm/approve-kubelets", "/etc/kubexm/kubelet-requests"],
}


def manifest(pod):
    return f"/etc/kubernetes/manifests/{pod}.yaml"


class OlderHost(Sandbox):
    def __init__(self, folder, **spec):
        super().__init__(folder / "host")
        cluster = write_cluster(folder, {"a": "master"}, **spec)
        self.install = k.Installation(k.make_model(cluster, running(cluster)))
        self.host = cluster.hosts[0]
        self.write(f"{STATE}/ledger", "")

    def note(self, kind, path):
        with self.path(f"{STATE}/ledger").open("a") as ledger:
            ledger.write(f"{kind} {self.path(path)}\n")

    def own(self, path, text="written", mode=0o644, kind="file"):
        self.write(path, text, mode)
        self.note(kind, path)

    def run_pods(self, *pods, present="good", previous=None):
        for pod in pods:
            self.write(manifest(pod), present, 0o600)
            self.write(f"{STATE}/applied/manifests/{pod}.yaml", "good", 0o600)
            if previous:
                self.write(f"{STATE}/previous/{pod}.yaml", previous, 0o600)

    def migrate(self):
        self.runner.run(k.migration_script(self.install.etcd))

    def record(self, name):
        return self.files(f"{STATE}/daemons/{name}")


@pytest.fixture
def host(tmp_path):
    return OlderHost(tmp_path)


@pytest.fixture
def stacked(tmp_path):
    return OlderHost(tmp_path, etcd={"type": "kubeadm"})


def furnish(host):
    for paths in WRITTEN.values():
        for path in paths:
            host.own(path)
    host.run_pods(*PODS)
    host.write(f"{STATE}/containerd.toml", "written")
    host.write("/var/lib/kubelet/config.yaml", "by kubeadm")


@pytest.mark.parametrize("command", ["create", "upgrade", "restore"])
def test_an_older_host_is_migrated_and_gets_todays_kubelet_unit(tmp_path, command):
    cluster = write_cluster(tmp_path)
    nodes = planned(command, cluster, running(cluster, w={"daemons": k.DaemonRecords()})).values()
    assert [names(node.hosts) for node in nodes if node.task == "migrate-hosts"] == [["w"]]
    assert any("w" in names(node.hosts) for node in nodes if node.step.name == "update kubelet")


def test_a_host_with_nothing_gets_only_the_format(host):
    host.migrate()
    assert host.files(f"{STATE}/daemons") == {"/format": "1\n"} and host.records().format == "1"


def test_each_daemon_adopts_its_files_and_nothing_that_serves_is_touched(host):
    furnish(host)
    host.write(f"{STATE}/applied/joined", "a marker")
    before, ledger = host.files("/etc"), host.files(STATE)["/ledger"]
    host.migrate()
    expected = {name: dict.fromkeys(paths, "written") for name, paths in WRITTEN.items()}
    expected["kubelet"]["/var/lib/kubelet/config.yaml"] = "by kubeadm"
    expected["control-plane"] = dict.fromkeys(map(manifest, PODS), "good")
    assert {name: host.record(name) for name in expected} == expected
    assert (host.files("/etc"), host.calls(), host.records().troubles) == (before, [], set())
    rest = {path: text for path, text in host.files(STATE).items() if "/daemons/" not in path}
    assert rest == {"/ledger": ledger, "/applied/joined": "a marker"}


def test_only_what_the_ledger_owns_is_adopted(host):
    for paths in WRITTEN.values():
        for path in paths:
            host.write(path, "the site's")
    host.own(f"{MIRRORS}/quay.io/hosts.toml", mode=0o600)
    host.own(f"{UNITS}/containerd.service", kind="replaced")
    host.note("file", f"{UNITS}/kubelet.service.old")
    host.note("file", "/etc/kubexm/kubelet-configuration.json")  # and removed since
    host.migrate()
    copies = {path: each for path, each in host.records().signatures.items() if path[0] != "/"}
    assert {path: each.split()[0] for path, each in copies.items()} == {
        f"containerd{MIRRORS}/quay.io/hosts.toml": "600",
        f"containerd{UNITS}/containerd.service": "644",
    }


def test_what_today_has_no_use_for_is_then_dropped(host):
    furnish(host)
    host.migrate()
    (kubelet,) = host.install.kubelet.daemons(host.host)
    found = k.difference_of(kubelet, host.host, k.Facts(), host.records())
    assert f"{UNITS}/kubelet.service.d/00-kubexm.conf" in found.dropped
    assert f"{UNITS}/kubelet.service" in [file.path for file in found.changed] and not found.edited


def test_edits_by_hand_do_not_pass_for_what_was_written(host):
    furnish(host)
    host.write(TOML, "edited")
    host.write(manifest("kube-apiserver"), "edited")
    host.migrate()
    assert host.record("containerd")[TOML] == "written"
    assert host.record("control-plane")[manifest("kube-apiserver")] == "good"


@pytest.mark.parametrize("toml", ["written", "edited"])
def test_a_second_run_changes_nothing(host, toml):
    """The Engine sends a script again if the connection was lost before its reply."""
    furnish(host)
    host.write(TOML, toml)
    host.run_pods(*PODS, present="half changed", previous="good")
    host.own(CIS_SYSCTLS, "vm.overcommit_memory = 1\n")
    host.migrate()
    once = host.files("/")
    host.migrate()
    assert host.files("/") == once


def test_a_run_that_fails_half_way_loses_nothing(host):
    furnish(host)
    host.write(TOML, "edited")
    host.write("/stand-ins/sync", "#!/bin/sh\nexit 1\n", 0o755)
    with pytest.raises(k.CommandError):
        host.migrate()
    assert host.records().format == ""
    host.write("/stand-ins/sync", "#!/bin/sh\n", 0o755)
    host.migrate()
    assert (host.records().format, host.record("containerd")[TOML]) == ("1", "written")


def test_an_unfinished_change_stays_one_and_can_be_taken_back(host):
    host.run_pods(*PODS, present="bad", previous="good")
    host.migrate()
    assert host.records().troubles == {("unfinished", "control-plane")}
    assert not host.path(f"{STATE}/previous").exists()
    (daemon,) = host.install.control_plane.daemons(host.host)
    host.runner.run(k.begin_script(daemon))
    host.runner.run(k.take_back_script(daemon))
    assert host.files("/etc/kubernetes/manifests") == {f"/{pod}.yaml": "good" for pod in PODS}
    assert host.records().troubles == set()


@pytest.mark.parametrize(("etcd", "unfinished"), [("good", []), ("bad", ["etcd"])])
def test_etcd_is_unfinished_only_if_that_change_reached_it(stacked, etcd, unfinished):
    stacked.run_pods(*PODS, present="bad", previous="good")
    stacked.run_pods("etcd", present=etcd, previous="good")
    stacked.migrate()
    assert sorted(name for _, name in stacked.records().troubles) == ["control-plane", *unfinished]


@pytest.mark.parametrize("is_in_effect", [True, False])
def test_a_stacked_member_keeps_only_settings_that_its_marker_vouches_for(stacked, is_in_effect):
    (daemon,) = stacked.install.etcd.daemons(stacked.host)
    stacked.run_pods("etcd")
    stacked.runner.run(k.write_marker("stacked-etcd", daemon.settings if is_in_effect else "{}"))
    stacked.migrate()
    settings = {"/settings": daemon.settings} if is_in_effect else {}
    assert stacked.record("etcd") == {manifest("etcd"): "good", **settings}


def test_only_empty_folders_of_mirrors_that_kubexm_made_are_removed(host):
    for name in ("ours", "theirs"):
        host.path(f"{MIRRORS}/{name}").mkdir(parents=True)
    host.write(f"{MIRRORS}/used/ca.crt", "the site's")
    for name in ("ours", "used"):
        host.note("folder", f"{MIRRORS}/{name}")
    host.migrate()
    assert sorted(each.name for each in host.path(MIRRORS).iterdir()) == ["theirs", "used"]


def test_the_profiles_sysctls_join_the_others(host):
    host.own(SYSCTLS, "a = 1\n")
    host.write(CIS_SYSCTLS, "b = 2\n")
    host.migrate()
    assert len(host.files("/etc/sysctl.d")) == 2, "the ledger does not own it"
    host.path(f"{STATE}/daemons/format").unlink()
    host.note("file", CIS_SYSCTLS)
    host.migrate()
    assert host.files("/etc/sysctl.d") == {"/zz-kubexm.conf": "a = 1\nb = 2\n"}


def test_with_no_copy_of_containerds_file_its_edits_are_refused(host):
    runtime = host.install.runtime
    c = SimpleNamespace(host=host.host, facts=k.Facts(), runner=host.runner)
    wanted = runtime.config(c.host, c.facts)
    host.write(TOML, wanted.replace("pause:", "older-pause:"))
    k.refuse_unrecorded_edits(runtime, c)
    host.write(TOML, f"oom_score = -5\n{wanted}")
    with pytest.raises(k.KubexmError, match=r"(?s)has edits that this would erase.*oom_score"):
        k.refuse_unrecorded_edits(runtime, c)
    host.write(f"{STATE}/containerd.toml", wanted)  # then its record tells them apart
    k.refuse_unrecorded_edits(runtime, c)
