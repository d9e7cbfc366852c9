"""NetworkPolicies are enforced, refused or knowingly ignored, and what a change of that does."""

import itertools
import json

import pytest

import kubexm as k
from support import hosts_objects
from support.hosts import NEXT_VERSION, SHAPES, Site, merged
from support.hosts_state import KUBE_ROUTER
from support.planning import write_cluster

MODES = ("enforce", "external", "none", "ignore")
ROUTER = {
    f"{kind}/kubexm-kube-router"
    for kind in ("serviceaccount", "clusterrole", "clusterrolebinding", "daemonset")
}
REFUSAL = {f"validatingadmissionpolicy{b}/kubexm-no-network-policies" for b in ("", "binding")}
# The objects of each mode, and the hosts that have kube-router's rules.
IN_EFFECT = {
    "enforce": (ROUTER, "awx"),
    "external": (set(), ""),
    "none": (REFUSAL, ""),
    "ignore": (set(), ""),
}
APPLY, CLEAR = "apply network.policy", "remove kube-router's rules"


def policy(mode):
    return {"network": {"policy": mode}}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    return lambda mode=None: Site.built(folder, merged(SHAPES["one, kubexm"], policy(mode)))


def in_effect(site):
    ruled = "".join(name for name, each in site.world.machines.items() if each.has_policy_rules)
    return site.world.api.objects.keys() & (ROUTER | REFUSAL), ruled


def as_an_earlier_release_left_it(site):
    """`site` has the mode ignore, which makes no object."""
    site.edit(policy(None))
    for marker in ("network-policy", "apply-network-policy"):
        del site.world.api.markers[marker]
    for machine in map(site.__getitem__, "awx"):
        record = json.loads(machine.read(k.RECORD))
        del record["networkPolicy"]
        machine.files[k.RECORD] = (json.dumps(record), machine.files[k.RECORD][1])
    return site


def add_policies(site):
    specs = {
        "closed": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
        "db": {
            "podSelector": {"matchLabels": {"app": "db"}},
            "policyTypes": ["Ingress"],
            "ingress": [{}, {}],
        },
    }
    for name, spec in specs.items():
        metadata = {"name": name, "namespace": "shop"}
        item = k.api_object(metadata, "networking.k8s.io/v1", "NetworkPolicy", spec=spec)
        site.world.api.objects.update(hosts_objects.objects_in(json.dumps(item)))


# The default.


@pytest.mark.parametrize(
    ("plugin", "mode", "objects"),
    [
        ("bridge", "enforce", ROUTER),
        ("flannel", "enforce", ROUTER),
        ("calico", "enforce", set()),
        ("none", "external", set()),
    ],
)
def test_a_new_cluster_enforces_by_whatever_its_network_has(tmp_path, plugin, mode, objects):
    site = Site(tmp_path, merged(SHAPES["one, kubexm"], {"network": {"plugin": plugin}}))
    assert "nothing enforces" not in site.do("create").said
    assert (site.world.api.markers["network-policy"], in_effect(site)[0]) == (mode, objects)


def test_an_older_bundle_makes_a_cluster_that_refuses_until_it_is_asked(tmp_path):
    site = Site(tmp_path, SHAPES["one, kubexm"])
    site.has_kube_router = False
    assert "nothing enforces NetworkPolicies here" in site.do("create").said
    assert in_effect(site) == IN_EFFECT["none"]
    site.has_kube_router = True
    site.do("create")
    assert in_effect(site) == IN_EFFECT["none"]
    site.edit(policy("enforce"))
    site.do("create")
    assert in_effect(site) == IN_EFFECT["enforce"]


@pytest.mark.parametrize("mode", [None, "enforce"])
def test_a_bundle_without_kube_router_never_ends_enforcement(build, mode):
    site = build(mode)
    site.has_kube_router = False
    run = site.do("create", status=1)
    assert "lacks the image docker.io/cloudnativelabs/kube-router" in run.said and not run.events


@pytest.mark.parametrize("command", ["create", "upgrade"])
def test_an_older_cluster_never_begins_to_block_by_itself(build, command):
    site = as_an_earlier_release_left_it(build("ignore"))
    site.version = NEXT_VERSION if command == "upgrade" else site.version
    site.do(command)
    assert in_effect(site) == IN_EFFECT["none"]


@pytest.mark.parametrize("mode", MODES)
def test_without_the_key_a_cluster_goes_on_enforcing_or_else_refuses(build, mode):
    site = build(mode)
    site.edit(policy(None))
    site.do("create")
    assert in_effect(site) == IN_EFFECT["enforce" if mode == "enforce" else "none"]


# A change.


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(MODES, 2)))
def test_a_change_leaves_only_what_the_new_mode_needs(build, old, new):
    site = build(old)
    assert in_effect(site) == IN_EFFECT[old]
    site.edit(policy(new))
    assert site.differences()
    assert not site.do("create --check", status=3).events
    site.do("create")
    assert (in_effect(site), site.differences()) == (IN_EFFECT[new], [])
    site.do("create --check")


@pytest.mark.parametrize("then", ["goes on", "turns back"])
@pytest.mark.parametrize(
    ("old", "new", "step", "host", "at"),
    [
        ("none", "enforce", APPLY, "a", "run"),
        ("enforce", "none", APPLY, "a", "run"),
        ("enforce", "none", APPLY, "", "change"),
        ("enforce", "ignore", CLEAR, "w", "run"),
    ],
)
def test_a_killed_change_ends_as_the_file_says(build, old, new, step, host, at, then):
    site = build(old)
    site.edit(policy(new))
    site.kill(step, host, at)
    site.do("create", None)
    assert site.is_killed
    wanted = new if then == "goes on" else old
    site.edit(policy(wanted))
    site.do("create")
    assert in_effect(site) == IN_EFFECT[wanted]


