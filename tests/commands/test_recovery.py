"""What kubexm makes of a control plane that is down, and of an etcd that is full or wiped."""

import json
import subprocess
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

import kubexm as k
from support.planning import names, planned, prepare, running, write_cluster

LOST = {"etcd_loss": "lost"}
STACKED = {"etcd": {"type": "kubeadm"}}
PANIC, READY = "Was the raft log corrupted, truncated, or lost?", "ready to serve client requests"


@pytest.fixture
def cluster(tmp_path):
    return partial(write_cluster, tmp_path)


def plan(command, spec, states, **options):
    """The hosts of each node."""
    install = prepare(command, spec, states, **options)
    runtime = spec.runtime_builder().offline().with_config(install)
    kind = next(kind for kind in k.OPERATIONS if kind.name == command)
    return {node.id: names(node.hosts) for node in kind.pipeline.plan(runtime.task_context()).nodes}


SERVED = "applied/etcd-member member/wal/0"
STACKED_FILES = "applied/joined kubeadm.yaml"
KEY = "echo /registry/configmaps/kube-system/kubeadm-config"


@pytest.mark.parametrize(
    ("files", "etcdctl", "log", "verdict"),
    [
        ("", "exit 1", "", ""),
        ("applied/joined kubelet.conf", "exit 1", "", ""),
        ("applied/etcd-member", "exit 1", "", "lost"),
        ("applied/etcd-member fstab", "exit 1", "", "unmounted"),
        (f"{STACKED_FILES} kubelet.conf", "exit 1", "", "lost"),
        (STACKED_FILES, "exit 1", "", ""),  # after `kubeadm reset`, which a join mends
        (SERVED, KEY, PANIC, ""),
        (SERVED, f"{KEY}; echo '\"isLearner\":true'", "", "lost"),
        (SERVED, "case $* in *--prefix*) echo /registry/namespaces/default; esac", "", "empty"),
        (SERVED, f"case $* in *--prefix*) {KEY.replace('registry', 'other')}; esac", "", ""),
        (SERVED, "exit 1", "", ""),
        (SERVED, "exit 1", f"{READY}\n{PANIC}", "lost"),
        (SERVED, "exit 1", f"{READY}\nit has been permanently removed", "lost"),
        (SERVED, "exit 1", f"{PANIC}\n{READY}", ""),
    ],
)
def test_a_host_tells_lost_data_from_a_member_that_is_only_down(
    cluster, tmp_path, files, etcdctl, log, verdict
):
    root = tmp_path / "host"
    for name in files.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text('"local": {' if name == "kubeadm.yaml" else f"/\n{root}\n")
    probe = k.Installation(k.make_model(cluster(), {})).etcd.loss_probe()
    for folder in (k.STATE_DIR, k.KUBEXM_DIR, k.KUBERNETES_DIR, "/var/lib/etcd", "/var/log/pods"):
        probe = probe.replace(folder, str(root))
    stand_ins = (
        f"etcdctl() ( {etcdctl} ); journalctl() {{ echo '{log}'; }}; "
        f"findmnt() {{ cat {root}/fstab; }}"
    )
    done = subprocess.run(["sh", "-c", f"{stand_ins}\n{probe}"], capture_output=True, text=True)
    assert done.stdout.strip() == verdict


@pytest.mark.parametrize(
    ("spec", "task"), [({}, "add-etcd-members"), (STACKED, "replace-lost-members")]
)
def test_a_member_that_lost_its_data_is_added_back_and_not_worked_through(cluster, spec, task):
    states = running(cluster(**spec), a=LOST)
    nodes = plan("create", cluster(**spec), states)
    assert nodes[f"{task}.add-as-a-learner"] == ["a"]
    assert nodes["upload-config.upload-kubeadm-s-configuration"] == ["b"]
    assert "join-nodes.kubeadm-join" not in nodes


@pytest.mark.parametrize("command", ["create", "etcd defrag"])
@pytest.mark.parametrize("spec", [{}, STACKED])
def test_without_a_quorum_that_has_the_data_only_restore_helps(cluster, command, spec):
    states = running(cluster(**spec), a=LOST, b={"etcd_loss": "empty"})
    with pytest.raises(k.InputError, match=r"etcd on a, b has lost .* `restore` a backup"):
        prepare(command, cluster(**spec), states)
    assert names(prepare("restore", cluster(**spec), states).changes.init) == ["a", "b", "c"]


