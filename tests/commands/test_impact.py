"""What a check, and a run before it begins, say of restarts, drains and the API."""

import contextlib
import copy
import io
import json
import re

import pytest
from test_drains import SCRATCH, pod

import kubexm as k
from support import hosts
from support.history import write_bundle
from support.operating import THREE_AND_TWO, Site

PLAIN = {"security": {"profile": "none"}, "kubernetes": {"autoRenewCerts": False}}
AWAY, AVAILABLE = "The API will be away for a while.", "The API stays available."
API_FLAG = {"kubernetes": {"apiserverArgs": {"v": "7"}}}
SCHEDULER_FLAG = {"kubernetes": {"schedulerArgs": {"v": "7"}}}
KUBELET_FLAG = {"kubernetes": {"kubeletArgs": {"v": "7"}}}
ETCD_FLAG = {"etcd": {"extraArgs": {"log-level": "debug"}}}


class Settled(Site):
    """Its cluster has every object that was applied, and its hosts have the bundle's programs."""

    def __init__(self, *arguments, **spec):
        self.markers = {}
        super().__init__(*arguments, **spec)
        self.replies["|| echo 0"] = ""
        # No node is in maintenance, and only one with work to do is to begin any.
        self.replies[f"test -e {k.MAINTENANCE} || ! {{ false; }}"] = ""
        self.replies[f"test -e {k.MAINTENANCE}"] = k.Reply(1, "", "")

    def read_script(self, host, script):
        super().read_script(host, script)
        self.markers.update(re.findall(r'"data": \{"([\w-]+)": "(\w{64})"\}', script))

    def api_objects(self):
        markers = {"kind": "ConfigMap", "metadata": {"name": "kubexm"}, "data": self.markers}
        return {"items": [*super().api_objects()["items"], markers]}

    def answer(self, connector, script, *rest, **options):
        if "get nodes --" in script:
            return k.Reply(0, json.dumps(super().api_objects()), "")
        return super().answer(connector, script, *rest, **options)

    def change(self, sections):
        with self.editing() as spec:
            for name, keys in sections.items():
                spec.setdefault(name, {}).update(keys)

    def streams(self, command, status):
        """Return the command's standard output and its standard error."""
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            found = self.run(*command.split())
        assert found == status, out.getvalue() + err.getvalue()
        return out.getvalue(), err.getvalue()

    def checked(self, command="create"):
        """Return the impact that `--check --json` gives."""
        command += f" --bundle {self.bundle} --check --json"
        return json.loads(self.streams(command, k.EXIT_WOULD_CHANGE)[0])["impact"]

    def bring_new_programs(self):
        self.replies["|| echo 0"] = " ".join(map(str, range(50)))

    def have_budget(self, pods, allowed=0):
        """Let the cluster have one disruption budget, which selects these pods."""
        budget = {
            "metadata": {"namespace": "shop", "name": "keep-one"},
            "spec": {"selector": {"matchLabels": {"app": "db"}}},
            "status": {"disruptionsAllowed": allowed},
        }
        self.replies["get poddisruptionbudgets"] = json.dumps({"items": [budget]})
        self.replies["get pods -n shop --selector=app=db"] = json.dumps({"items": pods})


@pytest.fixture
def one(tmp_path):
    return Settled(tmp_path, **PLAIN)


@pytest.fixture
def three(tmp_path):
    return Settled(tmp_path, THREE_AND_TWO, **PLAIN)


def group(names, *restarts, drains=False):
    return {"hosts": list(names), "restarts": list(restarts), "drains": drains}


def impact(*groups, **more):
    nothing = {"rollouts": [], "blockers": [], "losses": [], "apiAway": False}
    nothing.update(laterUpgrades=[], removedApis=[])
    return {"groups": list(groups), **nothing, **more}


def block(said):
    """Return the lines from "Impact:" to the verdict on the API, which must be there once."""
    [found] = re.findall(r"^Impact:\n.*?^The API [^\n]*", said, re.MULTILINE | re.DOTALL)
    return found.splitlines()[1:]


