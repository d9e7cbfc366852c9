"""What each component answers and renders, asked directly. tests/snapshots has the bytes."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import kubexm as k
from kubexm import ApiSnapshot, Facts, Node, Pod

THREE = {"a": "control-plane", "b": "control-plane", "w": "worker"}
ONE = {"a": "control-plane", "w": "worker"}
ETH0 = Facts(addresses={"192.0.2.1/24": "eth0"}, probes={"mtu": "/sys/class/net/eth0/mtu:9000"})
KUBE_VIP = {"internalLoadbalancer": "kube-vip", "address": "192.0.2.100"}
EXTERNAL = {"type": "external", "external": {"endpoints": ["https://e:2379"]}}


@pytest.fixture
def make(tmp_path):
    """An Installation, whose hosts are its attributes a, b and w."""

    def make(roles=THREE, version="v1.34.3", states=None, **spec):
        hosts = [
            {"name": name, "address": f"192.0.2.{number}", "roles": role}
            for number, (name, role) in enumerate(roles.items(), 1)
        ]
        document = {"metadata": {"name": "demo"}, "spec": {"hosts": hosts, **spec}}
        (tmp_path / "c.json").write_text(json.dumps(document))
        cluster = k.load_cluster(tmp_path / "c.json")
        install = k.Installation(k.make_model(cluster, states or {}, None, version))
        vars(install).update((host.name, host) for host in cluster.hosts)
        return install

    return make


def test_the_tables_cover_every_value_that_a_file_may_hold(make):
    for key, table in (("etcd", k.ETCD_TYPES), ("network", k.POD_NETWORKS)):
        with pytest.raises(k.InputError) as refusal:
            make(**{key: {"type" if key == "etcd" else "plugin": "other"}})
        assert str(refusal.value).endswith("write " + " or ".join(table))


def test_every_component_class_is_listed(make):
    def leaves(kind):
        ours = [each for each in kind.__subclasses__() if each.__module__ == "kubexm"]
        return {leaf for each in ours for leaf in leaves(each)} or {kind}

    tables = (k.ETCD_TYPES, k.LOAD_BALANCERS, k.POD_NETWORKS)
    site_file = {"path": "/etc/site/file", "content": "text"}
    addons = [{"name": "metallb", "addresses": ["192.0.2.240"]}]
    hardened = make(security={"profile": "cis"}, kubernetes={"files": [site_file]}, addons=addons)
    hardened.spec.security.ca.cert_file = ["a certificate"]
    components = k.Installation(hardened.model).components
    listed = {*map(type, components), *(kind for each in tables for kind in each.values())}
    assert leaves(k.Component) - listed == {k.HostFirewalls}  # it is made from the others' ports


@pytest.mark.parametrize(
    ("spec", "host", "binaries", "images"),
    [
        ({}, "a", "kubectl etcd etcdctl etcdutl", "kube-proxy"),
        ({}, "w", "", "haproxy kube-proxy"),
        ({"etcd": {"type": "kubeadm"}}, "a", "kubectl etcdctl etcdutl", "etcd kube-proxy"),
        ({"etcd": EXTERNAL, "kubernetes": {"disableKubeProxy": True}}, "a", "kubectl", ""),
        (
            {"controlPlaneEndpoint": KUBE_VIP, "etcd": EXTERNAL},
            "a",
            "kubectl",
            "kube-vip kube-proxy",
        ),
        ({"controlPlaneEndpoint": KUBE_VIP}, "w", "", "kube-proxy"),
    ],
)
def test_what_a_host_needs_beyond_any_node(make, spec, host, binaries, images):
    install = make(**spec)
    needs = install.needs(getattr(install, host))
    assert set(needs.binaries) == {"kubeadm", *k.NODE_BINARIES, *binaries.split()}
    everywhere = {"pause", "coredns", "kube-router"}
    assert set(needs.images) - set(k.CONTROL_PLANE_IMAGES) == {*everywhere, *images.split()}


def test_a_host_that_is_only_an_etcd_member_gets_nothing_of_a_node(make):
    install = make({"a": "control-plane", "b": "etcd"})
    assert install.needs(install.b) == k.Needs(["kubeadm", *k.ETCD_BINARIES], [], [], [])
    assert install.data_dirs(install.b) == ["/etc/kubexm", "/etc/kubernetes", "/var/lib/etcd"]
    assert [port.number for port in install.ports(install.b)] == [2379, 2380]


def test_delete_tries_the_links_of_every_network(make):
    links = {"cni0", "vxlan.calico", "vxlan.kubexm", "flannel.1", "flannel-wg", "kube-ipvs0"}
    assert set(make(network={"plugin": "none"}).links()) == links


# The host.


def test_time_comes_from_timesyncd_unless_the_host_serves_it_or_has_chrony(make):
    install = make(system={"ntpServers": ["a", "time.example.com"]})
    clock, timesyncd = install.find(k.Clock), {"timesyncd": "/lib/x"}
    debian = Facts(package_manager="apt-get", probes=timesyncd)
    assert clock.daemon(install.w, debian) == "systemd-timesyncd"
    assert clock.daemon(install.a, debian) == "chrony"
    assert clock.daemon(install.w, Facts(probes={**timesyncd, "programs": "chronyd"})) == "chronyd"
    assert clock.timesyncd_conf(install.w, debian) == "[Time]\nNTP=192.0.2.1 time.example.com\n"
    serving = clock.chrony_conf(install.a, debian).splitlines()
    assert "allow 192.0.2.3" in serving and "server 192.0.2.1 iburst" not in serving
    assert "allow" not in clock.chrony_conf(install.w, debian)


@pytest.mark.parametrize(
    ("version", "manager", "names"),
    [
        ("v1.34.3", "apt-get", ["iproute2", "socat"]),
        ("v1.31.4", "dnf", ["conntrack-tools", "iproute"]),
        ("v1.34.3", "zypper", ["iproute2"]),
    ],
)
def test_packages_go_by_each_managers_names(make, version, manager, names):
    install = make(version=version, system={"debs": ["socat"]})
    programs = " ".join(k.NODE_PACKAGES.keys() - {"ip", "conntrack"})
    facts = Facts(package_manager=manager, probes={"programs": programs})
    assert install.find(k.SystemPackages).names(install.w, facts) == names


def test_the_kernels_files(make):
    system = {"modules": ["overlay", "dummy"], "sysctlParams": {"net.ipv4.ip_forward": "2"}}
    modules, sysctls = make(system=system, kubernetes={"proxyMode": "ipvs"}).find(k.Kernel).files()
    assert modules.content.split() == ["overlay", "br_netfilter", "ip_vs", "dummy"]
    assert sysctls.content.startswith("net.ipv4.ip_forward = 2\n")
    assert make(system={"skipConfigureOS": True}).find(k.Kernel) is None


def choose_resolver(folder, host, argument):
    """The script's exit status, with `folder` for the root."""
    script = re.sub(r"(?<=[ =])/(etc|run)/", rf"{folder}/\1/", k.resolver_script(host))
    (folder / "etc/kubexm").mkdir(parents=True, exist_ok=True)
    return subprocess.run(["sh", "-c", script, "sh", argument]).returncode


