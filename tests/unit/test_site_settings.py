"""A site's own settings for containerd, for pools of nodes and for CoreDNS."""

import json
from dataclasses import replace

import pytest
from test_converging import Sandbox

import kubexm as k
from kubexm import Facts
from support import planning
from support.planning import write_cluster

ROLES = {"a": "master", "g": "worker", "w": "worker"}
GROUPS = {"gpu": ["g"], "fast": ["g"]}
CRI = "io.containerd.grpc.v1.cri"
CRUN = {"runtimes": {"crun": {"binary": "/usr/bin/crun"}}}
ETH0 = Facts(addresses={"192.0.2.3/24": "eth0"})


@pytest.fixture
def make(tmp_path):
    """An Installation, whose hosts are its attributes a, g and w."""

    def make(states=None, **spec):
        cluster = write_cluster(tmp_path, ROLES, roleGroups=GROUPS, **spec)
        cluster.at().reading.raise_errors(also_deferred=True)
        install = k.Installation(k.make_model(cluster, states or {}, None, "v1.34.3"))
        vars(install).update((host.name, host) for host in cluster.hosts)
        return install

    return make


def config(install, host):
    return pytest.importorskip("tomllib").loads(install.runtime.config(host, ETH0))


def gpu(**settings):
    return {"pools": {"gpu": settings}}


def zones(*listed):
    return {"dns": {"coredns": {"externalZones": listed}}}


def zone(name):
    return {"zones": [name], "nameservers": ["192.0.2.53"]}


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"containerd": {"config": "version = 2"}}, "expected a mapping"),
        ({"containerd": {"config": {"version": 3}}}, "kubexm writes version 2"),
        ({"containerd": {"config": {"root": "/data"}}}, "registry.containerdDataDir"),
        ({"containerd": {"config": {"imports": ["a"]}}}, "conf.d are imported"),
        ({"containerd": {"config": {"plugins": {"cri": {}}}}}, "as version 2 does"),
        ({"containerd": {"config": {"plugins": {"io.containerd.cri.v1.images": {}}}}}, "version 2"),
        ({"containerd": {"config": {"debug": {"level": None}}}}, "TOML has no null"),
        ({"containerd": {"runtimes": {"runc": {"binary": "/bin/runc"}}}}, "kubexm's own"),
        ({"containerd": {"runtimes": {"crun": {}}}}, "binary: is required"),
        ({"containerd": {"runtimes": {"crun": {"binary": "crun"}}}}, "absolute path"),
        ({"containerd": {"runtimes": {"My_Run": {"binary": "/a"}}}}, "a lower-case name"),
        ({"containerd": {"runtimes": {"kata": {"type": "a.b", "binary": "/a"}}}}, "use options"),
        ({"containerd": {"proxy": {"http": "http://proxy"}}}, "expected text"),
        ({"containerd": {"proxy": "not a url"}}, "expected a URL"),
        ({"containerd": {"config": {"debug.level": "debug"}}}, "a key of its own"),
        ({"containerd": {"config": {"plugins": {f"{CRI}.enable_cdi": True}}}}, "as version 2"),
        ({"dns": {"coredns": {"upstreamDNSServers": "192.0.2.53:99999"}}}, "not an IPv4 address"),
        ({"dns": {"coredns": {"externalZones": {"zones": "a", "nameservers": []}}}}, "give both"),
        ({"kubernetes": {"files": {"path": "/etc/kubernetes", "content": "a"}}}, "collides"),
        ({"pools": {"gpus": {}}}, "no group gpus; did you mean gpu"),
        (gpu(kubeletConfiguration={"cgroupDriver": "cgroupfs"}), "cannot differ between nodes"),
        (gpu(kubeletArgs=["root-dir=/data"]), "root-dir is not supported"),
        (gpu(taints=[{"effect": "NoSchedule"}]), "key: is required"),
        (gpu(containerd={"runtimes": {"crun": {}}}), "gpu.containerd.runtimes.crun.binary"),
        (
            {
                **gpu(kubeletConfiguration={"maxPods": 9}),
                "kubernetes": {"kubeletArgs": ["config-dir=/etc/own"]},
            },
            "config-dir for itself",
        ),
        ({"dns": {"coredns": {"upstreamDNSServers": ["dns.example.com"]}}}, "not an IPv4 address"),
        ({"dns": {"coredns": {"upstreamDNSServers": ["192.0.2.256"]}}}, "not an IPv4 address"),
        ({"dns": {"coredns": {"rewriteBlock": "rewrite stop {"}}}, "braces do not pair up"),
        ({"dns": {"dnsEtcHosts": "git.example.com 192.0.2.9"}}, "an address followed by names"),
        ({"dns": {"nodeEtcHosts": ["192.0.2.9"]}}, "an address followed by names"),
        (zones({"zones": ["example.com"]}), "give both zones and nameservers"),
        (zones(zone("cluster.local")), "cluster.local is served already"),
        (zones(zone("example.com"), zone("Example.com.:53")), "example.com is served already"),
        (zones(zone(".")), "not a zone's name"),
    ],
)
def test_refusals(make, spec, said):
    with pytest.raises(k.InputError, match=said):
        make(**spec)


