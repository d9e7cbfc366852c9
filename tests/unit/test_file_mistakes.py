"""Nothing in a cluster file is dropped: what would be is a mistake, and each is told once."""

import json
from pathlib import Path

import pytest
import test_cli
import test_cluster_file
from test_cluster_file import HEAD

import kubexm
from support.planning import prepare, running, write_cluster

cli, scratch = test_cli.cli, test_cli.scratch
forget_secrets = test_cluster_file.forget_secrets

KUBEKEY = "apiVersion: kubekey.kubesphere.io/v1alpha2\nkind: Cluster\n"
EXTERNAL = "type: external, external: {endpoints: 'https://192.0.2.9:2379'}"


def spec(*lines):
    return HEAD + "".join(f"  {line}\n" for line in lines)


def host(keys):
    """The line of a third host, which must come first among those given to `spec`."""
    return f"  - {{{keys}}}"


def name_of(value):
    return value.replace(HEAD, "").strip()[-70:] if isinstance(value, str) else None


@pytest.fixture
def problems(cli):
    """The mistakes that `validate` finds in a text, each as `place: error; fix`."""

    def problems(text):
        Path("c.yaml").write_text(text)
        status, out, _ = cli("validate --json -f c.yaml")
        found = json.loads(out).get("problems", [])
        assert status == (2 if found else 0)
        return [f"{each['place']}: {each['error']}; {each['fix']}" for each in found]

    return problems


# Which commands a mistake stops.

APPLYING = ["create", "add-nodes", "upgrade", "remove-node b", "restore b.tar"]
CHORES = ["delete", "backup -o b.tar", "certs renew", "etcd defrag", "reboot", "stop", "start"]
MISTAKES = {
    "system: {preInstall: [{name: wipe, bash: 'true', roles: [worker]}]}": "did you mean role?",
    "security:\n  profile: cis": "security.profile",
    "network: {calico: {vxlanMode: Always}}": "network.plugin is bridge",
    "system: {debs: {jq: 1}}": "spec.system.debs",
    "artifacts: {architectures: sparc}": "write amd64 or arm64",
    "addons: [{name: x}]": "so it needs sources",
    "registry: {registryMirrors: ['https://me:pw@mirror.example']}": "under registry.auths",
    "registry: {insecureRegistries: [10.0.0.0/8]}": "containerd takes no range",
    "network: {plugin: calico, policy: none}": "Calico always enforces",
    "network: {plugin: none, policy: enforce}": "write external",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_stops_each_command_that_applies_the_file(cli, line):
    Path("c.yaml").write_text(spec(line))
    for command in ("validate", "preflight", "bundle build -o b.tar", "bundle push", *APPLYING):
        status, out, err = cli(f"{command} -f c.yaml")
        assert (status, out) == (2, ""), command
        assert "has 1 mistake:" in err and MISTAKES[line] in err, command
    assert not Path(".kubexm").exists()


@pytest.mark.parametrize("line", MISTAKES)
def test_a_chore_names_the_mistake_and_goes_on(cli, line):
    Path("c.yaml").write_text(spec(line))
    for command in (*CHORES, "kubeconfig", "support -o s.tar.gz"):
        status, _, err = cli(f"{command} --dry-run -f c.yaml")
        assert status == 0 and "warning: " in err and MISTAKES[line] in err, command


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("etcd defrag", "etcd: {quotaBackendBytes: 8Gi}"),
        ("certs renew", "kubernetes: {certificateValidity: 12m}"),
        ("certs renew", "kubernetes: {certificateValidity: 365}"),
        ("certs renew", "certs: {certDuration: 12m}"),
    ],
)
def test_a_chore_stops_at_a_mistake_in_the_one_setting_that_it_applies(cli, command, line):
    Path("c.yaml").write_text(spec(line))
    assert cli(f"{command} --dry-run -f c.yaml")[:2] == (2, "")


# Unknown keys.


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (HEAD + "zzz: 1\n", "zzz"),
        (HEAD.replace("{name: demo}", "{name: demo, zzz: 1}"), "metadata.zzz"),
        (spec("zzz: 1"), "spec.zzz"),
        (spec("zzz:"), "spec.zzz"),
        (spec(host("name: c, address: 192.0.2.13, roles: worker, zzz: 1")), "spec.hosts[2].zzz"),
        (spec("global: {jumpHost: {address: gate, zzz: 1}}"), "spec.global.jumpHost.zzz"),
        (spec("pools: {worker: {zzz: 1}}"), "spec.pools.worker.zzz"),
        (spec("registry: {auths: {hub: {zzz: 1}}}"), "spec.registry.auths.hub.zzz"),
        (KUBEKEY + spec("kubernetes: {zzz: 1}"), "spec.kubernetes.zzz"),
    ],
    ids=name_of,
)
def test_an_unknown_key_is_a_mistake_at_any_depth(problems, text, place):
    (only,) = problems(text)
    assert only.startswith(f"{place}: unknown key; ")


