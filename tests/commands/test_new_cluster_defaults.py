"""A new cluster gets what `init` writes, a running one keeps what it has, and no flag undoes it."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
import test_cli

import kubexm as k
from support.planning import prepare, running, write_cluster

cli, scratch = test_cli.cli, test_cli.scratch

ROLES = {"a": "master", "w": "worker"}
PROFILE = {"CisProfile", "EtcdUser", "AuditLog", "Encryption", "KubeletCertificates"}


def file_with(profile=None, renews=None, kubernetes=None, **spec):
    kubernetes = {"autoRenewCerts": renews, **(kubernetes or {})}
    spec.update(security={"profile": profile}, kubernetes=kubernetes)
    return write_cluster(Path.cwd(), ROLES, **spec)


def traits(model):
    """The parts of the profile that it has, and whether it has the timer that renews."""
    install = k.Installation(model)
    daemons = install.find(k.RenewalTimer).daemons(model.primary)
    files = [file.path for daemon in daemons for file in daemon.files]
    parts = {type(each).__name__ for each in k.hardening(model)}
    if install.approver.is_wanted():
        parts.add("KubeletCertificates")
    return parts, any("kubexm-renew" in path for path in files)


def as_hosts_report(states, marks="", without=()):
    """The states, through their records' text, which lacks the keys `without`."""
    found = {}
    for name, state in states.items():
        record = {key: value for key, value in state.record.to_json().items() if key not in without}
        probes = defaultdict(str, record=json.dumps(record), marks=f"joined {marks}", serving="ok")
        found[name] = k.HostState.read(name, probes)
    return found


def test_a_bare_file_gets_what_init_writes(cli):
    assert cli("init 192.0.2.1 192.0.2.2 -o init.yaml")[0] == 0
    written, bare = (k.make_model(each, {}) for each in (k.load_cluster("init.yaml"), file_with()))
    assert traits(bare) == traits(written) == (PROFILE, True)
    assert (bare.spec.security, bare.spec.kubernetes) == (
        written.spec.security,
        written.spec.kubernetes,
    )


def test_each_default_has_its_own_way_out():
    assert traits(k.make_model(file_with("none"), {})) == (set(), True)
    assert traits(k.make_model(file_with(renews=False), {})) == (PROFILE, False)


def test_the_defaults_of_one_model_do_not_stay_in_the_file():
    plain, bare = running(file_with("none", False)), file_with()
    assert traits(k.make_model(bare, {})) == (PROFILE, True)
    assert traits(k.make_model(bare, plain)) == (set(), False)


@pytest.mark.parametrize("renews", [False, True])
@pytest.mark.parametrize(("profile", "parts"), [("none", set()), ("cis", PROFILE)])
def test_a_running_cluster_keeps_what_it_was_made_with(profile, parts, renews):
    states = as_hosts_report(running(file_with(profile, renews)))
    assert traits(k.make_model(file_with(), states)) == (parts, renews)
    with_a_new_worker = {"a": states["a"], "w": k.HostState()}
    assert traits(k.make_model(file_with(), with_a_new_worker)) == (parts, renews)


@pytest.mark.parametrize(
    ("marks", "kept"),
    [
        ("", (set(), False)),
        ("renews", (set(), True)),
        ("cis", (PROFILE, False)),
        ("cis renews", (PROFILE, True)),
    ],
)
def test_with_an_older_record_the_host_shows_what_it_has(marks, kept):
    states = running(file_with("none", False))
    states = as_hosts_report(states, marks, without=("profile", "autoRenewCerts"))
    assert traits(k.make_model(file_with(), states)) == kept


def test_a_control_plane_speaks_for_an_older_cluster():
    """Workers never had the timer."""
    states, old = running(file_with("none", True)), ("profile", "autoRenewCerts")
    a, w = as_hosts_report(states, "renews", old)["a"], as_hosts_report(states, "", old)["w"]
    for order in ({"a": a, "w": w}, {"w": w, "a": a}):
        assert traits(k.make_model(file_with(), order)) == (set(), True)


def test_a_record_that_says_it_wins_over_what_the_host_shows():
    states = as_hosts_report(running(file_with("none", False)), "cis renews")
    assert traits(k.make_model(file_with(), states)) == (set(), False)


def test_the_file_wins_over_the_record():
    plain, hardened = running(file_with("none", False)), running(file_with())
    assert traits(k.make_model(file_with("cis", True), plain)) == (PROFILE, True)
    parts, renews = traits(k.make_model(file_with("none", False), hardened))
    assert "CisProfile" not in parts and not renews


