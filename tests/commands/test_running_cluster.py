"""What a running cluster has, it keeps; and what it says of itself is checked."""

import json
import re
from types import SimpleNamespace

import pytest
from test_power import waits_for_all

import kubexm as k
from support.fleet import RECORD
from support.history import write_bundle
from support.operating import THREE_AND_TWO, VERSION, Site, in_folder, put
from support.planning import planned, prepare, running, write_cluster


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def reboots(site):
    return {
        host.name: node.rolling.slots
        for node in site.graph.nodes
        if node.id.endswith(".reboot")
        for host in node.hosts
    }


def test_unfinished_maintenance_counts_against_max_unavailable(site):
    site.marks["w"] = "in-maintenance"
    [problem] = site.problems()
    assert problem.startswith("w: out of service since a reboot")
    said = site.refused("reboot --limit x --yes")
    assert "w: still out of service, and only 1 may be" in said
    site.do("reboot --limit x --yes --max-unavailable 3")
    assert reboots(site) == {"x": 2}
    site.do("reboot --limit w --yes")
    assert reboots(site) == {"w": 1}


def test_so_does_a_cordoned_node_that_never_came_back(site):
    nodes = site.api_objects()
    nodes["items"] = [each for each in nodes["items"] if each["kind"] == "Node"]
    nodes["items"][1]["spec"]["unschedulable"] = True
    site.down, site.replies["get nodes --"] = {"w"}, json.dumps(nodes)
    assert "w: still out of service" in site.refused("reboot --limit x --yes")


def test_limits_add_up_and_no_other_flag_is_dropped(site, capsys):
    site.do("reboot --limit w --limit x --yes")
    assert reboots(site) == {"w": 1, "x": 1}
    with pytest.raises(SystemExit, match="2"):
        site.run("reboot", "--max-unavailable", "1", "--max-unavailable", "2")
    assert "--max-unavailable takes one value" in capsys.readouterr().err


def test_an_address_that_is_added_leaves_the_api_servers_on_their_port(tmp_path):
    site = Site(tmp_path, THREE_AND_TWO, controlPlaneEndpoint={"port": 8443})
    assert '"bindPort": 8443' in site.disks["a"][k.KUBEADM_CONFIG]
    site.probes.update({name: {"api port": "8443"} for name in "abc"})
    with site.editing() as spec:
        spec["controlPlaneEndpoint"]["address"] = "192.0.2.100"
    assert k.load_cluster(site.cluster.path).control_plane_endpoint.bind_port == 6443
    site.do(f"create --bundle {site.bundle}")
    assert '"bindPort": 8443' in site.disks["a"][k.KUBEADM_CONFIG]
    assert site.sent(":8443") and not site.sent(":6443")


def test_a_host_asks_its_api_server_on_the_port_that_it_was_given(tmp_path):
    cluster = write_cluster(tmp_path, controlPlaneEndpoint={"port": 8443, "address": "192.0.2.100"})
    (tmp_path / "site").mkdir()
    site = Site(tmp_path / "site", controlPlaneEndpoint={"port": 8443})
    put(tmp_path, k.KUBEADM_CONFIG, site.disks["a"][k.KUBEADM_CONFIG])
    put(tmp_path, f"{k.APPLIED}/joined")
    put(tmp_path, k.ADMIN_CONF, "text")
    kubectl = 'case "$*" in *:8443*) echo ok ;; *) exit 1 ;; esac'
    said = {
        name: in_folder(
            tmp_path,
            k.state_probes(cluster)[name],
            paths=[k.KUBERNETES_DIR, k.KUBEXM_DIR],
            kubectl=kubectl,
        ).stdout.strip()
        for name in ("api port", "serving")
    }
    assert said == {"api port": "8443", "serving": "ok"}


