"""The cluster file: dialects, mistakes, secrets and text that must arrive as it was written."""

from __future__ import annotations

import copy
import getpass
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import kubexm
from kubexm import InputError, load_cluster

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted([*ROOT.glob("examples/*.json"), *ROOT.glob("examples/*.yaml")])

KUBEKEY = """\
---
apiVersion: kubekey.kubesphere.io/v1alpha2
kind: Cluster
metadata:
  name: shop
spec:
  hosts:
  # 控制节点
  - {name: m1, address: 192.0.2.11, internalAddress: 198.51.100.11, password: 012345}
  - {name: m2, address: 192.0.2.12, port: "2222", user: ops, password: "a, b} [c %d"}
  - {name: m3, internalAddress: 192.0.2.13,
     arch: arm64, labels: {disk: ssd, rack: 07},
    }
  - {name: w1, address: 192.0.2.21}
  - {name: w2, address: 192.0.2.22}
  - {name: spare, address: 192.0.2.30}
  roleGroups:
    etcd:
    - m[1:3]
    master:
    - m1
    control-plane:
    - m[2:3]
    worker:
    - w[01:02]
    - m3
    registry:
    gpu: [w2]
  controlPlaneEndpoint:
    internalLoadbalancer: haproxy
    address: ""
    port: "6443"
  system:
    ntpServers: [m1]
    preInstall:
    - name: driver
      role: gpu
      bash: |
        echo "$(hostname)"
        exit 0
  kubernetes:
    version: 1.31.4
    proxyMode: ipvs
    maxPods: 200
    apiserverCertExtraSans: [k8s.example.com, 203.0.113.5]
    apiserverArgs:
    - service-node-port-range=20000-40000
    - --oidc-username-prefix=a=b
    featureGates: {RotateKubeletServerCertificate: true}
    kubeletConfiguration: {evictionHard: {memory.available: 5%}, serializeImagePulls: false}
    kubeProxyConfiguration: {ipvs: {excludeCIDRs: [203.0.113.0/24]}}
    nodelocaldns: true
    kata: {enabled: false}
  etcd: {type: kubekey, dataDir: /data/etcd/, heartbeatInterval: 250, backupPeriod: 30}
  network:
    calico: {ipipMode: Never, vxlanMode: Always, vethMTU: 1400}
    multusCNI: {enabled: false}
  registry:
    privateRegistry: hub.example.com
    containerdDataDir: /data/containerd
    auths:
      "hub.example.com": {username: admin, password: 1e3, skipTLSVerify: true}
  addons:
  - name: nfs
    delay: 0
    sources:
      chart: {name: nfs, repo: https://charts.example.com, values: [server=192.0.2.9]}
---
apiVersion: installer.kubesphere.io/v1alpha1
kind: ClusterConfiguration
spec: {console: {port: 30880}}
"""
OLD_KUBEKEY = """\
apiVersion: kubekey.kubesphere.io/v1alpha1
kind: Cluster
metadata: {name: old}
spec:
  hosts:
  - {name: node1, address: 192.0.2.11, user: root, password: Qwerty}
  roleGroups: {etcd: [node1], master: [node1], worker: [node1]}
  controlPlaneEndpoint: {domain: lb.example.com, address: "", port: "6443"}
  kubernetes: {version: v1.29.4, imageRepo: kubesphere, clusterName: cluster.local}
  network: {plugin: flannel, podNetworkCidr: 10.10.0.0/16, serviceNetworkCidr: 10.11.0.0/16}
  registry: {registryMirrors: [], insecureRegistries: []}
"""
GO_KUBEXM = """\
apiVersion: kubexms.io/v1alpha1
kind: Cluster
metadata: {name: go}
spec:
  global: {user: ops, port: 2200, connectionTimeout: 1m30s, workDir: work}
  hosts:
    - &host {name: a, address: 192.0.2.11, arch: amd64}
    - <<: *host
      name: b
      address: 192.0.2.12
      user: other
      taints: [{key: dedicated, value: db, effect: NoExecute}]
  roleGroups: {master: [a], etcd: [a], worker: [b]}
  controlPlaneEndpoint: {lb_address: 192.0.2.10, externalLoadBalancer: exists}
  system: {preInstallScripts: ["echo one"], sysctlParams: {vm.swappiness: 0}}
  kubernetes:
    type: kubeadm
    version: v1.32.3
    containerRuntime: {type: containerd, version: 1.7.24}
    apiServer:
      certExtraSans: [api.example.com]
      admissionPlugins: [NodeRestriction, PodSecurity]
      featureGates: {A: true, B: false}
      extraArgs: {v: 2}
    kubelet: {maxPods: 90, kubeReserved: {cpu: 100m}, configuration: {failSwapOn: false}}
    kubeProxy: {enable: false}
  etcd:
    type: kubexm
    cluster: {clientPort: 12379, dataDir: /srv/etcd}
    backup: {periodHours: 6, keepNumber: 3}
    performance: {snapshotCount: 5000}
  network: {calico: {networking: {ipipMode: CrossSubnet}}}
  registry: {mirroring: {privateRegistry: "hub.example.com:5000", namespaceOverride: k8s}}
"""
HEAD = """\
metadata: {name: demo}
spec:
  hosts:
    - {name: a, address: 192.0.2.11, roles: [control-plane]}
    - {name: b, address: 192.0.2.12, roles: [worker]}
"""


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    """Or the words used as passwords here would be masked in other tests' output."""
    monkeypatch.setattr(kubexm, "_SECRET_VALUES", set())