def list_servers(folder, **files):
    for name, servers in files.items():
        path = folder / {"own": "etc", "resolved": "run/systemd/resolve"}[name] / "resolv.conf"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("search lan\n" + "".join(f"nameserver {s}\n" for s in servers.split()))


@pytest.mark.parametrize(
    ("files", "is_link", "servers"),
    [
        ({"own": "192.0.2.53", "resolved": "192.0.2.54"}, True, "192.0.2.53"),
        ({"own": "127.0.0.53", "resolved": "192.0.2.54"}, True, "192.0.2.54"),
        ({"own": "::1 192.0.2.53 192.0.2.54 192.0.2.53"}, False, "192.0.2.53 192.0.2.54"),
        ({"own": "127.0.0.1"}, False, "192.0.2.3"),
        ({}, False, "192.0.2.3"),
    ],
)
def test_pods_get_no_loopback_resolver(make, tmp_path, files, is_link, servers):
    host, chosen = make().w, tmp_path / "etc/kubexm/resolv.conf"
    list_servers(tmp_path, **files)
    assert [choose_resolver(tmp_path, host, how) for how in ("check", "now", "check")] == [1, 0, 0]
    assert chosen.is_symlink() == is_link
    assert re.findall(r"nameserver (\S+)", chosen.read_text()) == servers.split()


