"""What people type in a cluster file is read as it is meant, or they are told what to write."""

from operator import attrgetter
from pathlib import Path

import pytest
import test_cli
import test_cluster_file
from test_cluster_file import HEAD

import kubexm

cli, scratch = test_cli.cli, test_cli.scratch
load, mistakes = test_cluster_file.load, test_cluster_file.mistakes
forget_secrets = test_cluster_file.forget_secrets

KUBEKEY = "apiVersion: kubekey.kubesphere.io/v1alpha2\n"
GO = "apiVersion: kubexms.io/v1alpha1\n"


def spec(line):
    return f"{HEAD}  {line}\n"


def host(keys):
    """With a third host, c."""
    return spec(f"  - {{name: c, roles: worker, internalAddress: 192.0.2.13, {keys}}}")


def last_line(text):
    return text.splitlines()[-1].strip()


def deferred(cluster):
    return list(map(str, cluster.at().reading.deferred))


# Values of another shape, whose meaning is plain.


@pytest.mark.parametrize(
    ("line", "attribute", "meant"),
    [
        ("etcd: {backupPeriod: 1h30m}", "etcd.backup_period", 90),
        ("etcd: {backupPeriodHours: 2d}", "etcd.backup_period_hours", 48),
        ("kubernetes: {audit: {enabled: true, maxAge: 168h}}", "kubernetes.audit.max_age", 7),
        ("kubernetes: {certificateValidity: 2d}", "kubernetes.certificate_validity", 172800),
        (
            "system: {sysctlParams: 'a.b=1 2 c.d=3'}",
            "system.sysctl_params",
            {"a.b": "1 2", "c.d": "3"},
        ),
        ("system: {debs: 'jq, curl  git'}", "system.debs", ["jq", "curl", "git"]),
        ("system: {modules: [dummy, 'tun,veth']}", "system.modules", ["dummy", "tun", "veth"]),
        ("artifacts: {images: 'a:1 b:2'}", "artifacts.images", ["a:1", "b:2"]),
        (
            "kubernetes: {apiserverCertExtraSans: 'k.example.com,203.0.113.5'}",
            "kubernetes.apiserver_cert_extra_sans",
            ["k.example.com", "203.0.113.5"],
        ),
        (
            "kubernetes: {featureGates: 'A=true, B=false'}",
            "kubernetes.feature_gates",
            {"A": True, "B": False},
        ),
        (
            "system: {sysctlParams: ['net.reserved = 80,443', 'net.range=1024 9999']}",
            "system.sysctl_params",
            {"net.reserved": "80,443", "net.range": "1024 9999"},
        ),
        ("etcd: {version: 3.5.21-0}", "artifacts.versions", {"etcd": "3.5.21"}),
    ],
)
def test_another_shape_is_read(load, line, attribute, meant):
    cluster = load(spec(line))
    assert attrgetter(attribute)(cluster) == meant
    assert cluster.warnings == deferred(cluster) == []


def test_a_group_may_be_one_text(load):
    cluster = load(spec("roleGroups: {worker: 'a, b'}"))
    assert [each.name for each in cluster.having("worker")] == ["a", "b"]


def test_labels_and_taints_as_kubectl_takes_them(load):
    keys = "labels: 'rack=07,example.com/gpu=', taints: ['gpu=yes:NoExecute', 'spot:NoSchedule']"
    found = load(host(keys)).specs["c"]
    assert found.labels == {"rack": "07", "example.com/gpu": ""}
    assert [(each.key, each.value, each.effect) for each in found.taints] == [
        ("gpu", "yes", "NoExecute"),
        ("spot", "", "NoSchedule"),
    ]