@pytest.fixture
def load(tmp_path):
    def load(content, name="cluster.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_cluster(tmp_path / name)

    return load


@pytest.fixture
def mistakes(load):
    """What a command that applies the file says of it."""

    def mistakes(*arguments):
        with pytest.raises(InputError) as caught:
            load(*arguments).at().reading.raise_errors(also_deferred=True)
        return str(caught.value)

    return mistakes


def roles(cluster):
    return {host.name: " ".join(sorted(host.roles)) for host in cluster.hosts}


def meaning(cluster):
    """The plan, and what its steps would write."""
    runtime = kubexm.prepare_dry_run(kubexm.Create(cluster, kubexm.OperationOptions()))
    graph, install = kubexm.Create.pipeline.plan(runtime.task_context()), runtime.config
    config = install.control_plane.kubeadm_config(install.model.primary, kubexm.Facts())
    return graph.to_json(), list(yaml.safe_load_all(config))


def test_defaults(load, tmp_path):
    cluster = load(HEAD)
    assert roles(cluster) == {"a": "control-plane etcd", "b": "worker"}
    assert (cluster.network.plugin, cluster.kubernetes.proxy_mode) == ("bridge", "iptables")
    assert cluster.control_plane_endpoint.domain == "api.kubexm.internal"
    assert cluster.work_dir == tmp_path / ".kubexm/demo"
    assert cluster.warnings == []


def test_kubekey_hosts(load):
    cluster = load(KUBEKEY)
    assert roles(cluster) == {
        "m1": "control-plane etcd",
        "m2": "control-plane etcd",
        "m3": "control-plane etcd worker",
        "w1": "worker",
        "w2": "gpu worker",
    }
    m1, m2, m3 = cluster.hosts[:3]
    assert (m1.login.address, m1.address) == ("192.0.2.11", "198.51.100.11")
    assert m1.login.password.reveal() == "012345"
    assert (m2.login.user, m2.login.port) == ("ops", 2222)
    assert m2.login.password.reveal() == "a, b} [c %d"
    assert m3.login.address == m3.address == "192.0.2.13"
    assert cluster.specs["m3"].labels == {"disk": "ssd", "rack": "07"}
    assert cluster.system.pre_install[0].bash == 'echo "$(hostname)"\nexit 0\n'


def test_kubekey_settings(load):
    cluster = load(KUBEKEY)
    _, (_, kubeadm, kubelet, proxy) = meaning(cluster)
    assert kubeadm["kubernetesVersion"] == "v1.31.4"
    assert kubeadm["controlPlaneEndpoint"] == "lb.kubesphere.local:6443"
    assert kubeadm["networking"]["podSubnet"] == "10.233.64.0/18"
    assert kubeadm["networking"]["serviceSubnet"] == "10.233.0.0/18"
    assert {"k8s.example.com", "203.0.113.5"} < set(kubeadm["apiServer"]["certSANs"])
    flags = {each["name"]: each["value"] for each in kubeadm["apiServer"]["extraArgs"]}
    assert flags["oidc-username-prefix"] == "a=b"
    assert flags["feature-gates"] == "RotateKubeletServerCertificate=true"
    assert (kubelet["maxPods"], kubelet["serializeImagePulls"]) == (200, False)
    assert kubelet["evictionHard"] == {"memory.available": "5%"}
    assert (proxy["mode"], proxy["ipvs"]) == ("ipvs", {"excludeCIDRs": ["203.0.113.0/24"]})
    assert cluster.etcd.data_dir == "/data/etcd"
    assert cluster.etcd.extra_args == {"heartbeat-interval": "250"}
    assert (cluster.network.plugin, cluster.network.calico.veth_mtu) == ("calico", 1400)
    assert cluster.registry.auths["hub.example.com"].password.reveal() == "1e3"


def test_kubekey_warnings(load):
    expected = [
        "line 6: spec: what this file leaves out gets kubexm's defaults; the runtime is containerd",
        "line 16: spec.hosts[5]: spare is no control plane",
        "line 52: spec.kubernetes.nodelocaldns: not implemented",
        "line 59: spec.registry.privateRegistry: no images are uploaded",
        "line 69: the file: KubeSphere will not be installed",
    ]
    cluster = load(KUBEKEY)
    warnings = cluster.warnings
    assert cluster.at().reading.mistakes() == []
    assert [each[: len(start)] for each, start in zip(warnings, expected)] == expected
    assert len(warnings) == len(expected)


def test_old_kubekey(load):
    cluster = load(OLD_KUBEKEY)
    assert roles(cluster) == {"node1": "control-plane etcd worker"}
    assert str(cluster.network.kube_pods_cidr) == "10.10.0.0/16"
    assert str(cluster.network.kube_service_cidr) == "10.11.0.0/16"
    assert cluster.control_plane_endpoint.domain == "lb.example.com"


@pytest.mark.parametrize("name", ["go.yaml", "go.json"])
def test_go_kubexm(load, tmp_path, name):
    text = json.dumps(yaml.safe_load(GO_KUBEXM)) if name == "go.json" else GO_KUBEXM
    cluster = load(text, name)
    kubernetes, etcd, endpoint = cluster.kubernetes, cluster.etcd, cluster.control_plane_endpoint
    logins = [(host.login.user, host.login.port, host.login.timeout) for host in cluster.hosts]
    assert logins == [("ops", 2200, 90), ("other", 2200, 90)]
    assert cluster.work_dir == tmp_path / "work"
    assert (endpoint.domain, endpoint.address) == ("local.kubexm.io", "192.0.2.10")
    assert kubernetes.apiserver_args == {
        "enable-admission-plugins": "NodeRestriction,PodSecurity",
        "feature-gates": "A=true,B=false",
        "v": "2",
    }
    assert kubernetes.kubelet_configuration == {
        "kubeReserved": {"cpu": "100m"},
        "failSwapOn": False,
    }
    assert (kubernetes.max_pods, kubernetes.kube_proxy) == (90, False)
    assert (etcd.port, etcd.data_dir, etcd.backup_period_hours) == (12379, "/srv/etcd", 6)
    assert etcd.extra_args == {"snapshot-count": "5000"}
    assert cluster.network.calico.ipip_mode == "CrossSubnet"
    assert cluster.artifacts.versions == {"containerd": "1.7.24"}
    assert cluster.system.sysctl_params == {"vm.swappiness": "0"}
    assert cluster.registry.private_registry == "hub.example.com:5000"
    assert len(cluster.warnings) == 1 and cluster.at().reading.mistakes() == []


def test_an_address_alone_is_a_balancer_except_in_go_kubexm(load):
    text = HEAD + "  controlPlaneEndpoint: {address: 192.0.2.10}"
    assert load(text).control_plane_endpoint.balancer == "external"
    assert load("apiVersion: kubexms.io/v1alpha1\n" + text).control_plane_endpoint.balancer == ""


def test_every_alias_leads_to_a_key():
    for target in kubexm.ALIASES.values():
        key = target.partition("/")[0].lower()
        assert key in kubexm._SPEC.leaves or key in kubexm._SPEC.sections, target


def test_the_reference_names_every_key():
    words = set(re.findall(r"\w+", (ROOT / "docs/cluster-file.md").read_text().lower()))
    keys = {key.rpartition(".")[2].lower() for key in [*kubexm._SPEC.leaves, *kubexm.ALIASES]}
    assert keys - words == {"hostspecs"}  # the model's name for hosts


def test_all_mistakes_come_at_once(mistakes):
    text = mistakes("""\
metadata: {name: demo}
spec:
  hosts:
    - {name: a, address: 192.0.2.11, roles: [master]}
    - {name: a, address: 192.0.2.12, roles: [worker]}
    - {name: c, address: 192.0.2.11, roles: [worker], port: 70000}
  roleGroups:
    worker: [ghost]
  kubernetes:
    version: 1.3x
  network:
    kubePodsCIDR: 10.96.0.0/24
""")
    assert text.splitlines()[0].endswith("cluster.yaml has 7 mistakes:")
    assert text.splitlines()[1:] == [
        "  line 5: spec.hosts[1].name: a is also the name of spec.hosts[0]",
        "  line 6: spec.hosts[2].address: 192.0.2.11 also belongs to a",
        "  line 6: spec.hosts[2].port: expected a whole number from 1 to 65535",
        "  line 8: spec.roleGroups.worker[0]: spec.hosts has no ghost",
        "  line 10: spec.kubernetes.version: '1.3x' is not a version; write one such as v1.36.4, "
        "or v1.36",
        "  line 12: spec.network.kubePodsCIDR: 10.96.0.0/24 is too small for 2 nodes with a /24 "
        "each; name a /23 or wider",
        "  line 12: spec.network.kubePodsCIDR: 10.96.0.0/24 overlaps the Service range "
        "10.96.0.0/16; choose separate ranges",
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("kubernetes: {containerManager: docker}", "'docker' is not supported; write containerd"),
        ("kubernetes: {type: k3s}", "write kubeadm"),
        ("kubernetes: {version: v1.30.1-k3s}", "write a plain version"),
        ("kubernetes: {version: v1.23.17}", "write v1.29.0 or later"),
        ("kubernetes: {version: v1.30.3, proxyMode: nftables}", "NFTablesProxyMode"),
        ("kubernetes: {maxPods: 9, kubelet: {maxPods: 9}}", "says the same as"),
        ("kubernetes: {kubelet: {cgroupDriver: cgroupfs}}", "must be systemd"),
        ("kubernetes: {kubeletArgs: [v=1, v=2]}", "given twice"),
        ("kubernetes: {kubeletArgs: [root-dir=/data]}", "mount the disk"),
        ("kubernetes: {kubeletConfiguration: {a: 010}}", "programs disagree"),
        ("kubernetes: {kubeletConfiguration: {a: no}}", "programs disagree"),
        ("kubernetes: {kubeletConfiguration: {a: 1e999}}", "programs disagree"),
        ("kubernetes: {apiserverCertExtraSans: [a..b]}", "is not an address"),
        ("network: {kubePodsCIDR: '10.1.0.0/16,fd00::/48'}", "write the IPv4 part alone"),
        ("network: {kubePodsCIDR: 10.1.0.1/16}", "write 10.1.0.0/16"),
        ("network: {kubeServiceCIDR: 192.0.2.0/24}", "holds the address of a, b"),
        ("network: {plugin: calcio}", "write bridge or calico or flannel or none"),
        ("network: {plugin: cilium}", "write none, and make it an addon"),
        ("etcd: {type: external}", "spec.etcd.external.endpoints: is required"),
        ("etcd: {type: kubeadm, peerPort: 1}", "fixed ports"),
        ("etcd: {port: 2380}", "must differ"),
        ("etcd: {dataDir: /var/lib}", "belongs to the system"),
        ("etcd: {dataDir: /data/../etc}", "plain names"),
        ("controlPlaneEndpoint: {internalLoadbalancer: kube-vip}", "required for kube-vip"),
        (
            "controlPlaneEndpoint: {internalLoadbalancer: kube-vip, address: 192.0.2.12}",
            "belongs to b",
        ),
        ("controlPlaneEndpoint: {domain: 192.0.2.10}", "must be a name"),
        ("global: {timeout: 1.2.3}", "expected a number of seconds"),
        ("global: {timeout: .5}", "expected a number of seconds"),
        ("global: {password: {prompt: false}}", "{prompt: true}"),
        ("roleGroups: {worker: ['n[3:1]']}", "must rise"),
        ("roleGroups: {worker: ['n[1:999999999]']}", "at most 100000"),
        ("system: {preInstall: [{bash: x, role: wroker}]}", "did you mean worker?"),
        ("addons: [{name: x}]", "so it needs sources"),
        ("addons: [{name: x, sources: []}]", "give one chart"),
        ("kubernetes: {maxPod: 9}", "kubernetes.maxPod: unknown key; did you mean maxPods?"),
        ("storage: {openebs: {basePath: /x}}", "spec.storage: kubexm does not implement this"),
        ("kubernetes: {version: v1.30.3, certificateValidity: 48h}", "ignored before v1.31"),
    ],
)
def test_refusals(mistakes, line, said):
    first, only = mistakes(f"{HEAD}  {line}\n").split("\n")
    assert first.endswith("has 1 mistake:")
    assert only.startswith("  line 6: spec.")
    assert said in only