@pytest.mark.parametrize(("mode", "gone"), [("enforce", KUBE_ROUTER), ("none", min(REFUSAL))])
def test_a_deleted_object_is_put_back(build, mode, gone):
    site = build(mode)
    del site.world.api.objects[gone]
    site.do("create")
    assert in_effect(site) == IN_EFFECT[mode]


@pytest.mark.parametrize(("old", "new"), [("none", "enforce"), ("enforce", "ignore")])
def test_enforcement_changes_only_on_all_hosts(build, old, new):
    site = build(old)
    site.edit(policy(new))
    run = site.do("create --limit w", status=2)
    assert "network.policy can change only on all hosts" in run.said and not run.events


def test_a_limit_lets_a_node_join_an_older_cluster_and_an_enforcing_one(build):
    older = as_an_earlier_release_left_it(build("ignore"))
    for site, effect in ((older, (set(), "")), (build(), (ROUTER, "awxy"))):
        site.edit({"hosts": {"y": {"roles": "worker"}}})
        site.do("create --limit y")
        assert in_effect(site) == effect


def test_remove_node_starts_no_kube_router_whose_image_it_cannot_bring(build):
    site = build("none")
    site.edit(policy("enforce"))
    site.do("remove-node x")
    assert in_effect(site) == IN_EFFECT["none"]
    site.edit({"hosts": {"x": None}})
    assert site.differences()
    site.do("create")
    assert in_effect(site) == (ROUTER, "aw")


# What the operator is told.


def test_a_check_says_what_enforcing_would_begin_to_block(build):
    site = build("ignore")
    add_policies(site)
    site.edit(policy("enforce"))
    run = site.do("create --check", status=3)
    assert "kube-router" in run.json["impact"]["rollouts"]
    for line in (
        "NetworkPolicies are to be enforced, and begin to block:",
        "shop/closed: all ingress, and all egress, for every pod there",
        "shop/db: all ingress but for its 2 rules, for the pods with app=db",
    ):
        assert line in run.said


@pytest.mark.parametrize("mode", [*MODES, "older"])
def test_status_names_the_policies_that_nothing_enforces(build, mode):
    site = as_an_earlier_release_left_it(build("ignore")) if mode == "older" else build(mode)
    add_policies(site)
    site.edit(policy("enforce"))  # only what is in effect counts
    status, is_enforced = site.do("status", None).json, mode in ("enforce", "external")
    assert status["unenforcedPolicies"] == ([] if is_enforced else ["shop/closed", "shop/db"])
    line = "Nothing enforces the NetworkPolicies shop/closed, shop/db; see network.policy"
    assert (line in k.status_text(status)) != is_enforced


def test_status_names_a_node_whose_kube_router_does_not_run(build):
    site = build()
    site["w"].images.clear()
    problems = site.do("status", status=1).json["problems"]
    assert [each for each in problems if "kube-router" in each] == [
        "w: kube-router: ImagePullBackOff"
    ]


# The objects and the rules.


def policies_of(folder, version="v1.34.3", **spec):
    return k.Installation(k.make_model(write_cluster(folder, **spec), {}, None, version)).policies


def test_kube_router_only_enforces_and_only_reads(tmp_path):
    kubernetes = {"apiserverArgs": ["service-node-port-range=20000-20999"]}
    policies = policies_of(
        tmp_path, network={"kubeServiceCIDR": "10.7.0.0/16"}, kubernetes=kubernetes
    )
    _, role, _, daemon_set = policies.kube_router_objects()
    assert {verb for rule in role["rules"] for verb in rule["verbs"]} == {"get", "list", "watch"}
    assert set(daemon_set["spec"]["template"]["spec"]["containers"][0]["args"]) >= {
        *("--run-firewall=true", "--run-router=false", "--run-service-proxy=false"),
        *("--enable-cni=false", "--service-cluster-ip-range=10.7.0.0/16"),
        "--service-node-port-range=20000-20999",
    }


def test_only_new_policies_are_refused_and_the_message_names_the_key(tmp_path):
    guard, binding = policies_of(tmp_path).refusing_objects()
    (rule,) = guard["spec"]["matchConstraints"]["resourceRules"]
    assert (rule["operations"], rule["resources"]) == (["CREATE"], ["networkpolicies"])
    assert "network.policy" in guard["spec"]["validations"][0]["message"]
    assert binding["spec"] == {
        "policyName": guard["metadata"]["name"],
        "validationActions": ["Deny"],
    }
    assert policies_of(tmp_path, "v1.29.4").refusing_objects() == []


def test_clearing_kube_routers_rules_spares_those_of_the_network():
    saved = """\
*filter
:KUBE-FORWARD - [0:0]
:KUBE-ROUTER-FORWARD - [0:0]
:KUBE-POD-FW-A - [0:0]
-A FORWARD -m comment --comment "cali:abc" -j ACCEPT
-A FORWARD -j KUBE-ROUTER-FORWARD
-A FORWARD -j KUBE-FORWARD
-A KUBE-ROUTER-FORWARD -j KUBE-POD-FW-A
COMMIT
"""
    assert k.rule_removals(saved, k._POLICY_CHAINS).splitlines() == [
        *("*filter", "-D FORWARD -j KUBE-ROUTER-FORWARD"),
        *(f"-{verb} KUBE-{name}" for verb in "FX" for name in ("ROUTER-FORWARD", "POD-FW-A")),
        "COMMIT",
    ]
    assert '-D FORWARD -m comment --comment "cali:abc"' in k.rule_removals(saved, k._OUR_CHAINS)