def test_a_restore_onto_fresh_hosts_keeps_what_the_backup_had():
    saved = running(file_with("none", False))["a"].record
    assert traits(k.make_model(file_with(), {}, saved=saved)) == (set(), False)


# Flags that undo the profile.

ANONYMOUS = {"authentication": {"anonymous": {"enabled": True}}}
UNDOING = [
    {"kubernetes": {"apiserverArgs": ["profiling"]}},
    {"kubernetes": {"apiserverArgs": ["--profiling=1"]}},
    {"kubernetes": {"apiserverArgs": ["authorization-mode=AlwaysAllow"]}},
    {"kubernetes": {"apiServer": {"authorizationModes": ["RBAC"]}}},
    {"kubernetes": {"apiserverArgs": ["enable-admission-plugins=AlwaysAdmit"]}},
    {"kubernetes": {"apiserverArgs": ["disable-admission-plugins=NodeRestriction"]}},
    {"kubernetes": {"apiserverArgs": ["tls-cipher-suites=TLS_RSA_WITH_AES_128_CBC_SHA"]}},
    {"kubernetes": {"apiserverArgs": ["kubelet-certificate-authority="]}},
    {"kubernetes": {"controllerManagerArgs": {"use-service-account-credentials": False}}},
    {"kubernetes": {"schedulerArgs": ["bind-address=0.0.0.0"]}},
    {"kubernetes": {"kubeletArgs": ["anonymous-auth=true"]}},
    {"kubernetes": {"kubeletArgs": ["rotate-server-certificates=false"]}},
    {"kubernetes": {"featureGates": {"RotateKubeletServerCertificate": False}}},
    {"kubernetes": {"kubeletConfiguration": {"readOnlyPort": 10255}}},
    {"kubernetes": {"kubeletConfiguration": {"authorization": {"mode": "AlwaysAllow"}}}},
    {"kubernetes": {"kubeletConfiguration": ANONYMOUS}},
    {"pools": {"worker": {"kubeletConfiguration": ANONYMOUS}}},
    {"pools": {"worker": {"kubeletArgs": ["read-only-port=10255"]}}},
    {"etcd": {"extraArgs": ["client-cert-auth=false"]}},
]


@pytest.mark.parametrize("spec", UNDOING, ids=json.dumps)
def test_a_flag_that_undoes_the_profile_is_refused(cli, spec):
    for profile in (None, "cis"):
        file_with(profile, **spec)
        for command in ("validate", "create --dry-run"):
            status, _, err = cli(f"{command} -f c.json")
            assert status == 2 and err.count("undoes the CIS profile") == 1
    for way_out in ({"profile": "none"}, {"preflight": {"skip": ["profile"]}}):
        file_with(**way_out, **spec)
        assert cli("validate --strict -f c.json")[0] == 0


def test_a_flag_that_agrees_with_the_profile_passes(cli):
    kubernetes = {
        "apiserverArgs": ["profiling=false", "authorization-mode=Node,RBAC,Webhook"],
        "schedulerArgs": ["bind-address=127.0.0.1"],
        "kubeletArgs": ["read-only-port=0", f"tls-cipher-suites={','.join(k.STRONG_CIPHERS)}"],
        "kubeletConfiguration": {"authentication": {"anonymous": {"enabled": False}}},
    }
    file_with(kubernetes=kubernetes)
    assert cli("validate --strict -f c.json")[0] == 0


def test_such_a_flag_stops_neither_a_cluster_without_the_profile_nor_a_chore(cli):
    plain = running(file_with("none"))
    cluster = file_with(kubernetes={"schedulerArgs": ["bind-address=0.0.0.0"]})
    assert prepare("create", cluster, plain).is_running
    with pytest.raises(k.InputError, match="undoes the CIS profile"):
        prepare("create", cluster, running(cluster))
    for command in ("backup -o b.tar", "delete", "certs renew", "reboot"):
        assert cli(f"{command} --dry-run -f c.json")[0] == 0


@pytest.mark.parametrize("profile", ["cis", "none"])
@pytest.mark.parametrize(
    ("listed", "enabled"),
    [
        ("PodSecurity", "NodeRestriction,PodSecurity"),
        ("PodSecurity,NodeRestriction", "PodSecurity,NodeRestriction"),
        ("", "NodeRestriction"),
    ],
)
def test_node_restriction_stays_among_the_admission_plugins(profile, listed, enabled):
    kubernetes = {"apiserverArgs": [f"enable-admission-plugins={listed}"]}
    made = k.Installation(k.make_model(file_with(profile, kubernetes=kubernetes), {}))
    assert made.control_plane.flags()[k.API_SERVER]["enable-admission-plugins"] == enabled