def test_a_file_needs_a_control_plane(mistakes):
    assert mistakes(HEAD.replace("control-plane", "worker")).splitlines()[1:] == [
        "  line 3: spec.hosts: no host has the role control-plane; give it to one, or to three"
    ]


def test_a_password_that_became_a_comment_is_refused(mistakes):
    _, only = mistakes(HEAD + "  global:\n    password: #1pass\n").splitlines()
    assert "line 7: spec.global.password: is empty" in only and "needs quotes" in only


def test_text_stays_text(load):
    cluster = load("""\
metadata: {name: 1.30}
spec:
  hosts:
    - {name: no, address: 192.0.2.11, roles: master, user: 007, password: 0x1F, labels: {on: 1.10}}
""")
    (host,) = cluster.hosts
    assert (cluster.name, host.name, host.login.user) == ("1.30", "no", "007")
    assert (host.login.password.reveal(), cluster.specs["no"].labels) == ("0x1F", {"on": "1.10"})


def test_a_password_cut_by_a_comma_is_refused_and_not_shown(mistakes):
    text = mistakes(HEAD + "  global: {password: first,second,third, user: ops}")
    assert text.splitlines()[1:] == [
        "  line 6: spec.global.password: a comma ends it early; put it in quotes"
    ]


@pytest.mark.parametrize(
    ("content", "name", "said"),
    [
        (HEAD + "  hosts: []", "c.yaml", "line 6, column 3"),
        ('{"spec": 1,\n"spec": 2}', "c.json", "line 2, column 1"),
        (HEAD + "\tetcd: {}", "c.yaml", "tab"),
        ("{“spec”: 1}", "c.json", "quote"),
        ("", "c.yaml", "kubexm init"),
        ("[1]", "c.yaml", "expected a mapping"),
        ("metadata: {name: a}\nspecs: {}", "c.yaml", "did you mean spec?"),
        ("kind: Cluster\n---\nkind: Cluster", "c.yaml", "holds 2"),
        ("# é".encode("latin-1"), "c.yaml", "save the file as UTF-8"),
        ("[" * 500, "c.yaml", "100"),
    ],
)
def test_unreadable_files(mistakes, content, name, said):
    assert said in mistakes(content, name)


