"""`certs rotate-ca` on make-believe hosts, which know who has signed each certificate."""

import itertools
import json

import pytest

import kubexm
from support.certificates import names_in
from support.hosts import SHAPES, Site, merged
from support.hosts_programs import signer_of
from support.hosts_state import API_SERVER, KUBELET_CLIENT, PKI

ROTATE = "certs rotate-ca"
CA, ETCD_CA, PROXY_CA = (f"{PKI}/{name}.crt" for name in ("ca", "etcd/ca", "front-proxy-ca"))
PHASES = [
    "trust both CAs",
    "sign with the new CAs",
    "list the earlier pods",
    "record the pods as replaced",
    "reissue the API server's certificate",
    "reissue the kubelet's certificates",
    "drop the old CAs",
]
# Each certificate, the daemon that checks it, and the file by which that does.
CHECKS = [
    (KUBELET_CLIENT, API_SERVER, CA),
    (f"{PKI}/apiserver.crt", "kubelet", CA),
    (f"{PKI}/apiserver-kubelet-client.crt", "kubelet", CA),
    (f"{PKI}/front-proxy-client.crt", API_SERVER, PROXY_CA),
    (f"{PKI}/apiserver-etcd-client.crt", "etcd", ETCD_CA),
    (f"{PKI}/etcd/peer.crt", "etcd", ETCD_CA),
    (f"{PKI}/etcd/server.crt", API_SERVER, ETCD_CA),
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    return lambda shape="one, kubexm", **spec: Site.built(folder, merged(SHAPES[shape], spec))


class Trust:
    """It follows which CAs each daemon read as it started, and notes whom that would refuse."""

    def __init__(self, world):
        self.loaded, self.refusals, self.fewest = {}, set(), {}
        for machine, (_, daemon, path) in itertools.product(world.machines.values(), CHECKS):
            self.loaded[machine.name, daemon, path] = names_in(machine.read(path))
        world.watcher = self

    def __call__(self, world):
        event = world.events[-1]
        for certificate, daemon, path in CHECKS:
            if (event.kind, event.what) == ("start", daemon):
                held = world.machines[event.host].read(path)
                self.loaded[event.host, daemon, path] = names_in(held)
            signers = {signer_of(each, certificate) for each in world.machines.values()} - {None}
            checkers = world.running(daemon)
            self.fewest[daemon] = min(self.fewest.get(daemon, 9), len(checkers))
            for each in checkers:
                if not signers <= set(self.loaded[each.name, daemon, path]):
                    self.refusals.add(f"{daemon} on {each.name} refuses a {certificate}")


def phases_of(run):
    """List each phase that a host has finished, as (phase, host)."""
    marked = [each for each in run.having("write") if "/applied/ca-" in each.what]
    return [(each.job.step.name, each.host) for each in marked]


def authorities(site, host):
    return [name for path in (CA, PROXY_CA, ETCD_CA) for name in names_in(site[host].read(path))]


def assert_rotated(site, number=1):
    new = [f"{name} {number}" for name in ("ca", "front-proxy-ca", "etcd/ca")]
    for host, spec in site.spec["hosts"].items():
        machine = site[host]
        assert authorities(site, host) == (new if spec["roles"] == "master" else new[:1])
        assert {signer_of(machine, path) for path, _, _ in CHECKS} - {None} <= set(new)
        assert [p for p in machine.files if p.endswith(".next") or "rotation" in p] == []
    assert names_in(site.world.api.published_ca) == names_in(site.world.api.client_cas) == new[:1]


def pod(name, kind="", volume="kube-root-ca.crt"):
    metadata = {"name": name, "namespace": "shop", "uid": f"uid-{name}"}
    if kind:
        metadata["ownerReferences"] = [{"kind": kind, "name": name.rpartition("-")[0]}]
        metadata["labels"] = {"pod-template-hash": "5d"} if kind == "ReplicaSet" else {}
    sources = [{"configMap": {"name": volume}}]
    return {"metadata": metadata, "spec": {"volumes": [{"projected": {"sources": sources}}]}}


@pytest.mark.parametrize("shape", SHAPES)
def test_no_daemon_ever_refuses_a_certificate_that_is_in_use(build, shape):
    site = build(shape)
    trust, planes = Trust(site.world), len(site.world.members)
    run = site.do(ROTATE)
    assert sorted(trust.refusals) == []
    assert_rotated(site)
    assert [name for name, _ in itertools.groupby(name for name, _ in phases_of(run))] == PHASES
    assert min(trust.fewest[API_SERVER], trust.fewest["etcd"]) == planes - 1
    assert "Every certificate of the old CAs is now refused" in run.said


def test_that_check_fails_if_the_old_cas_go_at_once(build, monkeypatch):
    site = build()
    trust = Trust(site.world)
    monkeypatch.setattr(kubexm.Rotation, "signing_with_new", lambda rotation: rotation.new)
    site.do(ROTATE, None)
    assert f"{API_SERVER} on a refuses a {KUBELET_CLIENT}" in trust.refusals


def test_a_control_plane_that_fails_stops_the_phase_there(build):
    site = build("three, kubexm")
    site.fail("trust both CAs", "b")
    assert phases_of(site.do(ROTATE, 1)) == [("trust both CAs", "a")]
    assert [names_in(site[host].read(CA)) for host in "acw"] == [["ca 0", "ca 1"], *[["ca 0"]] * 2]


@pytest.mark.parametrize(
    ("step", "host", "at"),
    [
        ("record the new CAs", "b", "write"),
        *((phase, "b", "start_job") for phase in PHASES),
        ("trust both CAs", "x", "change"),
        ("sign with the new CAs", "a", "change"),
        ("publish the CA for joining", "a", "run"),
        ("end the rotation", "c", "run"),
    ],
)
def test_a_killed_rotation_goes_on_with_the_same_cas_and_repeats_no_phase(build, step, host, at):
    site = build("three, kubeadm")
    trust = Trust(site.world)
    site.kill(step, host, at)
    first = site.do(ROTATE, None)
    assert site.is_killed
    second = site.do(ROTATE)
    assert_rotated(site)
    assert (site.world.rotations, sorted(trust.refusals)) == (1, [])
    restarted = {(each.job.step.name, each.host) for each in second.having("start")}
    assert restarted & set(phases_of(first)) == set()
    assert len({*phases_of(first), *phases_of(second)}) == 3 * len(PHASES) + 2 * 3


def test_afterwards_the_cluster_is_as_its_file_says_and_takes_a_node(build):
    site = build(security={"profile": "cis"})
    site.do(ROTATE)
    assert site.differences() == []
    site.edit({"hosts": {"y": {"roles": "worker"}}})
    starts = site.do("create").having("start")
    assert {each.host for each in starts if not each.what.startswith("kubexm-")} == {"y"}
    assert_rotated(site)
    site.do(ROTATE)
    assert_rotated(site, 2)


def test_the_service_account_key_changes_only_when_asked(build):
    site = build()
    before = [site["a"].read(f"{PKI}/sa.{kind}") for kind in ("key", "pub")]
    site.do(ROTATE)
    assert [site["a"].read(f"{PKI}/sa.{kind}") for kind in ("key", "pub")] == before
    site.kill("drop the old CAs", "a")
    site.do(f"{ROTATE} --service-account-key", None)
    assert site["a"].read(f"{PKI}/sa.pub") == f"sa 2\n{before[1]}"
    site.do(ROTATE)
    assert names_in(site["a"].read(f"{PKI}/sa.key")) == ["sa 2"]
    assert site["a"].read(f"{PKI}/sa.pub") == "sa 2\n"


def test_private_keys_are_in_no_script_and_on_no_worker(build):
    site = build("three, kubexm")
    site.kill("drop the old CAs", "a")
    run = site.do(f"{ROTATE} --service-account-key", None)
    key = site["a"].read(f"{PKI}/ca.key").splitlines()[1]
    assert [text for text in [*site.scripts, run.said] if key in text or "PRIVATE" in text] == []
    holders = {
        (machine.name, mode)
        for machine in site.world.machines.values()
        for text, mode in machine.files.values()
        if "PRIVATE KEY" in text
    }
    assert holders == {("a", 0o600), ("b", 0o600), ("c", 0o600)}


@pytest.fixture
def halfway(build):
    site = build()
    site.do("backup -o {here}/earlier.tar --force")
    site.kill("reissue the kubelet's certificates", "x")
    site.do(ROTATE, None)
    return site


@pytest.mark.parametrize("command", ["create", "upgrade", "certs renew", "reboot"])
def test_meanwhile_other_changes_are_refused(halfway, command):
    run = halfway.do(command, 2)
    assert "`certs rotate-ca`" in run.said and not run.events


def test_meanwhile_status_names_it_and_a_dead_node_can_be_removed(halfway):
    [problem] = halfway.do("status", 1).json["problems"]
    assert problem.startswith("the CAs' rotation is unfinished") and "`certs rotate-ca`" in problem
    halfway.do("remove-node x")
    halfway.edit({"hosts": {"x": None}})
    halfway.do(ROTATE)
    assert_rotated(halfway)


def test_it_cannot_take_up_the_service_account_key_halfway(halfway):
    run = halfway.do(f"{ROTATE} --service-account-key", 1)
    assert "begun without --service-account-key" in run.said and not run.events


def test_one_that_a_newer_kubexm_began_is_left_alone(halfway):
    record = json.loads(halfway["a"].read(kubexm.CA_ROTATION))
    halfway["a"].write(kubexm.CA_ROTATION, json.dumps({**record, "format": 2}), 0o600)
    run = halfway.do(ROTATE, 1)
    assert "begun by a newer kubexm" in run.said and not run.events


@pytest.mark.parametrize("is_finished", [False, True])
def test_an_earlier_backup_brings_the_old_cas_back_and_says_so(halfway, is_finished):
    if is_finished:
        halfway.do(ROTATE)
    run = halfway.do("restore {here}/earlier.tar")
    assert "Every kubeconfig and token that was valid then works again" in run.said
    assert [names_in(halfway[host].read(CA)) for host in "awx"] == [["ca 0"]] * 3
    assert {signer_of(halfway[host], KUBELET_CLIENT) for host in "wx"} == {"ca 0"}
    assert signer_of(halfway["a"], f"{PKI}/etcd/server.crt") == "etcd/ca 0"
    assert halfway.differences() == []


def test_a_backup_from_halfway_has_each_key_s_own_certificate(halfway):
    halfway.do("backup -o {here}/halfway.tar --force")
    keys = kubexm.Backup.open(halfway.folder / "halfway.tar").keys()
    assert names_in(keys[CA]) == names_in(keys[f"{PKI}/ca.key"]) == ["ca 1"]


@pytest.fixture
def with_pods(build):
    site = build()
    site.world.api.pods = [
        pod("web-5d-x", "ReplicaSet"),
        pod("db-0", "StatefulSet"),
        pod("tokenless", volume="settings"),
    ]
    return site


def test_pods_that_know_only_the_old_ca_are_named_while_it_still_serves(with_pods):
    run = with_pods.do(ROTATE, 1)
    assert "2 pods may know only the old CA" in run.said and "--restart-pods" in run.said
    assert "shop/web-5d-x deployment/web, shop/db-0 statefulset/db" in run.said
    assert (run.having("rollout"), signer_of(with_pods["a"], f"{PKI}/apiserver.crt")) == (
        [],
        "ca 0",
    )
    for each in with_pods.world.api.pods[:2]:
        each["metadata"]["uid"] += "-restarted"
    with_pods.do(ROTATE)
    assert_rotated(with_pods)


def test_the_rotation_s_own_restarts_are_not_blamed_for_those_pods(with_pods, monkeypatch):
    def rolls_out_slowly(install, read, c):
        if not c.memory.get("waited"):
            c.memory["waited"] = True
            raise kubexm.NotYet("it still rolls out", pause=0.001)
        return True

    monkeypatch.setattr(kubexm, "is_rolled_out", rolls_out_slowly)
    monkeypatch.setattr(kubexm, "restarting_programs", lambda model, c: "etcd has restarted")
    said = with_pods.do(ROTATE, 1).said
    assert "2 pods may know only the old CA" in said and "has restarted" not in said


def test_restart_pods_rolls_out_their_workloads(with_pods):
    run = with_pods.do(f"{ROTATE} --restart-pods")
    rolled = [each.what for each in run.having("rollout")]
    assert rolled == ["shop/deployment/web", "shop/statefulset/db"]
    assert_rotated(with_pods)


def test_a_pod_without_a_workload_takes_ignore_pods(with_pods):
    with_pods.world.api.pods.append(pod("bare"))
    assert "1 pod may know only the old CA" in with_pods.do(f"{ROTATE} --restart-pods", 1).said
    run = with_pods.do(f"{ROTATE} --ignore-pods")
    assert "only once they restart: shop/bare" in run.said and not run.having("rollout")
    assert_rotated(with_pods)


def test_it_asks_first(build):
    site = build()
    site.says_yes, site.answer = False, "yes\n"
    run = site.do(ROTATE, 2)
    assert "every kubeconfig stops working" in run.said and not run.events


def test_it_does_not_begin_with_a_control_plane_down(build):
    site = build("three, kubexm")
    site["c"].stop(API_SERVER)
    run = site.do(ROTATE, 2)
    assert "c is down or not up to date" in run.said and not run.events


def test_it_does_not_begin_where_the_file_names_a_ca_file_of_its_own(build):
    site = build()
    site.edit({"kubernetes": {"apiserverArgs": {"kubelet-certificate-authority": CA}}})
    run = site.do(ROTATE, 2)
    assert "whose files kubexm cannot rotate" in run.said and not run.events