def test_a_resolver_file_that_kubexm_writes_keeps_the_search_list(make, tmp_path):
    host, own = make().w, tmp_path / "etc/resolv.conf"
    own.parent.mkdir()
    for search in ("search corp.example lan", "search new.example"):
        own.write_text(f"# search old\n{search}\nnameserver 127.0.0.1\noptions timeout:1\n")
        statuses = [choose_resolver(tmp_path, host, how) for how in ("check", "now", "check")]
        chosen = (tmp_path / "etc/kubexm/resolv.conf").read_text()
        assert statuses == [1, 0, 0]
        assert chosen == f"nameserver 192.0.2.3\n{search}\noptions timeout:1\n"


@pytest.mark.parametrize("kind", ["kubexm", "kubeadm"])
def test_each_daemon_waits_for_the_mounts_of_its_folders(make, kind):
    etcd, registry = {"type": kind, "dataDir": "/srv/etcd"}, {"containerdDataDir": "/srv/images"}
    install = make(etcd=etcd, registry=registry)

    def awaited(component, host):
        (daemon,) = component.daemons(host)
        (unit,) = (each for each in daemon.files if each.path.endswith(f"{daemon.unit}.service"))
        section = unit.text(host, ETH0).partition("[Service]")[0]
        return set(re.findall(r"^RequiresMountsFor=(.*)", section, re.MULTILINE))

    assert awaited(install.runtime, install.w) == {"/usr/local/bin", "/opt/cni/bin", "/srv/images"}
    usual = {"/usr/local/bin", "/var/lib/kubelet", "/var/log/pods"}
    assert awaited(install.kubelet, install.w) == usual
    if kind == "kubeadm":
        assert awaited(install.kubelet, install.a) == {*usual, "/srv/etcd"}
    else:
        assert awaited(install.kubelet, install.a) == usual
        assert awaited(install.etcd, install.a) == {"/usr/local/bin", "/srv/etcd"}


def test_containerd_is_labelled_before_it_starts_and_only_under_selinux(make):
    states = {"w": k.HostState(has_selinux=True)}
    install = make(states=states, registry={"containerdDataDir": "/srv/images"})

    def files(host):
        daemons = [*install.runtime.daemons(host), *install.kubelet.daemons(host)]
        return {file.path: file.text(host, ETH0) for each in daemons for file in each.files}

    plain, labelled = files(install.a), files(install.w)
    assert [path for path, text in plain.items() if k.LABEL_SCRIPT in path + text] == []
    assert "label /var/lib/containerd /srv/images" in labelled[k.LABEL_SCRIPT]
    for unit in ("containerd", "kubelet"):
        lines = labelled[f"{k.UNITS}/{unit}.service"].splitlines()
        assert f"ExecStartPre=-/bin/sh {k.LABEL_SCRIPT}" in lines


def test_the_resolver_is_chosen_again_at_a_start_but_waits_for_dhcp(make, tmp_path):
    host, chosen = make().w, tmp_path / "etc/kubexm/resolv.conf"
    list_servers(tmp_path, own="127.0.0.53", resolved="192.0.2.54")
    choose_resolver(tmp_path, host, "now")
    list_servers(tmp_path, resolved="")
    choose_resolver(tmp_path, host, "start")
    assert chosen.resolve() == tmp_path / "run/systemd/resolve/resolv.conf"
    chosen.resolve().unlink()
    list_servers(tmp_path, own="192.0.2.53")
    choose_resolver(tmp_path, host, "start")
    assert chosen.resolve() == tmp_path / "etc/resolv.conf"


def test_only_containerd_keeps_a_proxy(make):
    install = make(kubernetes={"autoRenewCerts": True})
    facts = Facts(probes={"proxy": "proxy\nno_proxy=$'.lan, 10.0.0.0/8\"%'"})
    texts = {
        file.path.split("/")[-1]: file.text(install.a, facts)
        for component in install.components
        for daemon in component.daemons(install.a)
        for file in daemon.files
        if file.path.endswith(".service")
    }
    kept = "no_proxy=.lan,10.0.0.0/8,api.kubexm.internal,10.96.0.0/16\n"
    containerd = texts.pop("containerd.service")
    assert kept in containerd and "https_proxy" not in containerd
    ours = [f"kubexm-{name}" for name in ("approve", "backup", "fence", "renew", "snapshot")]
    assert sorted(texts) == [f"{unit}.service" for unit in ("etcd", "kubelet", *ours)]
    assert all(" https_proxy= " in text and " HTTPS_PROXY= " in text for text in texts.values())