def test_a_run_that_interrupts_nothing_says_nothing_of_it(three):
    assert three.checked() == impact()
    assert "Impact" not in three.do(f"create --bundle {three.bundle} --check", k.EXIT_WOULD_CHANGE)
    assert "Impact" not in three.do(f"create --bundle {three.bundle}")


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (API_FLAG, impact(group("abc", "kube-apiserver"))),
        (SCHEDULER_FLAG, impact(group("abc", "kube-scheduler"))),
        (KUBELET_FLAG, impact(group("abcwx", "kubelet"))),
        (ETCD_FLAG, impact(group("abc", "etcd"))),
        (
            {**KUBELET_FLAG, **ETCD_FLAG},
            impact(group("abc", "etcd", "kubelet"), group("wx", "kubelet")),
        ),
        ({"kubernetes": {"proxyMode": "nftables"}}, impact(rollouts=["kube-proxy"])),
    ],
    ids=["api", "scheduler", "kubelet", "etcd", "two groups", "kube-proxy"],
)
def test_a_check_names_just_what_restarts(three, change, wanted):
    three.change(change)
    disks = copy.deepcopy(three.disks)
    assert three.checked() == wanted
    assert {name: three.disks[name] for name in disks} == disks


@pytest.mark.parametrize(
    ("change", "is_away"),
    [(API_FLAG, True), (ETCD_FLAG, True), (SCHEDULER_FLAG, False), (KUBELET_FLAG, False)],
    ids=["api", "etcd", "scheduler", "kubelet"],
)
def test_a_lone_control_plane_has_none_to_stand_in(one, change, is_away):
    one.change(change)
    assert one.checked()["apiAway"] == is_away
    said = one.do(f"create --bundle {one.bundle} --check", k.EXIT_WOULD_CHANGE)
    assert block(said)[-1] == (AWAY if is_away else AVAILABLE)


def test_nor_has_the_last_one_that_serves(three):
    three.change(API_FLAG)
    three.probes["b"] = {"serving": ""}
    assert not three.checked()["apiAway"]
    three.probes["c"] = {"serving": ""}
    assert three.checked()["apiAway"]


def test_a_check_shows_the_diff_and_then_the_impact(three):
    three.change({**KUBELET_FLAG, **ETCD_FLAG})
    out, _ = three.streams(f"create --bundle {three.bundle} --check", k.EXIT_WOULD_CHANGE)
    assert re.search(r'^ +\+.*"--log-level=debug"', out[: out.index("Impact:")], re.MULTILINE)
    assert block(out) == [
        "  a, b, c: restarts etcd, kubelet",
        "  w, x: restarts kubelet",
        AVAILABLE,
    ]


def test_a_real_run_says_it_on_stderr_and_the_next_has_nothing_to_say(one):
    one.change(ETCD_FLAG)
    checked = one.checked()
    out, err = one.streams(f"create --bundle {one.bundle} --json", 0)
    assert block(err) == ["  a: restarts etcd", AWAY]
    assert json.loads(out)["impact"] == checked == impact(group("a", "etcd"), apiAway=True)
    assert {host for host, _ in one.sent("restart etcd")} == {"a"}
    assert "Impact" not in one.do(f"create --bundle {one.bundle}")


def test_it_comes_before_the_question_and_before_any_work(three):
    three.bring_new_programs()
    three.pods = [pod("db", volumes=SCRATCH)]
    said = three.refused(f"upgrade --bundle {three.bundle}")
    assert said.index("Impact:") < said.index("Draining deletes 1 pod")
    assert said.count("shop/db on w") == 1


def test_a_limit_narrows_it(three):
    three.change(KUBELET_FLAG)
    assert three.checked("create --limit w") == impact(group("w", "kubelet"))


def test_a_host_that_has_yet_to_join_has_nothing_to_interrupt(three):
    del three.disks["x"]
    assert three.checked() == impact()