def test_a_member_that_does_not_answer_may_still_have_the_data(cluster):
    install = prepare("create", cluster(), running(cluster(), a=LOST), down="b")
    assert install.etcd.loss_report().endswith("`create` adds it back from the other members")


def test_a_volume_that_is_not_mounted_is_not_replaced(cluster):
    with pytest.raises(k.InputError, match=r"on a, the volume .* is not mounted; mount it"):
        prepare("create", cluster(), running(cluster(), a={"etcd_loss": "unmounted"}))


def test_a_file_that_names_another_folder_has_lost_nothing(cluster):
    states = running(cluster(), a=LOST, b=LOST, c=LOST)
    assert prepare("delete", cluster(etcd={"dataDir": "/other"}), states).etcd.loss_report() == ""


def test_a_loss_during_an_upgrade_has_a_way_on(cluster):
    states = running(cluster(), a=LOST)
    record = replace(states["b"].record, upgrading_from=states["b"].record.installed)
    states["b"] = replace(states["b"], record=record)
    with pytest.raises(k.InputError, match="`remove-node` that host, finish the upgrade"):
        prepare("upgrade", cluster(), states)
    assert prepare("remove-node", cluster(), states, node="a").changes.remove == "a"


def test_stacked_members_with_data_are_repaired_before_a_lost_one_is_added_back(cluster):
    states = running(cluster(**STACKED), a={**LOST, "api_ready": False}, b={"api_ready": False})
    nodes = plan("create", cluster(**STACKED), states)
    repair, add = (
        "repair-control-planes.repair-the-control-plane",
        "replace-lost-members.add-as-a-learner",
    )
    assert (nodes[repair], nodes[add]) == (["b"], ["a"])
    assert list(nodes).index(repair) < list(nodes).index(add)


def test_an_upgrade_that_has_not_begun_repairs_nothing_into_its_version(cluster):
    states = running(cluster(), a={"api_ready": False})
    assert not [
        id for id in plan("upgrade", cluster(), states, version="v1.34.3") if "repair" in id
    ]


def test_before_init_an_empty_etcd_has_lost_nothing(cluster):
    waiting = {"joined": False, "api_ready": False, "etcd_loss": "empty"}
    states = running(cluster(), a=waiting, b=waiting, c=waiting, w={"joined": False})
    assert prepare("create", cluster(), states).changes.new_etcd_members == []


@pytest.mark.parametrize("command", ["create", "upgrade"])
def test_only_a_control_plane_that_is_down_or_half_changed_is_repaired(cluster, command):
    repair = "repair-control-planes.repair-the-control-plane"
    assert repair not in plan(command, cluster(), running(cluster()))
    states = running(cluster(), a={"api_ready": False}, c={"pods_unsettled": True})
    assert plan(command, cluster(), states)[repair] == ["a", "c"]


@pytest.mark.parametrize("command", ["create", "restore", "upgrade"])
def test_an_older_timer_is_replaced_by_one_that_refuses_an_empty_etcd(cluster, command):
    nodes = plan(command, cluster(), running(cluster(), a={"daemons": k.DaemonRecords()}))
    assert nodes["migrate-hosts.record-the-files-of-an-earlier-release"] == ["a"]
    assert "a" in nodes["schedule-timers.update-kubexm-snapshot"]


class Etcdctl:
    """The context of a step on b, whose member is as `own` says. It records what is done."""

    def __init__(self, spec, own, has_data=False, alarms="", size=1):
        self.host, self.runner, self.done = spec.hosts[1], self, []
        self.members = {"a": {"name": "a"}, "x": {"isLearner": True}, "b": own}
        self.has_data, self.alarms, self.size = has_data, alarms, size

    def runner_on(self, host):
        return self

    def notice(self, text):
        pass

    def succeeds(self, script):
        return self.has_data

    def listing(self):
        return [
            {
                "ID": ord(name),
                "peerURLs": [f"https://192.0.2.{ord(name) - 96}:2380"],
                "clientURLs": [name],
                **member,
            }
            for name, member in self.members.items()
            if member
        ]

    def run(self, script):
        if "member list" in script:
            return json.dumps({"members": self.listing()})
        if "alarm list" in script:
            return self.alarms
        if "member remove" in script:
            name = chr(int(script.split()[-1], 16))
            self.members[name] = None
            self.done.append(f"remove {name}")
        else:
            self.done.append("set aside" if "member.removed" in script else script.split()[-1])
        return ""

    def attempt(self, script):
        error = "Active Alarm(s): " + " ".join(word[6:] for word in self.alarms.split()[1::2])
        health = [{"endpoint": "a", "health": not self.alarms, "error": error}]
        status = [{"Endpoint": "a", "Status": {"dbSize": self.size, "leader": ord("a")}}]
        return k.Reply(0, json.dumps(health if "health " in script else status), "")