def test_kube_vip_restarts_with_a_renewed_certificate(make):
    def restarted(**endpoint):
        install = make(controlPlaneEndpoint=endpoint)
        return re.findall(r"for pod in (.*); do", install.control_plane.renew_script(install.a))[0]

    assert restarted(**KUBE_VIP) == f"{restarted()} kube-vip"


@pytest.mark.parametrize(
    ("version", "kernel", "waived"),
    [("v1.33.4", (4, 18, 0), True), ("v1.34.3", (4, 18, 0), False), ("v1.33.4", (5, 14, 0), False)],
)
def test_kubeadm_is_kept_from_refusing_rhel_8(make, version, kernel, waived):
    install = make(version=version, states={"w": k.HostState(kernel=kernel)})
    assert ("SystemVerification" in install.control_plane.init_script(install.a)) == waived


# The container runtime.


def test_containerd_holds_the_logins_and_minds_a_missing_capability(make):
    install = make(registry={"auths": {"docker.io": {"username": "me", "password": 'a"b c'}}})
    config = install.runtime.config(install.w, Facts(capabilities=0))
    assert 'configs."registry-1.docker.io".auth]\nusername = "me"\npassword = "a\\"b c"' in config
    assert "restrict_oom_score_adj = true" in config
    assert "restrict_oom_score_adj = false" in install.runtime.config(install.w, Facts())
    assert "KillMode=process" in install.runtime.unit(install.w, ETH0).splitlines()


def test_only_pinned_images_count_as_imported():
    listing = (
        "REF TYPE DIGEST SIZE PLATFORMS LABELS\n"
        "a:1 t sha256:1 1 MiB linux/amd64 x=y,io.cri-containerd.pinned=pinned\n"
        "b:1 t sha256:2 1 MiB linux/amd64 -\n"
    )
    assert k.pinned_images(listing) == {"a:1": "sha256:1"}


# etcd.


def test_etcds_unit_stays_the_same_when_the_cluster_grows(make):
    small, large = (
        make(ONE, etcd={"extraArgs": ["name=$x%"]}),
        make(etcd={"extraArgs": ["name=$x%"]}),
    )
    unit = small.etcd.unit(small.a, Facts())
    assert unit == large.etcd.unit(large.a, Facts())
    assert '"--name=$$x%%"' in unit
    assert large.etcd.bootstrap_env(large.etcd.initial_peers(), "new").startswith(
        "ETCD_INITIAL_CLUSTER=a=https://192.0.2.1:2380,b=https://192.0.2.2:2380\n"
    )


def test_each_etcd_tells_kubeadm_its_own_way(make):
    install = make()
    urls = ["https://192.0.2.1:2379", "https://192.0.2.2:2379"]
    assert install.etcd.kubeadm_section()["external"]["endpoints"] == urls
    _, for_pki = yaml.safe_load_all(install.etcd.pki_configuration(install.a, Facts()))
    assert list(for_pki["etcd"]) == ["local"]
    assert make(etcd={"type": "kubeadm"}).etcd.kubeadm_section()["local"]["imageTag"] == "3.6.5-0"
    assert make(etcd=EXTERNAL).etcd.kubeadm_section() == {"external": EXTERNAL["external"]}
    assert set(install.shared_keys()) == set(k.BACKUP_KEY_FILES)
    assert make(etcd=EXTERNAL).shared_keys() == list(k.CLUSTER_KEY_FILES)


class Members:
    """A host on which etcdctl knows these members, of which those in capitals are healthy."""

    def __init__(self, names):
        self.names, self.host, self.runner = names, k.Host("a"), self

    def run(self, script):
        members = [
            {"ID": 1, "name": name.lower(), "peerURLs": ["p"], "clientURLs": [name.lower()]}
            for name in self.names
        ]
        return json.dumps({"members": members})

    def attempt(self, script):
        said = [{"endpoint": name.lower(), "health": name.isupper()} for name in self.names]
        return k.Reply(0, json.dumps(said), "")


@pytest.mark.parametrize("members", ["A", "Ab", "ABC", "aBC", "ABCDe"])
def test_a_member_may_stop_if_the_others_carry_on_or_never_could(make, members):
    assert make().etcd.require_quorum_without(Members(members)) is None