def test_any_locale(tmp_path):
    (tmp_path / "c.yaml").write_bytes(KUBEKEY.replace("\n", "\r\n").encode("utf-16"))
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, ROOT / "kubexm.py", "validate", "-f", "c.yaml"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout == "c.yaml is valid: 3 control planes, 3 workers, 3 etcd members.\n"


def test_five_thousand_hosts(load):
    hosts = [
        f"  - {{name: n{n:04}, address: 198.18.{n // 250}.{n % 250 + 1}}}" for n in range(5000)
    ]
    cluster = load(
        "metadata: {name: big}\nspec:\n  network: {kubePodsCIDR: 10.128.0.0/11}\n"
        "  roleGroups: {master: ['n[0000:0002]'], worker: ['n[0003:4999]']}\n  hosts:\n"
        + "\n".join(hosts)
    )
    assert (len(cluster.having("etcd")), len(cluster.having("worker"))) == (3, 4997)


def test_secrets_from_the_environment_and_a_file(load, tmp_path, monkeypatch):
    cluster = load(HEAD + "  global: {password: {env: LOGIN_PASS}, sudoPassword: {file: pw}}")
    monkeypatch.delenv("LOGIN_PASS", raising=False)
    with pytest.raises(InputError, match=r"line 6: spec.global.password.env: LOGIN_PASS is unset"):
        cluster.resolve_secrets()
    monkeypatch.setenv("LOGIN_PASS", " $(from) 'env'")
    with pytest.raises(InputError, match=r"sudoPassword.file: cannot read .*pw"):
        cluster.resolve_secrets()
    (tmp_path / "pw").write_bytes(b"from a file \r\n")
    login = cluster.hosts[1].login
    assert login.password.reveal() == " $(from) 'env'"
    assert login.sudo_password.reveal() == "from a file "
    assert "from a file" not in repr(cluster)
    assert kubexm.redact("<from a file >") == "<***>"