# containerd.


def test_the_site_s_settings_are_merged_into_ours(make):
    runc = {"containerd": {"runtimes": {"runc": {"options": {"SystemdCgroup": False}}}}}
    odd = {"a.b": {"text": 'é "q" \\ \n', "list": [{"k y": 1.5}, {"k y": True}]}}
    settings = {"oom_score": -999, "plugins": {CRI: {"enable_cdi": True, **runc}}, "odd": odd}
    plain, install = make(), make(containerd={"config": settings})
    imports = {"imports": ["/etc/containerd/conf.d/*.toml"]}
    assert config(install, install.w) == k.merged(config(plain, plain.w), {**settings, **imports})


def test_a_pool_s_runtimes_reach_only_its_members_and_each_has_a_class(make):
    kata = {"runtimes": {"kata": {"type": "io.containerd.kata.v2", "options": {"Path": "/k"}}}}
    install = make(containerd=CRUN, **gpu(containerd=kata))
    on_g, on_w = (
        config(install, host)["plugins"][CRI]["containerd"]["runtimes"]
        for host in (install.g, install.w)
    )
    assert on_g.pop("kata") == {"runtime_type": "io.containerd.kata.v2", "options": {"Path": "/k"}}
    assert on_g == on_w and set(on_w) == {"runc", "crun"}
    assert on_w["crun"]["options"] == {"SystemdCgroup": True, "BinaryName": "/usr/bin/crun"}
    classes = install.find(k.RuntimeClasses)
    assert classes.names() == ["crun", "kata"] and classes.item("kata")["handler"] == "kata"
    [selector] = classes.item("kata")["scheduling"]["nodeSelector"].items()
    chosen = [h.name for h in install.spec.hosts if selector in labels(install, h).items()]
    assert chosen == ["g"]


def test_drop_ins_are_imported_only_where_they_are_of_use(make):
    states = {"a": replace(k.HostState(), has_containerd_drop_ins=True)}
    install, plain = make(states, **gpu(containerd=CRUN)), make()
    assert ["imports" in config(install, host) for host in install.spec.hosts] == [1, 1, 0]
    assert install.runtime.config(install.w, ETH0) == plain.runtime.config(plain.w, ETH0)


def test_the_proxy_is_not_used_for_the_cluster_s_own_addresses(make):
    install = make(
        containerd={"proxy": "http://ann:a b$c@proxy:3128", "noProxy": ["a.test, 10.0.0.0/8"]},
        registry={"privateRegistry": "hub.example.com:5000"},
    )
    lines = install.runtime.proxy_environment(install.w, ETH0).splitlines()
    values, network = dict(line.split("=", 1) for line in lines), install.spec.network
    assert values["HTTPS_PROXY"] == values["http_proxy"] == "http://ann:a%20b%24c@proxy:3128"
    assert set(values["NO_PROXY"].split(",")) == {
        *("localhost", "127.0.0.0/8", "192.0.2.0/24", ".svc", ".cluster.local"),
        *(str(network.kube_pods_cidr), str(network.kube_service_cidr)),
        *(install.spec.control_plane_endpoint.domain, "hub.example.com:5000"),
        *("a.test", "10.0.0.0/8"),
    }
    unit = install.runtime.unit(install.w, ETH0)
    assert f"EnvironmentFile={k.CONTAINERD_PROXY}" in unit and "ann:" not in unit


def test_a_pool_s_proxy_is_its_members_alone(make):
    install, plain = make(**gpu(containerd={"proxy": "http://proxy:3128"})), make()
    assert "proxy:3128" in install.runtime.proxy_environment(install.g, ETH0)
    assert install.runtime.proxy_environment(install.w, ETH0) == ""
    assert install.runtime.unit(install.w, ETH0) == plain.runtime.unit(plain.w, ETH0)