@pytest.mark.parametrize(
    ("own", "has_data", "done"),
    [
        (None, False, ["remove x", "set aside"]),
        (None, True, ["remove x", "set aside"]),
        ({"name": "b", "isLearner": True}, True, ["remove x", "remove b", "set aside"]),
        ({"name": "b"}, False, ["remove x", "remove b", "set aside"]),
        ({"name": "b"}, True, ["remove x"]),
    ],
)
@pytest.mark.parametrize("spec", [{}, STACKED])
def test_what_is_cleared_before_a_member_is_added(cluster, spec, own, has_data, done):
    install = prepare("create", cluster(**spec), running(cluster(**spec)))
    c = Etcdctl(install.spec, own, has_data)
    install.etcd.remove_stale_members(c)
    assert c.done == done


def test_a_stacked_member_is_only_ever_rewritten_so_that_it_cannot_bootstrap(cluster):
    install = prepare("create", cluster(**STACKED), running(cluster(**STACKED)))
    control_plane, host = install.control_plane, install.spec.hosts[0]
    [daemon] = install.etcd.daemons(host)
    for script in (
        control_plane.init_script(host),
        control_plane.repair_script(host),
        daemon.generate,
    ):
        assert k.NO_BOOTSTRAP_FLAG in script
        assert script.count("etcd local") == script.count(f"etcd local --config {k.PATCHED_CONFIG}")
    assert f"--patches {k.PATCHES}" in control_plane.upgrade_script(host, "/scratch", first=False)


@pytest.mark.parametrize(("alarm", "answers"), [("NOSPACE", True), ("CORRUPT", False)])
@pytest.mark.parametrize("gap", [" ", "  "])  # Go's protobuf prints either, by the build
def test_status_shows_size_quota_and_alarms(cluster, gap, alarm, answers):
    spec = cluster(etcd={"quotaBackendBytes": 2**25})
    install = prepare("delete", spec, running(spec))
    c = Etcdctl(spec, None, alarms=f"memberID:{ord('a')}{gap}alarm:{alarm}", size=2**25)
    members = k.etcd_status(SimpleNamespace(config=install, runner=c.runner_on))
    a = members[-1]
    assert (a["healthy"], a["alarms"], a["quotaBytes"]) == (False, [alarm], 2**25)
    assert a["sizeBytes"] == (2**25 if answers else None)
    assert bool(list(k.etcd_problems(install.etcd, members))) == answers


def test_the_alarm_is_cleared_only_when_it_is_about_space_and_there_is_some(cluster):
    spec = cluster()
    etcd = prepare("etcd defrag", spec, running(spec)).etcd
    with pytest.raises(k.KubexmError, match="the alarm CORRUPT"):
        k.refuse_other_alarms(etcd, Etcdctl(spec, None, alarms="memberID:1 alarm:CORRUPT"))
    full, roomy = Etcdctl(spec, None, size=2**31), Etcdctl(spec, None)
    with pytest.raises(k.KubexmError, match=r"a still uses 2\.0 GiB of 2\.0 GiB"):
        k.clear_alarm(etcd, full)
    k.clear_alarm(etcd, roomy)
    assert (full.done, roomy.done) == ([], ["disarm"])