def test_a_prompt_asks_once_and_needs_a_terminal(load, monkeypatch):
    def no_terminal(_):
        raise OSError

    cluster, asked = load(HEAD + "  global: {password: {prompt: true}}"), []
    monkeypatch.setattr(getpass, "getpass", lambda prompt: asked.append(prompt) or "typed in")
    monkeypatch.setattr(kubexm, "open", no_terminal, raising=False)
    cluster.resolve_secrets(prompt=False)
    with pytest.raises(InputError, match="no terminal"):
        cluster.resolve_secrets()
    monkeypatch.setattr(kubexm, "open", lambda _: Path(os.devnull).open())  # noqa: SIM115
    assert [host.login.password.reveal() for host in cluster.hosts] == ["typed in"] * 2
    assert asked == ["spec.global.password: "]


def test_a_download_asks_for_its_own_secrets_before_it_begins(load, monkeypatch):
    cluster, asked = (
        load(
            HEAD + "  global: {password: {prompt: true}}\n"
            "  registry: {auths: {example.org: {username: me, password: {prompt: true}}}}"
        ),
        [],
    )
    monkeypatch.setattr(getpass, "getpass", lambda prompt: asked.append(prompt) or "typed in")
    monkeypatch.setattr(kubexm, "open", lambda _: Path(os.devnull).open(), raising=False)  # noqa: SIM115
    monkeypatch.setattr(os, "isatty", lambda _: True)
    kubexm.ask_for_web_secrets(cluster)
    assert len(asked) == 1 and "example.org" in asked[0]