def test_every_section_refuses_an_unknown_key(tmp_path):
    for section in kubexm._SPEC.sections:
        value = {"zzz": 1}
        for part in reversed(section.split(".")):
            value = {part: value}
        cluster = write_cluster(tmp_path, **value)
        places = [each.place for each in cluster.at().reading.mistakes()]
        assert f"spec.{section}.zzz" in places


def test_a_misplaced_section_is_told_where_it_belongs(problems):
    (only,) = problems(spec("kubernetes: {network: {plugin: flannel}}"))
    assert "spec.network" in only.partition("; ")[2]


def test_an_x_key_may_hold_anchors(problems):
    assert problems(spec("x-login: &login {user: ops}", "global: {<<: *login}")) == []
    assert kubexm.load_cluster("c.yaml").hosts[0].login.user == "ops"


def test_a_second_document_is_named_for_what_it_is(problems):
    config = "apiVersion: kubekey.kubesphere.io/v1\nkind: Config\nspec: {cni: {type: cilium}}\n"
    (only,) = problems(f"{KUBEKEY}{HEAD}---\n{config}")
    assert "a KubeKey v4 Config, and would be ignored" in only


# Keys that are set and would be ignored.

ETCD_HOSTS = [host(f"name: e{n}, address: 192.0.2.2{n}, roles: etcd") for n in range(3)]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (spec("network: {plugin: flannel, bridge: {mode: vxlan}}"), "network.bridge"),
        (spec("network: {cilium: {tunnel: vxlan}}"), "network.cilium"),
        (spec("etcd: {external: {endpoints: 'https://e'}}"), "etcd.external"),
        (spec("etcd: {external: {caFile: c.yaml}}"), "etcd.external"),
        (spec(f"etcd: {{{EXTERNAL}, dataDir: /srv/etcd}}"), "etcd.dataDir"),
        (spec(f"etcd: {{{EXTERNAL}, backupPeriod: 30}}"), "etcd.backupPeriod"),
        (spec(f"etcd: {{{EXTERNAL}, extraArgs: [log-level=warn]}}"), "etcd.extraArgs"),
        (spec("etcd: {backupPeriod: 30, backupPeriodHours: 2}"), "etcd.backupPeriod"),
        (spec("roleGroups: {etcd: [b]}", "etcd: {type: kubeadm}"), "the etcd role of b"),
        (spec("system: {skipConfigureOS: true, timezone: UTC}"), "system.timezone"),
        (spec("system: {skipConfigureOS: true, debs: [jq]}"), "system.debs"),
        (spec("containerd: {noProxy: [a.test]}"), "containerd.noProxy"),
        (spec("controlPlaneEndpoint: {address: 192.0.2.11}"), "is a itself"),
        (spec("kubernetes: {disableKubeProxy: true, kubeProxyArgs: [v=2]}"), "kubeProxyArgs"),
        (spec("kubernetes: {disableKubeProxy: true, enableKubeProxy: true}"), "ableKubeProxy"),
        (spec("kubernetes: {maxPods: 50, kubeletConfiguration: {maxPods: 60}}"), "maxPods"),
        (spec("registry: {namespaceOverride: k8s}"), "namespaceOverride"),
        (spec("registry: {auths: {hub.test: {password: open-sesame}}}"), "username"),
        (spec("registry: {auths: {hub.test: {username: ann}}}"), "password"),
        (spec("global: {privateKey: {file: c.yaml}, privateKeyPath: c.yaml}"), "privateKeyPath"),
        (
            spec(*ETCD_HOSTS[:2], host("name: e, address: 192.0.2.29, roles: etcd, labels: a=b")),
            "labels",
        ),
        (
            spec("dns: {nodelocaldns: {externalZones: {zones: a.test, nameservers: 192.0.2.5}}}"),
            "nodelocaldns",
        ),
    ],
    ids=name_of,
)
def test_a_key_that_would_be_ignored_is_a_mistake(problems, text, named):
    (only,) = problems(text)
    assert named in only


def test_more_pods_than_a_node_has_addresses_cannot_be_meant(problems):
    assert problems(spec("kubernetes: {maxPods: 253}")) == []
    assert problems(spec("kubernetes: {maxPods: 254}", "network: {plugin: calico}")) == []
    (only,) = problems(spec("kubernetes: {maxPods: 254}"))
    assert "addresses for only 253 pods" in only


def test_a_variable_that_a_manifest_sets_twice_is_named(problems):
    container = {"name": "c", "image": "a:1", "env": [{"name": "A", "value": v} for v in "12"]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}}
    Path("m.yaml").write_text(json.dumps({**pod, "spec": {"containers": [container]}}))
    (only,) = problems(spec("addons: [{name: a, sources: {manifests: m.yaml}}]"))
    assert "the container c sets A twice" in only