@pytest.mark.parametrize("members", ["ABc", "ABCde"])
def test_a_member_that_the_quorum_needs_may_not(make, members):
    with pytest.raises(k.KubexmError, match="cost etcd its quorum"):
        make(etcd={"type": "kubeadm"}).etcd.guard_static_pods(Members(members))


@pytest.mark.parametrize(("jobs", "status"), [("", 0), ("7 etcd.service restart running", 1)])
def test_an_etcd_that_answers_is_not_healthy_before_its_restart_has_ended(make, jobs, status):
    install = make()
    stand_ins = f"systemctl() {{ echo {jobs}; }}; etcdctl() {{ :; }}"
    script = f"{stand_ins}\n{install.etcd.health(install.a)}"
    assert subprocess.run(["sh", "-ec", script], capture_output=True).returncode == status


# The load balancer.


@pytest.mark.parametrize(
    ("roles", "endpoint", "of_b", "of_worker", "of_worker_joining"),
    [
        ({"b": "master", "w": "worker"}, {}, "192.0.2.1", "192.0.2.1", "192.0.2.1"),
        (THREE, {}, "192.0.2.2", "127.0.0.1", "192.0.2.1"),
        (THREE, KUBE_VIP, "192.0.2.2", "192.0.2.100", "192.0.2.1"),
        (THREE, {"address": "192.0.2.100"}, "192.0.2.2", "192.0.2.100", "192.0.2.100"),
        (THREE, {"address": "192.0.2.100", "port": 443}, *["192.0.2.100"] * 3),
        (THREE, {"externalDNS": True}, "192.0.2.2", "", ""),
    ],
)
def test_where_the_endpoint_leads(make, roles, endpoint, of_b, of_worker, of_worker_joining):
    install = make(roles, controlPlaneEndpoint=endpoint)
    balancer = install.balancer
    assert (balancer.address_for(install.b), balancer.address_for(install.w)) == (of_b, of_worker)
    assert balancer.address_for_joining(install.w) == of_worker_joining
    assert balancer.hosts_line(of_worker) == (of_worker and f"{of_worker} api.kubexm.internal\n")


def test_a_worker_keeps_its_haproxy_when_one_control_plane_is_left(make):
    install = make(ONE, states={"w": k.HostState(has_haproxy=True)})
    assert install.balancer.runs_on(install.w) and not install.balancer.runs_on(install.a)


def test_haproxy_lists_the_control_planes_and_runs_as_root_only_for_a_low_port(make):
    servers = [line for line in make().balancer.config.splitlines() if " server " in line]
    assert servers[-2:] == ["  server a 192.0.2.1:6443", "  server b 192.0.2.2:6443"]
    for port, context in ((6443, None), (443, {"runAsUser": 0})):
        install = make(controlPlaneEndpoint={"port": port})
        pod = json.loads(install.balancer.pod(install.w))
        assert pod["spec"]["containers"][0].get("securityContext") == context


@pytest.mark.parametrize(("version", "mask"), [("0.8.9", "vip_cidr"), ("1.2.3", "vip_subnet")])
def test_kube_vip_announces_on_the_hosts_own_link(make, version, mask):
    install = make(controlPlaneEndpoint=KUBE_VIP, artifacts={"versions": {"kube-vip": version}})
    (container,) = json.loads(install.balancer.pod(install.a, ETH0))["spec"]["containers"]
    env = {each["name"]: each["value"] for each in container["env"]}
    assert (env["vip_interface"], env["address"], env[mask]) == ("eth0", "192.0.2.100", "32")


# The kubelet.


def test_the_kubelets_unit_and_configuration(make):
    install = make(kubernetes={"maxPods": 9, "kubeletConfiguration": {"failSwapOn": False}})
    assert "swapoff" not in install.kubelet.unit(install.w, Facts())
    assert "swapoff" in make().kubelet.unit(install.w, Facts())
    assert '"--node-ip=192.0.2.3"' in install.kubelet.unit(install.w, Facts())
    settings = json.loads(install.kubelet.settings)
    assert (settings["maxPods"], settings["failSwapOn"]) == (9, False)