@pytest.mark.parametrize("address", ["gate.example.com", "fd00::13", "198.51.100.13"])
def test_a_plain_ssh_address_passes(load, address):
    cluster = load(host(f"address: '{address}'"))
    assert (cluster.hosts[2].login.address, deferred(cluster)) == (address, [])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            host("address: 'ops@gate:2200'"),
            "gate alone, and put ops under user, and put 2200 under",
        ),
        (host("address: 198.51.100.13/24"), "write 198.51.100.13 alone"),
        (host("taints: ['gpu=yes:Never']"), "write NoSchedule or PreferNoSchedule or NoExecute"),
        (host("labels: [gpu]"), "a list of name=value"),
        (host("labels: [a=1, a=2]"), "each name once"),
        (spec("controlPlaneEndpoint: {address: '192.0.2.99:8443'}"), "put 8443 under port"),
        (spec("controlPlaneEndpoint: {domain: 'https://k.test'}"), "write k.test alone"),
        (spec("kubernetes: {dnsDomain: Corp.Local}"), "write corp.local"),
        (spec("kubernetes: {dnsDomain: <your domain>}"), "looks like a placeholder"),
        (spec("network: {kubePodsCIDR: '10.1.0.0/16,10.2.0.0/16'}"), "takes only one"),
        (spec("etcd: {backupPeriod: 90s}"), "a whole number of minutes"),
        (host("taints: a=NoSchedule"), "write a:NoSchedule"),
        (host("jumpHost: ops@gate"), "its keys are user, port"),
        (spec("system: {ntpServers: server time.example}"), "the servers' names alone"),
        (spec("controlPlaneEndpoint: {address: lb.example.com}"), "put a name under domain"),
    ],
    ids=last_line,
)
def test_a_refusal_says_what_to_write(mistakes, text, said):
    heading, only = mistakes(text).splitlines()
    assert heading.endswith("has 1 mistake:") and said in only


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (spec("global: {timeout: 30000}"), "for milliseconds write 30000ms"),
        (spec("kubernetes: {certificateValidity: 12m}"), "m is minutes"),
        (spec("etcd: {backupPeriod: 86400}"), "is minutes"),
        (spec("artifacts: {versions: {runc: latest}}"), "runc has no release latest"),
        (spec("etcd: {type: kubeadm, version: 3.5.21}"), "set artifacts.versions.etcd-image"),
        (spec("controlPlaneEndpoint: {address: 127.0.0.1}"), "a balancer on itself"),
        (
            spec("network: {plugin: calico, calico: {ipv4NatOutgoing: false}}"),
            "ipv4NatOutgoing: kubexm does not implement",
        ),
        (
            spec("network: {plugin: calico, calico: {defaultIPPOOL: 'no'}}"),
            "defaultIPPOOL: kubexm does not implement",
        ),
        (spec("network: {plugin: calico, calico: {bgp: {enabled: true}}}"), "bgp: kubexm does not"),
        (spec("network: {plugin: calico, calico: {bgp: {enabled: no}}}"), "bgp: kubexm does not"),
        (spec("network: {flannel: {backendMode: host-gw}}"), "network.plugin is bridge"),
        (spec("kubernetes: {kubeletArgs: 'v=2,max-pods=9'}"), "holds further flags"),
        (spec("version: v1.34"), "did you mean kubernetes.version"),
        (spec("maxPods: 50"), "did you mean kubernetes.maxPods"),
    ],
    ids=last_line,
)
def test_what_cannot_be_meant_is_a_mistake(load, text, said):
    cluster = load(text)
    (mistake,) = deferred(cluster)
    assert said in mistake and cluster.warnings == []


def test_an_ignored_switch_at_its_default_is_silent(load):
    line = "network: {plugin: calico, calico: {ipv4NatOutgoing: true, ipv6NatOutgoing: 'false'}}"
    cluster = load(spec(line))
    assert cluster.warnings == deferred(cluster) == []


@pytest.mark.parametrize("text", ["<secret>", "${PASS}", "$PASS", "{{ pass }}"])
def test_an_unexpanded_placeholder_is_refused_and_not_shown(mistakes, text):
    _, only = mistakes(spec(f"global: {{password: '{text}'}}")).splitlines()
    assert "spec.global.password: is a placeholder" in only and text not in only


@pytest.mark.parametrize("text", ["CHANGE_ME", "xxxx"])
def test_a_password_that_may_be_real_is_named_and_not_shown(load, text):
    cluster = load(spec(f"global: {{password: '{text}'}}"))
    (warning,) = cluster.warnings
    assert "spec.global.password: looks like a placeholder" in warning and text not in warning
    assert cluster.hosts[0].login.password.reveal() == text


@pytest.mark.parametrize(
    "line",
    [
        "global: {password: 'pa$$word<3'}",
        "global: {user: todor}",
        "system: {preInstall: ['echo ${HOME} <in >out']}",
        "kubernetes: {kubeletArgs: ['eviction-hard=memory.available<5%,nodefs.available<9%']}",
    ],
)
def test_real_values_are_no_placeholders(load, line):
    cluster = load(spec(line))
    assert cluster.warnings == deferred(cluster) == []


# The release 79db149 accepted each of these, so a cluster may have been made from it.