def test_only_upgrade_replaces_a_program(site):
    def uploads():
        return {fact.split()[1].rpartition("/")[2] for fact in site.facts if "upload " in fact}

    # Every program differs from the bundle's. The hosts have all but ctr.
    programs = {"runc", "kubelet", "containerd", "etcd", "ctr"}
    site.replies['noted "file $path"'] = " ".join(f"{k.BIN}/{n}" for n in programs - {"ctr"})
    site.do(f"create --bundle {site.bundle}")
    assert uploads() & programs == {"ctr"}
    site.do(f"upgrade --bundle {site.bundle}")
    assert uploads() >= programs


def test_a_program_counts_as_the_clusters_only_if_kubexm_put_it_there(tmp_path):
    for name in ("ours", "theirs"):
        put(tmp_path, name).chmod(0o755)
    put(tmp_path, "ledger", "file ./ours\nfile ./gone\n")
    script = k.sh(k._LIST_OUR_FILES, paths=["./ours", "./theirs", "./gone"])
    assert in_folder(tmp_path, k._LEDGER + script).stdout == "./ours\n"


def test_create_does_not_bring_back_an_older_image(site):
    for disk in map(site.disks.get, "awx"):
        disk[RECORD] = disk[RECORD].replace("coredns:v1.12.1", "coredns:v1.12.9")
    said = site.refused(f"create --bundle {site.bundle}")
    assert "the cluster runs coredns v1.12.9, and the bundle has v1.12.1" in said


@pytest.mark.parametrize("kind", ["kubexm", "kubeadm"])
def test_a_chore_applies_no_setting_by_the_way(tmp_path, kind):
    site = Site(tmp_path, etcd={"type": kind})
    with site.editing() as spec:
        spec["security"] = {"etcdUser": "ture"}
        spec["etcd"]["snapshotCount"] = 777
        spec["kubernetes"] = {"apiserverArgs": {"v": "777"}}
    assert "etcdUser" in site.do("etcd defrag")
    assert site.sent(" defrag") and not site.sent("777") and not site.sent("restart etcd")
    assert not [fact for fact in site.facts if fact.startswith("file ")]
    site.do("certs renew")
    assert not re.search(r"\b777\b", str(site.disks))


def test_defrag_changes_nothing_in_etcds_unit_but_the_quota(site, tmp_path):
    before = site.disks["a"][k.ETCD_UNIT]
    unit = put(tmp_path, k.ETCD_UNIT, before)
    copy = put(tmp_path, f"{k.DAEMONS}/etcd{unit}", before)
    for quota in (3 * 2**30, 4 * 2**30):
        with site.editing() as spec:
            spec.update(etcd={"quotaBackendBytes": quota}, security={"etcdUser": "ture"})
        site.do("etcd defrag")
        [script] = {text for _, text in site.sent("restart etcd")}
        done = in_folder(tmp_path, script, paths=[k.UNITS], systemctl=":", note=":")
        assert done.returncode == 0, done.stderr
        flag = f' "--quota-backend-bytes={quota}"'
        assert unit.read_text().count(flag) == 1 and unit.read_text().replace(flag, "") == before
        assert copy.read_text() == unit.read_text(), "it would pass for an edit by hand"


@pytest.mark.parametrize(
    ("absent", "failing", "said"),
    [
        ("", "nothing", ""),
        ("kube-scheduler", "nothing", "kube-scheduler has no manifest"),
        ("", ":10257", "kube-controller-manager does not answer"),
        ("", "scheduler.conf", "the kubeconfig of kube-scheduler does not work"),
    ],
)
def test_every_program_of_a_control_plane_is_checked(tmp_path, absent, failing, said):
    put(tmp_path, k.ADMIN_CONF, "text")
    for name in {"kube-scheduler", "kube-controller-manager"} - {absent}:
        put(tmp_path, f"{k.MANIFESTS}/{name}.yaml", "    - --bind-address=0.0.0.0\n")
    kubectl = f'case "$*" in *{failing}* | *0.0.0.0*) exit 1 ;; esac'
    probe = k.STATUS_PROBES["control plane"]
    done = in_folder(tmp_path, probe, paths=["/etc/kubernetes"], kubectl=kubectl)
    assert done.stdout.strip() == said