def test_a_nodes_patch_touches_only_what_came_from_the_file(make):
    install, role = make(), "node-role.kubernetes.io/worker"
    theirs, ours = {"key": "theirs", "effect": "NoSchedule"}, {"key": "gpu", "effect": "NoSchedule"}
    node = Node(
        "w",
        labels={role: "", "disk": "ssd", "theirs": "yes"},
        annotations={k.MANAGED: f"disk gpu:NoSchedule {role}"},
        taints=[theirs, ours],
        resource_version="7",
    )
    assert install.kubelet.node_patch(install.w, node) == {
        "spec": {"taints": [theirs]},
        "metadata": {
            "labels": {"disk": None},
            "annotations": {k.MANAGED: role},
            "resourceVersion": "7",
        },
    }
    settled = replace(node, annotations={k.MANAGED: role}, taints=[theirs])
    assert install.kubelet.node_patch(install.w, settled) == {}


# The add-ons.


def test_kube_proxy_is_patched_only_to_roll_it_or_give_it_flags(make):
    assert "patch" not in make().kube_proxy.apply_script(is_running=False)
    assert "kubexm.io/settings" in make().kube_proxy.apply_script(is_running=True)
    assert "--v=1" in make(kubernetes={"kubeProxyArgs": ["v=1"]}).kube_proxy.apply_script(False)
    assert "delete" in make(kubernetes={"disableKubeProxy": True}).kube_proxy.apply_script(True)
    nftables = make(kubernetes={"proxyMode": "nftables", "masqueradeAll": True})
    assert nftables.kube_proxy.configuration()["nftables"] == {"masqueradeAll": True}


@pytest.mark.parametrize(
    ("pods", "problem"),
    [
        ([("up", ""), ("up", "")], ""),
        ([("up", ""), ("dead", "")], ""),
        ([("up", ""), ("up", "CrashLoopBackOff")], "CoreDNS: CrashLoopBackOff"),
        ([("dead", "lost"), ("dead", "lost")], "CoreDNS: its pod is on dead, which does not work"),
        ([], "CoreDNS: no pod yet"),
    ],
)
def test_coredns_is_not_waited_for_on_a_dead_node(make, pods, problem):
    snapshot = ApiSnapshot(
        {"up": Node("up"), "dead": Node("dead", problem="no heartbeat")},
        {str(n): Pod(str(n), node, "kube-dns", problem=why) for n, (node, why) in enumerate(pods)},
        {"coredns": 2},
    )
    assert make().dns.problem(snapshot) == problem


@pytest.mark.parametrize(
    ("node", "problem"),
    [("a", "CoreDNS: 503; on a, kube-proxy: CrashLoopBackOff"), ("b", "CoreDNS: 503")],
)
def test_the_wait_for_coredns_names_a_kube_proxy_that_crashes_beside_it(make, node, problem):
    pods = [
        Pod("dns", "a", "kube-dns", problem="503"),
        Pod("proxy", node, "kube-proxy", problem="CrashLoopBackOff"),
    ]
    nodes = {name: Node(name) for name in "ab"}
    snapshot = ApiSnapshot(nodes, {pod.name: pod for pod in pods}, {"coredns": 1})
    assert make().dns.problem(snapshot) == problem


def test_no_value_of_a_chart_is_on_helms_command_line(make):
    chart = {"path": "chart", "values": ["a=planted", "users[0].password=planted", "b=1,c=planted"]}
    install = make(addons=[{"name": "app", "sources": {"chart": chart}}])
    script = install.addons.script(install.spec.addons[0])
    assert "set.json" in script and "planted" not in script


def test_hooks_that_share_a_script_are_told_apart_by_their_materials(make):
    hooks = [{"bash": "cat *", "materials": [name]} for name in ("a/f", "b/f", "a/f")]
    spec = make(system={"preInstall": hooks}).spec
    first, second, again = k.hook_keys(spec.system.pre_install, "pre_install", spec.path.parent)
    assert first == again == k.digest_of("pre_installcat *")[:12] != second


# The control plane.


@pytest.mark.parametrize(("version", "form"), [("v1.30.3", dict), ("v1.31.4", list)])
def test_kubeadms_configuration_follows_the_version(make, version, form):
    kubernetes = {"featureGates": {"A": True}, "apiserverArgs": ["feature-gates=B=false"]}
    install = make(version=version, kubernetes=kubernetes)
    text = install.control_plane.kubeadm_config(install.a, Facts())
    init, cluster, kubelet, proxy = yaml.safe_load_all(text)
    assert isinstance(cluster["apiServer"]["extraArgs"], form)
    assert {"b", "192.0.2.2", "api.kubexm.internal"} <= set(cluster["apiServer"]["certSANs"])
    assert init["nodeRegistration"]["taints"] == [k.CONTROL_PLANE_TAINT]
    assert kubelet["featureGates"] == proxy["featureGates"] == {"A": True}
    assert install.control_plane.flags()["kube-apiserver"]["feature-gates"] == "A=true,B=false"