def test_a_pinned_uid_lasts_until_the_pod_has_to_change(cluster, tmp_path):
    haproxy = prepare("upgrade", cluster(), running(cluster())).balancer
    host = haproxy.spec.hosts[-1]
    (tmp_path / "haproxy.yaml").write_text(haproxy.pod(host))
    (tmp_path / "config.json").write_text('{"io.kubernetes.cri.sandbox-uid":"0a1b"}')
    written = (tmp_path / "haproxy.yaml").stat().st_mtime_ns
    pin = k.sh(k._PIN_HAPROXY_UID, print_uid=k.sh(k.PRINT_POD_UID, pod="haproxy-w"))
    pin = pin.replace(k.MANIFESTS, str(tmp_path))
    subprocess.run(["sh", "-ec", f"container_of() {{ echo .; }}; {pin}"], check=True)
    pinned = (tmp_path / "haproxy.yaml").read_text()
    assert json.loads(pinned)["metadata"]["uid"] == "0a1b"
    assert (tmp_path / "haproxy.yaml").stat().st_mtime_ns == written

    def difference(recorded_pod):
        daemon = haproxy.own_daemon(host)
        texts = {
            **dict.fromkeys([k.HAPROXY_CONFIG, f"haproxy{k.HAPROXY_CONFIG}"], haproxy.config),
            **dict.fromkeys(["haproxy/settings", f"haproxy{k.HAPROXY_MANIFEST}"], recorded_pod),
            k.HAPROXY_MANIFEST: pinned,
        }
        signatures = {path: f"644 {k.digest_of(text)}" for path, text in texts.items()}
        return k.difference_of(daemon, host, k.Facts(), k.DaemonRecords("1", signatures))

    assert not difference(haproxy.pod(host))
    older = haproxy.pod(host).replace("haproxy:", "older:")
    assert difference(older).has_new_settings
    generate = haproxy.own_daemon(host).generate.replace(k.MANIFESTS, str(tmp_path))
    for present, wanted in [
        (pinned, pinned),
        (pinned.replace("haproxy:", "old:"), haproxy.pod(host)),
    ]:
        (tmp_path / "haproxy.yaml").write_text(present)
        subprocess.run(["sh", "-ec", f"own_file() {{ :; }}; {generate}"], check=True)
        assert (tmp_path / "haproxy.yaml").read_text() == wanted


@pytest.mark.parametrize("enabled", [True, False])
def test_a_restore_replaces_the_pods_of_kube_proxy_if_it_is_ours(cluster, enabled):
    spec = cluster(kubernetes={"enableKubeProxy": enabled})
    nodes = plan("restore", spec, running(spec))
    assert ("replace-system-pods.replace-kube-proxy-s-pods" in nodes) == enabled
    assert "replace-system-pods.replace-coredns-s-pods" in nodes


def test_pods_that_were_deleted_are_not_seen_in_an_earlier_snapshot(cluster, monkeypatch):
    spec, cache = cluster(), k.Cache()
    api = prepare("restore", spec, running(spec)).api
    answers = iter(["before", "after"])
    monkeypatch.setattr(type(api), "fetch", lambda *_: next(answers))
    runner = SimpleNamespace(run=lambda script: "")
    c = SimpleNamespace(runner=runner, runner_on=lambda host: runner, cache=lambda scope: cache)
    assert api.snapshot(c) == "before"
    api.delete_pods("kube-dns", c)
    assert api.snapshot(c) == "after"


@pytest.mark.parametrize(
    ("first", "status", "second", "verdict"),
    [
        ("empty", 0, "", ""),
        ("empty", 0, "empty\n", "empty"),
        ("empty", 1, "", "empty"),
        ("lost", 0, "", "lost"),
    ],
)
def test_an_empty_etcd_is_asked_again_once_every_earlier_job_has_ended(
    first, status, second, verdict
):
    runner = SimpleNamespace(attempt=lambda script: k.Reply(status, second, ""))
    host = k.HostRuntime(None, None, k.Facts(probes={"etcd": first}), runner)
    assert k.look_again_at_empty_etcd(host, "probe").facts.probes == {"etcd": verdict}


def test_defrag_ends_by_waiting_for_the_api_servers_that_were_ready(cluster):
    states = running(cluster(), b={"api_ready": False})
    *_, last = planned("etcd defrag", cluster(), states).values()
    assert (last.step.name, names(last.hosts)) == ("wait for the API server", ["a", "c"])


def test_defrag_refuses_a_mistake_in_the_settings_that_it_applies(cluster):
    spec = cluster(etcd={"quotaBackendBytes": "8GB"})
    with pytest.raises(k.InputError, match=r"spec\.etcd\.quotaBackendBytes"):
        prepare("etcd defrag", spec, running(spec))
    spec = cluster(security={"profile": "none of these"})
    assert spec.at().reading.deferred
    assert "defragment-members.defragment-the-member" in plan("etcd defrag", spec, running(spec))


@pytest.mark.parametrize(
    ("command", "states", "step"),
    [
        ("delete", {}, "remove-what-was-added-and-restore-what-was-replaced"),
        ("create", {"w": {"endpoint_address": "192.0.2.99"}}, "check-the-new-path-to-the-api"),
        (
            "create",
            {name: {"joined": False, "began_init": False} for name in "abcw"},
            "check-that-etcd-is-empty",
        ),
    ],
)
def test_ignore_err_passes_no_step_that_guards_the_next(cluster, command, states, step):
    spec = cluster()
    nodes = planned(command, spec, running(spec, **states)).values()
    assert [node.step.critical for node in nodes if node.step.step_id == step] == [True]