@pytest.mark.parametrize("pressure", ["DiskPressure", "MemoryPressure", "PIDPressure"])
def test_a_node_under_pressure_is_not_healthy(site, pressure):
    nodes = site.api_objects()
    for node, status in zip(nodes["items"], ("False", "True", "Unknown")):
        node["status"]["conditions"].append({"type": pressure, "status": status})
    site.replies["get nodes,pods"] = json.dumps(nodes)
    [problem] = site.problems()
    assert problem.startswith(f"w: it is under {pressure}, so its kubelet evicts pods")


def test_status_names_a_sick_program(site):
    assert site.problems() == []
    site.probes["a"]["control plane"] = "kube-scheduler has no manifest"
    assert site.problems() == ["a: kube-scheduler has no manifest; `create` mends it"]


def of_daemons(site):
    """List what `status` says of the daemons, without the advice that ends each line."""
    said = site.do("status --json", 1)
    found = json.loads(said[said.index("{") :])["differences"]
    lines = [each.partition("; `create --check` shows what would change") for each in found]
    return [text for text, advice, _ in lines if advice]


def test_status_names_the_daemons_that_are_not_as_the_file_says(site):
    assert of_daemons(site) == []
    with site.editing() as spec:
        spec["kubernetes"] = {"apiserverArgs": {"v": "7"}, "kubeletArgs": {"v": "7"}}
    planes = "a: not as the file says: control-plane, kubelet"
    assert of_daemons(site) == [planes, "w, x: not as the file says: kubelet"]
    site.do(f"create --bundle {site.bundle} --limit w")
    assert of_daemons(site) == [planes, "x: not as the file says: kubelet"]
    site.do(f"create --bundle {site.bundle}")
    assert of_daemons(site) == []


def test_status_names_a_daemon_that_was_edited_or_is_down(site):
    site.disks["w"][f"{k.UNITS}/kubelet.service"] += "# mine\n"
    site.probes["x"]["daemons"] = site.list_daemons("x") + "\ndown containerd"
    assert of_daemons(site) == [
        "w: not as the file says: kubelet",
        "x: not as the file says: containerd",
    ]
    assert "w: not as the file says: kubelet; `create --check`" in site.do("status", 1)


def test_status_names_hosts_of_an_earlier_release_until_create_has_migrated_them(site):
    for name in "wx":
        del site.disks[name]["daemons"]
    site.replies[f"cat {k.STATE_DIR}/containerd.toml"] = "+as it was written"
    assert of_daemons(site) == ["w, x: an earlier kubexm set it up"]
    site.do(f"create --bundle {site.bundle}")
    assert {host for host, _ in site.sent(">daemons/format")} == {"w", "x"}
    assert of_daemons(site) == []


def test_a_second_create_plans_no_daemon(tmp_path):
    site = Site(tmp_path, THREE_AND_TWO)
    assert any(isinstance(node.step, k.Converge) for node in site.graph.nodes)
    site.do(f"create --bundle {site.bundle}")
    assert [node.id for node in site.graph.nodes if isinstance(node.step, k.Converge)] == []


def test_a_new_version_waits_until_the_kubelets_have_their_certificates(tmp_path):
    site = Site(tmp_path, security={"profile": "none"})
    with site.editing() as spec:
        spec["security"]["kubeletServingCertificates"] = True
    upgrade = f"upgrade --bundle {write_bundle(k, tmp_path / 'newer', 'v1.34.4')}"
    said = site.refused(upgrade)
    assert "the kubelets have yet to get the serving certificates" in said
    assert "run `create` first" in said
    site.do(f"create --bundle {site.bundle}")
    site.do(upgrade)


def test_with_the_same_version_an_upgrade_brings_them_before_they_are_verified(tmp_path):
    site = Site(tmp_path, security={"profile": "none"})
    with site.editing() as spec:
        spec["security"]["kubeletServingCertificates"] = True
    site.do(f"upgrade --bundle {site.bundle}")
    nodes = {node.id: node for node in site.graph.nodes}
    approvals = [id for id in nodes if "approve-the-kubelet-s-certificate" in id]
    assert {host.name for id in approvals for host in nodes[id].hosts} == {"a", "w", "x"}
    for id in approvals:
        assert waits_for_all(nodes, "update-control-planes.update-control-plane", id)