def test_a_components_flags_reach_the_api_server_unless_the_file_overrides_them(make):
    kubernetes = {"apiserverArgs": ["shutdown-delay-duration=9s"]}
    flags = make(kubernetes=kubernetes, security={"profile": "none"}).control_plane.flags()
    assert flags["kube-apiserver"] == {
        "shutdown-delay-duration": "9s",
        "shutdown-send-retry-after": "true",
    }


def test_init_and_join_record_the_join_last(make):
    install, token = make(), k.Secret("abcdef.0123456789abcdef")
    init = install.control_plane.init_script(install.a)
    joins = [
        install.control_plane.join_script(h, token, "Q0E=", True) for h in (install.b, install.w)
    ]
    assert init.startswith(k.write_marker("founder"))
    assert all(script.endswith(k.write_marker("joined")) for script in (init, *joins))
    assert ["localAPIEndpoint" in script for script in joins] == [True, False]
    assert ["ExternalEtcdVersion" in script for script in (init, *joins)] == [False, True, True]


def test_health_asks_each_program_where_it_listens(make):
    health = make(kubernetes={"schedulerArgs": ["secure-port=1", "bind-address=192.0.2.1"]})
    assert "https://192.0.2.1:1 " in health.control_plane.health()
    assert "https://127.0.0.1:10257 " in health.control_plane.health()


def test_only_the_first_upgrade_applies_and_only_old_kubeadm_is_given_a_crictl(make):
    def script(version, first):
        install = make(version=version)
        return install.control_plane.upgrade_script(install.a, "/s", first)

    assert "kubeadm upgrade apply v1.34.3 --yes" in script("v1.34.3", first=True)
    assert "kubeadm upgrade node" in script("v1.34.3", first=False)
    assert ["crictl" in script(each, True) for each in ("v1.34.3", "v1.30.3")] == [False, True]


def test_the_kubeconfig_names_addresses(make):
    admin = "{clusters: [{cluster: {server: 'https://name'}}], users: [{user: {key: k}}]}"
    config = json.loads(
        make(controlPlaneEndpoint=KUBE_VIP).control_plane.portable_kubeconfig(admin)
    )
    assert {each["name"]: each["cluster"]["server"] for each in config["clusters"]} == {
        "demo": "https://192.0.2.100:6443",
        "demo@a": "https://192.0.2.1:6443",
        "demo@b": "https://192.0.2.2:6443",
    }
    assert config["current-context"] == "demo"


@pytest.mark.parametrize(
    ("present", "flags", "drift"),
    [
        ("  - a\n\n  - --v=1\n", {}, []),
        ("", {}, []),
        ("- a\n- --v=1\n- --mine=1", {}, ["- --mine=1"]),
        ("- a\n- --v=1\n- --mine=1", {"mine": "1"}, []),
        ("- --v=1", {}, ["- a (taken out)"]),
        ("- a", {"v": "1"}, ["- --v=1 (taken out)"]),
        ("- a\n- --v=2", {}, ["- --v=2", "- --v=1 (taken out)"]),
        ("- a\n- --v=2", {"v": "2"}, []),
    ],
)
def test_drift_is_an_edit_that_the_file_does_not_have(present, flags, drift):
    assert k.manifest_drift("- a\n- --v=1\n", present, flags) == drift


def test_a_flag_may_go_by_hand_and_from_the_file_together():
    assert k.manifest_drift("- a\n- --v=1\n", "- a", {}, flags_changed=True) == []


# The timers.


def test_timers(make):
    install = make({"a": "control-plane", "b": "etcd"}, etcd={"backupPeriodHours": 3})
    snapshots, renewal = install.find(k.SnapshotTimer), install.find(k.RenewalTimer)
    assert snapshots.schedule(install.b) == ["OnActiveSec=60min", "OnUnitActiveSec=180min"]
    assert "--endpoints https://192.0.2.2:2379 snapshot save" in snapshots.script(
        install.b, Facts()
    )
    assert f"ExecStart=/bin/sh {snapshots.path}\n" in snapshots.service_unit()
    assert "OnCalendar=*-*-* 01:00\n" in renewal.timer_unit(install.b, Facts())
    scripts = [renewal.script(host, Facts()) for host in (install.a, install.b)]
    assert ["renew etcd-peer " in script for script in scripts] == [False, True]
    assert ["restart kubelet" in script for script in scripts] == [True, False]