UNKNOWN = "unknown key; take it out"
ONCE_ACCEPTED = [
    (host("address: 'gate:2200'"), "put 2200 under port"),
    (host("address: 198.51.100.313"), "is not an IPv4 address"),
    (host("jumpHost: {address: '198.51.100.1:2200'}"), "put 2200 under port"),
    (host("privateKey: ~/.ssh/id_ed25519"), "put a path under privateKeyPath"),
    (host("enabled: false"), f"enabled: {UNKNOWN}"),
    (host("disabled: true"), f"disabled: {UNKNOWN}"),
    (host("privateKey: id_rsa"), "put a path under privateKeyPath"),
    (host("privateKey: ssh-ed25519 AAAAC3"), "this is a public key"),
    (
        spec("  - {name: c, roles: worker, address: 192.0.2.13, internalIP: 192.0.2.14}"),
        "internalIP: unknown key",
    ),
    (spec("etcd: {backup: {enabled: false}}"), f"backup.enabled: {UNKNOWN}"),
    (spec("kubernetes: {kubeProxy: {enabled: false}}"), "did you mean enable?"),
    (spec("network: {type: calico}"), f"network.type: {UNKNOWN}"),
    (spec("dns: {domain: corp.local}"), f"dns.domain: {UNKNOWN}"),
    (spec("containerd: {root: /data/containerd}"), f"containerd.root: {UNKNOWN}"),
    (spec("global: {signer: signers}"), "did you mean signers?"),
    (spec("addons: [{name: a, enabled: maybe, sources: {manifests: a.yaml}}]"), "true or false"),
    (spec("controlPlaneEndpoint: {address: 0.0.0.0}"), "no host can have 0.0.0.0"),
    (
        spec("kubernetes: {certificateValidity: 365}"),
        "365 is seconds; for as many days write 8760h",
    ),
    (spec("kubernetes: {kubeletArgs: '--v=2 --max-pods=9'}"), "make each an item of a list"),
    (spec("kubernetes: {kubeletConfiguration: {port: abc}}"), "its port is no port"),
    (spec("kubernetes: {kubeletConfiguration: {port: [1]}}"), "its port is no port"),
    (spec("kubernetes: {kubeletConfiguration: {failSwapOn: 'false'}}"), "failSwapOn is no switch"),
    (spec("network: {plugin: calico, calico: {vethMTU: 14}}"), "is bytes"),
    (spec("etcd: {quotaBackendBytes: 8Gi}"), "quota-backend-bytes in bytes"),
    (spec("etcd: {extraArgs: [election-timeout=5s]}"), "election-timeout in milliseconds"),
    (spec("artifacts: {images: ['https://hub.test/a:1']}"), "write hub.test/a:1"),
    (HEAD + "etcd: {type: kubeadm}\n", "line 6: etcd: unknown key"),
    (spec("kubernetes: {network: {plugin: flannel}}"), "spec.kubernetes.network: unknown key"),
    (spec("calico: {ipipMode: Never}"), "network.calico"),
    (spec("netwrok: {plugin: flannel}"), "did you mean network?"),
    (spec("network: {cni: flannel}"), f"network.cni: {UNKNOWN}"),
    (spec("network: {kubePodCIDR: 10.1.0.0/16}"), "did you mean kubePodsCIDR?"),
    (spec("networking: {serviceSubnet: 10.1.0.0/16}"), "did you mean network?"),
    (spec("kubernetes: {clusterDomain: corp.local}"), "clusterDomain: unknown key"),
    (spec("etcd: {data_dir: /srv/etcd}"), "did you mean dataDir?"),
]


@pytest.mark.parametrize(("text", "said"), ONCE_ACCEPTED, ids=last_line)
def test_a_mistake_that_once_passed_stops_create_but_not_delete(cli, monkeypatch, text, said):
    def connect(cluster, *_, **__):
        raise kubexm.KubexmError(f"about to ask {cluster.name}")

    monkeypatch.setattr(kubexm, "connect_read_only", connect)
    Path("c.yaml").write_text(text)
    for command in ("validate", "create --dry-run"):
        status, out, err = cli(f"{command} -f c.yaml")
        assert (status, out) == (2, "") and "has 1 mistake:" in err and said in err
    status, _, err = cli("delete --dry-run -f c.yaml")
    assert status == 0 and said in err
    assert cli("status -f c.yaml")[2].endswith("about to ask demo\n")