def test_an_upgrade_drains_only_for_new_programs(three):
    assert three.checked("upgrade") == impact()
    three.bring_new_programs()
    assert three.checked("upgrade") == impact(
        group("abc", "containerd", "etcd", "kubelet", drains=True),
        group("wx", "containerd", "kubelet", drains=True),
    )
    said = three.do(f"upgrade --bundle {three.bundle} --check", k.EXIT_WOULD_CHANGE)
    assert "  w, x: drains the node; restarts containerd, kubelet" in block(said)
    assert re.search(r"containerd: .* becomes .* \(SHA-256 \w{12}\)", said)


def test_a_new_version_restarts_the_control_plane_and_rolls_out_kube_proxy(one):
    one.bundle = write_bundle(k, one.folder / "newer", "v1.34.4")
    one.bring_new_programs()
    found = one.checked("upgrade")
    assert set(found["groups"][0]["restarts"]) >= set(k.CONTROL_PLANE_IMAGES)
    assert found["apiAway"] and "kube-proxy" in found["rollouts"]


def test_a_restore_takes_the_api_away_however_many_serve(three):
    [backup] = k.automatic_backups(three.cluster.work_dir)
    assert block(three.refused(f"restore {backup}"))[-1] == AWAY


def test_blockers_and_losses_are_those_on_the_nodes_that_are_drained(three):
    three.pods = [pod("cache", volumes=SCRATCH), pod("other", volumes=SCRATCH, node="x")]
    three.have_budget([pod("db-0"), pod("db-1", node="x")])
    blocker = "shop/db-0 on w: its budget keep-one allows no eviction"
    loss = "shop/cache on w loses its emptyDir data (cache)"
    wanted = impact(group("w", drains=True), blockers=[blocker], losses=[loss])
    assert three.checked("remove-node w") == wanted
    assert block(three.do("remove-node w --check", k.EXIT_WOULD_CHANGE)) == [
        "  w: drains the node",
        *("1 pod would block a drain:", f"  {blocker}"),
        *("1 pod would be lost, or lose data:", f"  {loss}"),
        AVAILABLE,
    ]
    assert f"  {blocker}" in block(three.do("remove-node w --yes"))


def test_a_budget_blocks_only_a_drain_and_only_while_it_allows_no_eviction(three):
    three.have_budget([pod("db-0")], allowed=1)
    assert three.checked("remove-node w")["blockers"] == []
    three.have_budget([pod("db-0")])
    three.change(KUBELET_FLAG)
    assert three.checked() == impact(group("abcwx", "kubelet"))


def test_a_pod_that_no_drain_waits_for_blocks_nothing(three):
    three.have_budget([pod("agent", "DaemonSet"), pod("done", phase="Succeeded")])
    assert three.checked("remove-node w")["blockers"] == []


def test_an_api_that_cannot_list_the_budgets_hides_no_drain(three):
    three.replies["get poddisruptionbudgets"] = k.Reply(1, "", "connection refused")
    assert three.checked("remove-node w") == impact(group("w", drains=True))


def test_a_selector_is_written_as_kubectl_takes_it():
    expressions = [
        {"key": "a", "operator": "In", "values": ["1", "2"]},
        {"key": "b", "operator": "NotIn", "values": ["3"]},
        {"key": "c", "operator": "Exists"},
        {"key": "d", "operator": "DoesNotExist"},
    ]
    selector = {"matchLabels": {"app": "db"}, "matchExpressions": expressions}
    assert k.label_selector(selector) == "app=db,a in (1,2),b notin (3),c,!d"
    assert k.label_selector({}) == ""


def test_a_worker_s_first_haproxy_is_no_restart(tmp_path):
    site = hosts.Site.built(tmp_path, hosts.SHAPES["one, kubexm"])
    site.edit({"hosts": {name: {"roles": "master"} for name in "bc"}})
    said = site.do("create").said
    assert "Impact:" in said and "restarts haproxy" not in said
    assert k.HAPROXY_MANIFEST in site["w"].files