# Maintenance, and reset.


def test_maintenance_drains_changes_waits_and_uncordons_in_one_slot(make):
    install, plan = make(), k.FragmentBuilder("t")
    drain = k.Drain(install.api, lambda c: k.NOTHING, timeout=1)
    steps, health = [k.Command("change", "true")], [k.WaitFor("wait", "true")]
    k.node_maintenance(plan, [install.w], steps, health=health, drain=drain, slots=2)
    assert [node.step.name for node in plan.fragment.nodes] == [
        *("begin maintenance", "drain the node", "change", "wait"),
        *("uncordon the node", "end maintenance"),
    ]
    (rolling,) = {node.rolling for node in plan.fragment.nodes}
    assert rolling.slots == 2


def test_the_ledger_is_undone_backwards_but_for_what_went_with_its_folder():
    ledger = k.Ledger(
        "folder /opt/a b\ntree /opt/a b/ours\nfile /opt/a b/ours/gone\nkept /opt/theirs\n"
        "file /etc/systemd/system/kubelet.service\nunit kubelet\nunit chrony\n"
    )
    assert [line.partition(" 2>")[0] for line in ledger.undo_script().splitlines()] == [
        "rm -f /etc/systemd/system/kubelet.service",
        "rmdir '/opt/a b/ours'",
        "rmdir '/opt/a b'",
        "systemctl daemon-reload",
        "systemctl reset-failed kubelet",
        "systemctl try-restart chrony",
    ]


def test_swap_units_start_only_once_systemd_has_seen_the_mask_go():
    undo = k.Ledger(f"swap on\nfile {k.SWAP_MASK}\n").undo_script()
    steps = [f"rm -f {k.SWAP_MASK}", "systemctl daemon-reload", "systemctl start swap.target"]
    assert sorted(steps, key=undo.index) == steps


def test_of_the_files_replaced_in_a_shared_folder_only_the_sites_own_come_back():
    """A restore replaces the keys that kubeadm made."""
    ledger = k.Ledger(
        "theirs /k/site\nlisted /k\nkept /k\nreplaced /k/site\nreplaced /k/pki/ca.key"
    )
    assert "/k/site" in ledger.undo_script() and "ca.key" not in ledger.undo_script()


def test_only_a_line_feed_ends_an_entry_of_the_ledger():
    assert k.Ledger("theirs /a\r\ntheirs /b\u2028c\n").subjects("theirs") == ["/a\r", "/b\u2028c"]


def test_the_manuals_component_is_planned_as_it_says(make):
    text = (Path(__file__).parents[2] / "docs/development.md").read_text()
    example = text.split("### A component")[1].split("```python\n")[1].split("```")[0]
    names = dict(vars(k))
    exec(example, names)
    install = make()
    install.components.append(names["JournalLimit"](install.model))
    runtime = install.spec.runtime_builder().offline().with_config(install)
    graph = k.Pipeline("p", k.Module("m", names["limit_journal"])).plan(runtime.task_context())
    assert {node.id: len(node.hosts) for node in graph.nodes} == {
        "limit-journal.write-kubexm-conf": 3,
        "limit-journal.start-systemd-journald": 3,
    }


def test_a_sysctl_may_name_a_vlan(make):
    kernel = make(system={"sysctlParams": {"net.ipv4.conf.eth0/100.rp_filter": 2}}).find(k.Kernel)
    assert "net.ipv4.conf.eth0/100.rp_filter = 2\n" in kernel.files()[1].content
    assert ">/proc/sys/net/ipv4/conf/eth0.100/rp_filter;" in kernel.steps()[-1].script


@pytest.mark.parametrize(
    ("version", "host", "timeouts"),
    [
        ("v1.34.3", "b", {"kubernetesAPICall": "5m0s"}),
        ("v1.34.3", "w", None),
        ("v1.30.3", "b", None),
    ],
)
def test_a_joining_control_plane_may_wait_for_its_api_server(make, version, host, timeouts):
    install = make(version=version)
    join = k.Kubeadm(install.model).join_configuration(getattr(install, host), "token")
    assert join.get("timeouts") == timeouts