def test_an_upgrade_begins_only_once_every_host_has_its_programs_and_images(tmp_path):
    """A host that has no room for them then leaves the cluster as it was."""
    cluster = write_cluster(tmp_path)
    nodes = planned("upgrade", cluster, running(cluster), "v1.34.3")
    begin = "begin-upgrade.record-the-upgrade"
    earlier = [node for id, node in nodes.items() if waits_for_all(nodes, begin, id)]
    assert {node.step.name for node in earlier if list(node.hosts) == cluster.hosts} >= {
        "upload the new binaries",
        "import the images for joining",
        "import the other images",
    }


def test_the_proofs_pods_are_placed_by_the_scheduler(tmp_path):
    proof = k.Proof(prepare("create", write_cluster(tmp_path), {}))
    listing = proof.objects.owned("uid", ["w"], True, False)
    [spec] = [item["spec"] for item in listing["items"] if item["kind"] == "Pod"]
    assert "nodeName" not in spec and '"values": ["w"]' in json.dumps(spec["affinity"])


@pytest.mark.parametrize(
    ("reported", "has_proxy", "problem"),
    [
        ("this-boot", True, ""),
        ("the-last-boot", True, "has not reported since the boot"),
        ("this-boot", False, "kube-proxy has not started"),
    ],
)
def test_ready_must_be_of_this_boot(tmp_path, monkeypatch, reported, has_proxy, problem):
    cluster = write_cluster(tmp_path)
    install, node = prepare("create", cluster, running(cluster)), k.Node("w", boot_id=reported)
    snapshot = k.ApiSnapshot({"w": node}, {"p": k.Pod("kube-proxy-p", "w", "kube-proxy")})
    monkeypatch.setattr(k.KubernetesApi, "snapshot", lambda *_: snapshot)
    put(tmp_path, "/proc/sys/kernel/random/boot_id", "this-boot\n")
    spec = {"io.kubernetes.cri.sandbox-name": "kube-proxy-p" if has_proxy else "another"}
    spec["io.kubernetes.cri.container-type"] = "container"
    task = "/run/containerd/io.containerd.runtime.v2.task/k8s.io/1/config.json"
    put(tmp_path, task, json.dumps(spec, separators=",:"))

    def run(script):
        return in_folder(tmp_path, script, paths=["/proc/sys", "/run/containerd"]).stdout

    c = SimpleNamespace(host=cluster.hosts[-1], runner=SimpleNamespace(run=run))
    if problem:
        with pytest.raises(k.NotYet, match=problem):
            k.node_is_ready(install, True, c)
    else:
        assert k.node_is_ready(install, True, c)


def test_a_proof_lasts_one_boot(tmp_path):
    def run(script):
        return in_folder(tmp_path, script, paths=["/proc/sys"]).stdout

    boot = put(tmp_path, "/proc/sys/kernel/random/boot_id", "first\n")
    assert run(k._READ_MARK) == ""
    run(k._RECORD_PROVED_BOOT)
    assert run(k._READ_MARK) == "proved"
    boot.write_text("second\n")
    assert run(k._READ_MARK) == ""


def test_a_new_cluster_is_hardened_and_a_running_one_keeps_what_it_has(tmp_path):
    def has(site):
        paths = (k.ENCRYPTION_CONFIG, k.RenewalTimer.path)
        return [path in site.disks["a"] for path in paths]

    plain = {"security": {"profile": "none"}, "kubernetes": {"autoRenewCerts": False}}
    for name, spec, wanted in (("bare", {}, True), ("plain", plain, False)):
        (tmp_path / name).mkdir()
        site = Site(tmp_path / name, **spec)
        with site.editing() as written:
            for key in spec:
                del written[key]
        site.do(f"create --bundle {write_bundle(k, tmp_path / name / 'again', VERSION)}")
        assert has(site) == [wanted, wanted]