def places(value, path=()):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def with_value(document, path, value):
    owner = document = copy.deepcopy(document)
    for key in path[:-1]:
        owner = owner[key]
    owner[path[-1]] = value
    return document


def texts(value):
    if isinstance(value, kubexm.Secret):
        yield value.reveal()
    elif isinstance(value, (str, Path)):
        yield str(value)
    elif isinstance(value, (list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts(each)
    elif hasattr(value, "__dict__"):
        yield from texts(vars(value))


FREE_TEXT = (  # all else is put into scripts and unit files, and must be a plain word
    "password passphrase privatekey privatekeypath workdir bundle cafile certfile keyfile "
    "ipautodetectionmethod preinstall postinstall postclusterinstall proxy "
    "policy policyfile rewriteblock additionalconfigs signers"
)


@pytest.mark.parametrize("text", ["x $(id) `id`; 'a' #b", 'x"\\', "x\nid", "x\x1b[0m", "x\0"])
def test_odd_text_in_any_key_arrives_intact_or_is_refused(load, text):
    for key in kubexm._SPEC.leaves.keys() - {"hostspecs"}:
        value = text
        for part in reversed(key.split(".")):
            value = {part: value}
        try:
            cluster = load(HEAD + "  " + json.dumps(value)[1:-1])
            cluster.at().reading.raise_errors(also_deferred=True)
        except InputError as error:
            assert "line 6: " in str(error)
            assert not re.search("[\0\x1b]", str(error))
        else:
            assert key.endswith((*FREE_TEXT.split(), "knownhostsfile")), key
            arrived = [*texts(cluster), *texts(cluster.at().reading.unreadable)]
            assert any(each.endswith(text) for each in arrived), key


@pytest.mark.parametrize("source", [KUBEKEY, GO_KUBEXM], ids=["kubekey", "go"])
def test_odd_text_in_any_place_is_never_altered(load, source):
    document, text = kubexm.parse_yaml(source)[0], "x $(id) 'a' \"b\" #c"
    for path in places(document):
        try:
            cluster = load(json.dumps(with_value(document, path, text)), "c.json")
            cluster.at().reading.raise_errors(also_deferred=True)
        except InputError:
            continue
        found = [each for each in texts(cluster) if "$(id)" in each and "line " not in each]
        assert all(text in each for each in found), path
        assert found or any(f".{key}: not impl" in str(cluster.warnings) for key in path), path


@pytest.mark.parametrize("seed", range(3))
def test_mutated_files_raise_only_our_error(load, seed):
    chance = random.Random(seed)
    source = [KUBEKEY, OLD_KUBEKEY, GO_KUBEXM][seed]
    document = kubexm.parse_yaml(source)[0]
    paths = list(places(document))
    values = [None, "", 0, -1, 1.5, True, [], {}, [[]], [None], {"a": None}, [{}], "é", "9" * 99]
    for _ in range(120):
        at = chance.randrange(len(source))
        typed = (
            source[:at] + chance.choice(" \n:-,[]{}#&*'\"x") + source[at + chance.randrange(9) :]
        )
        swapped = json.dumps(with_value(document, chance.choice(paths), chance.choice(values)))
        for arguments in ((typed,), (swapped, "c.json")):
            try:
                cluster = load(*arguments)
                for addon in filter(lambda addon: addon.charts, cluster.addons):
                    kubexm.chart_assignments(addon)  # as `validate` does
            except InputError:
                continue
            if chance.random() < 0.15:
                meaning(cluster)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_saving_an_example_another_way_gives_the_same_plan(load, path):
    text = path.read_text()
    value, expected = yaml.safe_load(text), meaning(load(text, path.name))
    for content, name in [
        (text.replace("\n", "\r\n").encode("utf-8-sig"), path.name),
        (text.encode("utf-16"), path.name),
        (text.replace("\n", "  \n").rstrip(), path.name),
        (json.dumps(value, indent="\t"), "c.json"),
        (json.dumps(value), "c.yaml"),
        (yaml.safe_dump(value, indent=4, explicit_start=True, explicit_end=True), "c.yml"),
        (yaml.safe_dump(value, default_flow_style=True, width=40), "c"),
    ]:
        assert meaning(load(content, name)) == expected