OURS = f"""\
version = 2

[plugins."{CRI}"]
sandbox_image = "pause:1"

[plugins."{CRI}".cni]
bin_dir = "/opt/cni/bin"
"""
AS_A_VENDOR_WRITES_IT = f"""\
imports = ['/etc/containerd/conf.d/*.toml']
version = 2  # kept

[plugins]
  # a comment, with "quotes"
  [plugins.'{CRI}']
    sandbox_image = 'pause:1'

    [plugins.'{CRI}'.cni]
      bin_dir = '/opt/cni/bin'
"""
NEWER, DEBUG = OURS.replace("pause:1", "pause:2"), '[debug]\nlevel = "debug"\n'


@pytest.mark.parametrize(
    ("written", "present", "wanted", "edits"),
    [
        (OURS, OURS, NEWER, []),
        (OURS, "", NEWER, []),
        (OURS, AS_A_VENDOR_WRITES_IT, NEWER, []),
        (OURS, AS_A_VENDOR_WRITES_IT + DEBUG, OURS, ["debug.level=debug"]),
        (OURS, OURS + DEBUG, NEWER + DEBUG, []),
        (OURS + DEBUG, OURS + DEBUG, OURS, []),
        (OURS, NEWER, OURS, [f"plugins.{CRI}.sandbox_image=pause:2"]),
        (OURS, OURS.replace("bin_dir", "# "), OURS, [f"plugins.{CRI}.cni.bin_dir (taken out)"]),
        (OURS, "imports = []\n" + OURS, NEWER, []),
    ],
    ids=range(9),
)
def test_edits_that_a_new_file_would_erase(written, present, wanted, edits):
    assert k.containerd_edits(written, present, wanted) == edits


@pytest.mark.parametrize(
    "added",
    [
        '[registry.configs."hub".auth]\npassword = "hunter2"',
        '[registry.configs."hub".auth]\nauth = "hunter2=="',
        '[registry.headers]\nX-Site = ["hunter2"]',
        'endpoint = ["https://ann:hunter2@hub"]',
        'endpoint = [\n  "https://ann:hunter2@hub",\n]',
        '[registry.headers]\nAuthorization = [\n  "Basic hunter2==",\n]',
        'configs = {hub = {auth = {password = "hunter2"}}}',
    ],
)
def test_logins_in_edits_are_not_shown(added):
    edits = k.containerd_edits(OURS, OURS + added, OURS)
    assert edits and "hunter2" not in str(edits)


# Pools.


def labels(install, host):
    return install.kubelet.node_patch(host, k.Node(host.name))["metadata"]["labels"]


def test_the_later_pool_wins_and_a_host_s_own_labels_win_over_all(make):
    def pool(name, value):
        return {
            "kubeletConfiguration": {"maxPods": value, "kubeReserved": {name: "1"}},
            "kubeletArgs": {"v": str(value)},
            "containerd": {"config": {"oom_score": value}},
            "labels": {name: "yes", "last": name},
            "taints": [{"key": "only", "value": name, "effect": "NoSchedule"}],
        }

    install = make(pools={"fast": pool("cpu", 1), "gpu": pool("memory", 2)})
    kubelet, g = install.kubelet, install.g
    settings = json.loads(kubelet.pool_settings(g, ETH0))
    assert (settings["maxPods"], settings["kubeReserved"]) == (2, {"cpu": "1", "memory": "1"})
    assert kubelet.flags(g) == {"v": "2"} and config(install, g)["oom_score"] == 2
    assert {"cpu": "yes", "last": "memory"}.items() <= labels(install, g).items()
    taints = k.Kubeadm(install.model).taints
    assert taints(g) == [{"key": "only", "value": "memory", "effect": "NoSchedule"}]
    assert not taints(install.w) and "last" not in labels(install, install.w)
    install.spec.specs["g"].labels["last"] = "own"
    assert labels(install, g)["last"] == "own"


@pytest.mark.parametrize(
    ("group", "members"), [("gpu", "g"), ("worker", "gw"), ("master", "a"), ("control-plane", "a")]
)
def test_a_pool_s_settings_change_only_its_members_kubelets(make, group, members):
    installs = [make(pools={group: {"kubeletConfiguration": {"maxPods": n}}}) for n in (8, 9)]
    installs.append(make())
    assert len({each.kubelet.settings for each in installs}) == 1
    for host in installs[0].spec.hosts:
        daemons = [each.kubelet.daemons(host)[0] for each in installs]
        files = {tuple(file.text(host, ETH0) for file in each.files) for each in daemons}
        assert len(files) == (3 if host.name in members else 1)