@pytest.mark.parametrize(
    "text",
    [
        spec("system: {ntpServers: [server, pool]}"),
        spec("registry: {registryMirrors: ['https://mirror.example/a,b']}"),
        spec("  - {name: c, roles: worker, address: 240.0.0.5, internalAddress: 240.0.0.5}"),
    ],
    ids=last_line,
)
def test_what_is_odd_but_right_is_no_mistake(load, text):
    assert deferred(load(text)) == []


def test_an_unknown_key_is_a_mistake_beside_the_right_one_too(load):
    cluster = load(spec("network: {cni: calico, plugin: flannel}"))
    (mistake,) = deferred(cluster)
    assert cluster.network.plugin == "flannel"
    assert mistake.startswith("line 6: spec.network.cni: unknown key")


def test_an_unknown_key_is_listed_with_the_other_mistakes(mistakes):
    lines = mistakes(spec("kubernetes: {version: v1.20.0, maxPod: 9}")).splitlines()
    assert lines[0].endswith("has 2 mistakes:") and len(lines) == 3
    assert lines[1].endswith("did you mean maxPods?") and "kubernetes.version" in lines[2]


def test_no_far_fetched_hint(load):
    (mistake,) = deferred(load(host("privateNetwork: lan")))
    assert UNKNOWN in mistake


# The dialects.


@pytest.mark.parametrize(
    "line",
    [
        "global: {hostWorkDir: /tmp/k, verbose: false, offlineMode: true}",
        "system: {packageManager: apt}",
        "controlPlaneEndpoint: {externalDNS: false, kubevip: {mode: ARP}}",
        "controlPlaneEndpoint: {highAvailability: {enabled: false, internal: {type: haproxy}}}",
        "kubernetes: {imageRepo: a, nodeCidrMaskSizeIPv6: 120, nodelocaldns: false}",
        "kubernetes: {containerRuntimeEndpoint: 'unix:///run/containerd/containerd.sock'}",
        "kubernetes: {kata: {enabled: false}, nodeFeatureDiscovery: {enabled: false}}",
        "kubernetes: {nvidiaRuntime: {enabled: false}, audit: {enabled: false}}",
        "kubernetes: {addons: {nodelocaldns: {enabled: false}, kata: {enabled: false}}}",
        "kubernetes: {containerRuntime: {docker: {dataRoot: /d}, crio: {}, isulad: {}}}",
        "kubernetes: {apiServer: {bindAddress: 0.0.0.0, audit: {enabled: false}}, scheduler: {}}",
        "kubernetes: {controllerManager: {nodeCidrMaskSizeIPv6: 64, podEvictionTimeout: 5m}}",
        "etcd: {backupScript: /opt/s, quotaBackendBytes: 2147483648, electionTimeout: 5000}",
        "etcd: {cluster: {clusterToken: t}, backup: {scriptPath: /opt/s}}",
        "network: {multusCNI: {enabled: false}, multus: {enabled: false}}",
        "network: {plugin: calico, cilium: {a: b}, kubeovn: {joinCIDR: 100.64.0.0/16}}",
        "network: {plugin: calico, hybridnet: {networks: [{type: a}]}}",
        "network: {calico: {vethMTU: 0, typha: {enabled: false}, controller: {replicas: 1}}}",
        "registry: {type: harbor, dockerDataDir: /d, registryDataDir: /r, bridgeIP: 10.9.0.1/24}",
        "registry: {local: {type: harbor, dataRoot: /r}}",
        "dns: {nodelocaldns: {externalZones: []}}",
        "kubesphere: {enabled: false, version: v3.4.1}",
        "gateway: {enabled: false}",
        "preflight: {minCPUCores: 2, disableSwap: false}",
        "certs: {CertDuration: 8760h}",
    ],
)
def test_the_dialects_harmless_keys_are_no_mistakes(load, line):
    assert [deferred(load(dialect + spec(line))) for dialect in (KUBEKEY, GO)] == [[], []]