# Warnings, of what still gives the right result.


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (spec("kubernetes: {certificateValidity: 1h}"), "less than a day"),
        (spec("roleGroups: {gpu: [b]}"), "nothing is installed for the group gpu"),
        (spec(*ETCD_HOSTS, "roleGroups: {etcd: [a]}"), "4 etcd members survive no more"),
        (KUBEKEY + spec("kubernetes: {nodelocaldns: true}"), "nodelocaldns: not implemented"),
        (KUBEKEY + spec("network: {calico: {ipv6NatOutgoing: true}}"), "Outgoing: not implemented"),
        (KUBEKEY + spec("controlPlaneEndpoint: {address: 192.0.2.11}"), "reach any control plane"),
    ],
    ids=name_of,
)
def test_a_warning_stops_only_strict(cli, text, said):
    Path("c.yaml").write_text(text)
    for command, wanted in (("validate", 0), ("create --dry-run", 0), ("validate --strict", 2)):
        status, _, err = cli(f"{command} -f c.yaml")
        assert status == wanted and said in err


# All together, and one cause once.


@pytest.mark.parametrize("command", ["validate", "create"])
def test_mistakes_and_warnings_come_together(cli, command):
    lines = [
        "etcd: {port: 0}",
        "kubernetes: {maxPod: 9}",
        "network: {flannel: {directRouting: on}}",
    ]
    Path("c.yaml").write_text(spec(*lines, "roleGroups: {gpu: [b]}"))
    status, _, err = cli(f"{command} -f c.yaml")
    assert status == 2
    assert [line.strip().partition(": spec.")[0] for line in err.splitlines()] == [
        *("kubexm: c.yaml has 3 mistakes:", "line 6", "line 7", "line 8"),
        *("It also has 1 warning:", "line 9"),
    ]


def test_validate_adds_what_the_components_and_the_addons_find(problems):
    found = problems(
        spec(
            "roleGroups: {master: [b]}",
            "kubernetes: {maxPod: 9, schedulerArgs: [profiling=true]}",
            "addons: [{name: web, sources: {chart: {name: stable/web}}}]",
        )
    )
    causes = ["etcd has 2 members", "maxPods?", "undoes the CIS profile", "has no repo"]
    assert len(found) == 4 and all(cause in str(found) for cause in causes)


C, IN_A_GROUP = "name: c, address: 192.0.2.13", "roleGroups: {worker: [c]}"
PROFILING = "kubernetes: {apiserverArgs: [profiling=true]}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (spec(host(f"{C}, role: worker")), "did you mean roles?"),
        (spec(host(f"{C}, roles: wroker")), "'wroker' is not supported"),
        (spec(host(C), "roleGroups: {workers: [c]}"), "did you mean worker?"),
        (spec(host(C), "roleGroup: {worker: [c]}"), "did you mean roleGroups?"),
        (spec(host("name: c, adress: 192.0.2.13, roles: worker")), "did you mean address?"),
        (spec(host("name: c, address: <ip>, roles: worker")), "is not an address"),
        (spec(host("name: c, address: 192.0.2.313, roles: worker")), "is not an IPv4 address"),
        (spec(host("name: c, address: '192.0.2.13:22', roles: worker")), "put 22 under port"),
        (spec(host("nmae: c, address: 192.0.2.13, roles: worker")), "did you mean name?"),
        (spec(host("nmae: c, address: 192.0.2.13"), IN_A_GROUP), "did you mean name?"),
        (spec(host("name: c_, address: 192.0.2.13"), "roleGroups: {worker: [c_]}"), "node name"),
        (HEAD.replace("hosts:", "host:"), "did you mean hosts?"),
        (spec("roleGroups: {worker: [a]}").replace("hosts:", "host:"), "did you mean hosts?"),
        (HEAD.replace("roles: [control", "role: [control"), "did you mean roles?"),
        (spec("network: {plugin: calcio, calico: {vxlanMode: Always}}"), "'calcio'"),
        (spec("network: {plugni: calico, calico: {vxlanMode: Always}}"), "did you mean plugin?"),
        (
            spec("network: {kubePodsCIDR: 10.96.0.0/16, kubeServiceCIDR: 10.97.0.1/16}"),
            "write 10.97.0.0/16",
        ),
        (spec("etcd: {type: extrenal, external: {endpoints: 'https://e'}}"), "'extrenal'"),
        (spec("etcd: {type: external, external: {endpoint: 'https://e'}}"), "mean endpoints?"),
        (
            spec("controlPlaneEndpoint: {internalLoadbalancer: kube-vip, adress: 192.0.2.99}"),
            "did you mean address?",
        ),
        (
            spec("controlPlaneEndpoint: {internalLoadbalancer: kube-vip, address: 192.0.2.999}"),
            "is not an IPv4 address",
        ),
        (spec("system: {preInstall: [{bsah: date}]}"), "did you mean bash?"),
        (spec("addons: [{name: x, source: {manifests: a.yaml}}]"), "did you mean sources?"),
        (spec("kubernetes: {files: [{path: /etc/a, contents: a}]}"), "did you mean content?"),
        (spec("security: {profile: nnoe}", PROFILING), "write cis or none"),
        (spec("security: {profil: none}", PROFILING), "did you mean profile?"),
    ],
    ids=name_of,
)
def test_one_cause_is_one_mistake(problems, text, said):
    found = problems(text)
    assert len(found) == 1 and said in found[0], found