def test_a_kubelet_configuration_that_has_drifted_is_fetched_anew(make):
    install = make()
    (kubelet,) = install.kubelet.daemons(install.w)
    records = planning.records_of([kubelet], install.w)
    assert not k.difference_of(kubelet, install.w, Facts(), records)
    drifted = replace(records, signatures={**records.signatures, k.KUBELET_CONFIG: "644 other"})
    assert k.difference_of(kubelet, install.w, Facts(), drifted).edited == [k.KUBELET_CONFIG]
    assert "kubeadm upgrade node phase kubelet-config" in kubelet.generate


# CoreDNS.


def test_kubekey_s_dns_keys_make_the_corefile(make):
    coredns = {
        "upstreamDNSServers": ["192.0.2.53", "192.0.2.54:5353"],
        "externalZones": [{**zone("corp.test"), "cache": 5, "rewrite": ["name a.test b.test"]}],
        "rewriteBlock": "rewrite name old.test new.test\n",
        "additionalConfigs": "log\n",
    }
    hosts = "# ours\n192.0.2.9\tgit.test  git # a note\n\n"
    install = make(dns={"dnsEtcHosts": hosts, "coredns": coredns}, kubernetes={"dnsDomain": "k.l"})
    own, main = " ".join(install.dns.corefile().split()).split(" .:53 ")
    entries = "hosts { 192.0.2.9 git.test git fallthrough }"
    assert own == (
        f"corp.test {{ errors rewrite name a.test b.test {entries} forward . 192.0.2.53 cache 5 "
        "loadbalance }"
    )
    assert main.startswith("{ log errors ") and "cluster.local" not in main
    assert f"rewrite name old.test new.test {entries} kubernetes k.l " in main
    assert "forward . 192.0.2.53 192.0.2.54:5353 {" in main
    assert not [each for each in install.spec.warnings if "spec.dns" in each]


def test_entries_for_the_nodes_leave_coredns_alone(make):
    install = make(dns={"nodeEtcHosts": ["192.0.2.9 git.test"]})
    [listed] = [file for file in install.names.files() if file.path == k.HOSTS_LIST]
    assert listed.text(install.w, ETH0).endswith("192.0.2.3 w\n192.0.2.9 git.test\n")
    assert install.dns.steps()[0] is None
    assert make(dns={"dnsEtcHosts": "192.0.2.9 git"}).dns.steps()[0].step_id == "configure-coredns"


# The policies of a kubelet's managers.

CPU_FLAG = {k.KUBELET_UNIT: '  "--cpu-manager-policy=static" \\\n'}
STATIC_CPU = {k.KUBELET_CONFIG: "cpuManagerPolicy: static\n"}
STATIC_MEMORY = {k.POOL_SETTINGS: '  "memoryManagerPolicy": "Static"\n'}


@pytest.mark.parametrize(
    ("before", "after", "forgotten"),
    [
        ({}, {}, []),
        ({}, CPU_FLAG, ["cpu"]),
        ({}, STATIC_MEMORY, ["memory"]),
        ({**STATIC_CPU, **STATIC_MEMORY}, {}, ["cpu", "memory"]),
        (STATIC_CPU, {k.KUBELET_CONFIG: "cpuManagerPolicy: static\nmaxPods: 9\n"}, []),
        (STATIC_CPU, {k.KUBELET_CONFIG: "cpuManagerPolicy: none\n"}, ["cpu"]),
    ],
)
def test_a_policy_is_forgotten_also_once_the_file_drops_it(
    make, tmp_path, before, after, forgotten
):
    install = make(pools={"worker": {"kubeletConfiguration": {"maxPods": 9}}})
    (kubelet,), host = install.kubelet.daemons(install.w), Sandbox(tmp_path / "host")
    host.write("/stand-ins/systemctl", "#!/bin/sh\n", 0o755)
    states = {name: f"/var/lib/kubelet/{name}_manager_state" for name in ("cpu", "memory")}
    for path, text in {**dict.fromkeys(states.values(), ""), **before}.items():
        host.write(path, text)
    host.runner.run(k.begin_script(kubelet))
    for path, text in {**dict.fromkeys(before, ""), **after}.items():
        host.write(path, text)
    host.runner.run(k.with_record(kubelet, kubelet.restart))
    assert [name for name, path in states.items() if not host.path(path).exists()] == forgotten