@pytest.mark.parametrize("dialect", ["", KUBEKEY, GO], ids=["ours", "kubekey", "go"])
@pytest.mark.parametrize(
    "line",
    [
        "network: {plugin: calico, calico: {networking: {bgp: {enabled: false}}}}",
        "network: {plugin: calico, calico: {ipam: {a: b}}}",
        "network: {plugin: calico, calico: {felix: {a: b}}}",
        "network: {multusCNI: {enabled: true}}",
        "kubernetes: {kata: {enabled: true}}",
        "kubernetes: {containerRuntimeEndpoint: 'unix:///run/crio/crio.sock'}",
        "kubernetes: {apiServer: {bindAddress: 192.0.2.11}}",
        "controlPlaneEndpoint: {highAvailability: {enabled: true}}",
        "registry: {namespaceRewrite: {policy: a}}",
        "registry: {remoteMirrors: {docker.io: {endpoint: a}}}",
        "registry: {auths: {hub.test: {certsPath: /certs}}}",
        "storage: {openebs: {basePath: /v}}",
        "extra: {hosts: [a], resolves: [b]}",
        "certs: {CADuration: 87600h}",
    ],
)
def test_a_dialects_key_that_asks_for_another_cluster_is_a_mistake(load, dialect, line):
    (mistake,) = deferred(load(dialect + spec(line)))
    assert "kubexm does not implement this" in mistake


def test_a_section_for_each_plugin_is_usual_only_in_the_dialects(load):
    text = spec("network: {plugin: flannel, calico: {ipipMode: Always}}")
    cluster = load(KUBEKEY + text)
    assert deferred(cluster) == [] and "network.plugin is flannel" in cluster.warnings[-1]
    assert "network.plugin is flannel" in deferred(load(text))[0]


def test_a_backup_period_of_0_is_daily_in_kubekey(load):
    text = spec("etcd: {backupPeriod: 0}")
    assert [load(each).etcd.backup_period for each in (text, KUBEKEY + text)] == [0, 1440]


def test_a_loopback_endpoint_is_no_balancer_in_kubekey(load):
    text = spec("controlPlaneEndpoint: {address: 127.0.0.1}")
    assert load(text).control_plane_endpoint.balancer == "external"
    assert load(KUBEKEY + text).control_plane_endpoint.balancer == ""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("etcd: {backupPeriod: 0}", "daily snapshots, as in KubeKey"),
        ("registry: {privateRegistry: hub.test}", "`bundle push`"),
    ],
)
def test_what_means_something_else_in_kubekey_warns_only_there(load, line, said):
    assert said in load(KUBEKEY + spec(line)).warnings[-1]
    assert load(spec(line)).warnings == []


def test_a_hook_for_k8s_runs_on_every_node_unless_that_is_a_group(load):
    text = spec("system: {postInstall: [{bash: date, role: k8s}]}")
    assert load(text).system.post_install[0].roles == ["control-plane", "worker"]
    assert load(text + "  roleGroups: {k8s: [b]}").system.post_install[0].roles == ["k8s"]


# Files that are no cluster files.


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("apiVersion: kubekey.kubesphere.io/v1\nkind: Config\nspec: {}", "a KubeKey v4 Config"),
        ("apiVersion: k0sctl.k0sproject.io/v1beta1\nkind: Cluster", "k0sctl's cluster file"),
        ("apiVersion: kind.x-k8s.io/v1alpha4\nkind: Cluster\nnodes: []", "kind's cluster file"),
        ("apiVersion: cluster.x-k8s.io/v1beta1\nkind: Cluster", "a Cluster API manifest"),
        (
            "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n---\nkind: Other",
            "kubeadm's InitConfiguration",
        ),
        ("nodes:\n- {address: 192.0.2.1, role: [etcd]}", "RKE's cluster.yml"),
        ("all:\n  hosts:\n    a: {ansible_host: 192.0.2.1}", "an Ansible inventory"),
        ("[masters]\na ansible_host=192.0.2.1\n\n[workers]\nb\n", "an Ansible inventory"),
        ("kube_network_plugin: calico", "a file of Kubespray's variables"),
        ("tls-san: [k.test]", "RKE2's or k3s's configuration"),
        ("apiVersion: v1\nkind: Config\nclusters: []", "a kubeconfig"),
        ("apiVersion: apps/v1\nkind: Deployment\nspec: {}", "a Kubernetes Deployment"),
    ],
)
def test_another_tools_file_gets_one_message(mistakes, text, what):
    (message,) = mistakes(text).splitlines()
    assert f"this is {what}, which kubexm does not read" in message and "`kubexm init" in message


def test_a_cluster_file_may_hold_what_other_tools_files_do(load):
    assert load(HEAD + "nodes: 2\n").name == "demo"
    (mistake,) = deferred(load(f"{GO}kind: Cluster\n{HEAD}---\napiVersion: v1\nkind: ConfigMap\n"))
    assert "this document is a Kubernetes ConfigMap, and would be ignored" in mistake