# Layouts that look redundant.


def layout(roles, **more):
    """Hosts a, b and so on, with roles such as `master,etcd worker`."""
    return write_cluster(Path.cwd(), dict(zip("abcdef", roles.split())), **more)


@pytest.mark.parametrize(
    ("roles", "said"),
    [
        ("master,etcd master master", "etcd has 1 member, so the cluster stops when a does"),
        ("master master etcd", "etcd has 1 member, so the cluster stops when c does"),
        ("master master worker", "etcd has 2 members, so the cluster stops when a or b does"),
        ("master etcd etcd", "etcd has 2 members, so the cluster stops when b or c does"),
    ],
)
def test_a_layout_that_only_looks_redundant_is_refused_unless_waived(cli, roles, said):
    for more, wanted in (({}, 2), ({"preflight": {"skip": "redundancy"}}, 0)):
        layout(roles, **more)
        for command in ("validate", "create --dry-run"):
            status, _, err = cli(f"{command} -f c.json")
            assert status == wanted and (said in err) == bool(wanted)


@pytest.mark.parametrize(
    ("roles", "etcd"),
    [
        ("master worker worker", {}),
        ("master etcd", {}),
        ("master master master", {"type": "kubeadm"}),
        ("master master etcd etcd etcd", {}),
        ("master master", {"type": "external", "external": {"endpoints": "https://192.0.2.9"}}),
    ],
)
def test_a_layout_that_is_what_it_looks_like_passes(cli, roles, etcd):
    layout(roles, etcd=etcd)
    assert cli("validate --strict -f c.json")[0] == 0


def test_a_cluster_with_such_a_layout_is_tended_but_not_made_worse():
    cluster = layout("master master worker")
    states = running(cluster)
    assert prepare("create", cluster, states).is_running
    assert prepare("create", cluster, {name: states[name] for name in "ab"}).is_running
    with pytest.raises(kubexm.InputError, match="etcd has 2 members"):
        prepare("create", cluster, {name: states[name] for name in "ac"})


# Secrets are read only where they are used.

UNSET = {"env": "KUBEXM_TEST_UNSET"}
SECRETS = {
    "artifacts.proxy": {"artifacts": {"proxy": UNSET}},
    "containerd.proxy": {"containerd": {"proxy": UNSET}},
    "hub.password": {"registry": {"auths": {"hub": {"username": "ann", "password": UNSET}}}},
}
LOOKS = ["status", "certs check", "backup -o b.tar", "delete --yes", "stop --yes", "kubeconfig"]


@pytest.fixture
def until_it_connects(cli, monkeypatch):
    """What a command says, given that it ends where it would first connect."""

    def build(*_, **__):
        raise kubexm.KubexmError("about to connect")

    monkeypatch.delenv(UNSET["env"], raising=False)
    monkeypatch.setattr(kubexm.RuntimeBuilder, "build", build)
    return lambda command: cli(f"{command} -f c.json")[2]


@pytest.mark.parametrize("key", SECRETS)
def test_an_unset_secret_stops_no_command_that_has_no_use_for_it(until_it_connects, key):
    layout("master worker", **SECRETS[key])
    for command in (*LOOKS, "certs renew", "etcd defrag", "support -o s.tar.gz"):
        assert until_it_connects(command) == "kubexm: about to connect\n", command


@pytest.mark.parametrize("key", ["containerd.proxy", "hub.password"])
def test_create_reads_the_nodes_secrets_before_it_connects(until_it_connects, key):
    layout("master worker", **SECRETS[key])
    assert f"{key}.env: KUBEXM_TEST_UNSET is unset" in until_it_connects("create")


def test_create_leaves_the_proxy_for_downloads_until_it_downloads(until_it_connects):
    layout("master worker", **SECRETS["artifacts.proxy"])
    assert until_it_connects("create").endswith("about to connect\n")


def test_every_command_reads_the_login_before_it_connects(until_it_connects):
    layout("master worker", **{"global": {"password": UNSET}})
    for command in LOOKS:
        assert "global.password.env: KUBEXM_TEST_UNSET is unset" in until_it_connects(command)
