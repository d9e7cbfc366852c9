"""Every key of the cluster file, by what may become of it under a running cluster."""

import json
from dataclasses import dataclass, field

from .hosts import merged
from .hosts_state import KUBE_ROUTER

API, MANAGER, SCHEDULER = "kube-apiserver", "kube-controller-manager", "kube-scheduler"
PROXY, COREFILE = "daemonset/kube-proxy", "configmap/coredns"
SNAPSHOTS, SNAPSHOT_TIMER = "/etc/kubexm/snapshot-etcd", "kubexm-snapshot.timer"
CALICO, FLANNEL = "daemonset/calico-node", "configmap/kube-flannel-cfg"
ETCD_HOSTS = "those of etcd"
POLICY = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, users: [auditor]}]\n"
BACKUPS = "/etc/kubexm/make-backup"
RECIPIENT = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"
ADDON = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "extra"}}
# The files that the keys below name, beside the cluster file.
LOCAL_FILES = {
    "policy.yaml": POLICY,
    "addon.yaml": json.dumps(ADDON),
    "old.pem": "the old PEM text\n",
    "new.pem": "the new PEM text\n",
}


def nested(values):
    """Make a spec of {"a.b": 1}. A pool's keys are for the workers, and a host's for w."""
    spec = {}
    for name, value in values.items():
        name = name.replace("pools.", "pools.worker.").replace("hosts.", "hosts.w.")
        for part in reversed(name.split(".")):
            value = {part: value}
        spec = merged(spec, value)
    return spec


@dataclass(frozen=True)
class Key:
    """A value for a key, and the `sign` of it that shows at a `place` once it has taken effect.

    World.seen_by says what a place is. With `sign` None, the place itself is to be gone.
    """

    name: str
    value: object
    place: str
    sign: object
    base: dict = field(default_factory=dict)  # other keys, that the cluster has from the start
    also: dict = field(default_factory=dict)  # other keys, that come and go with this one
    removes: bool = False  # the sign is to be gone from the place
    on: str = ""  # the only hosts that get it
    off: object = None  # the value that turns it off, where a running cluster would keep it
    stays: str = ""  # a pattern for what may differ from before, once it is taken out
    lasts: bool = False  # taking it out does not undo it
    is_for_all: bool = False  # a command that cannot bring it to all hosts at once may refuse it
    is_alone: bool = False  # it cannot be in one file with all the others

    @property
    def change(self):
        return nested({self.name: self.value, **self.also})

    def is_in_effect(self, world):
        seen = world.seen_by(self.place)
        if self.sign is None:
            return not seen
        hosts = list(self.on) or list(seen)
        if self.on == ETCD_HOSTS:
            hosts = list(world.members)
        texts = [seen.get(host, "") for host in hosts]
        return bool(texts) and all((self.sign in text) != self.removes for text in texts)


def hook(moment):
    """A hook is the site's own code, which kubexm cannot undo."""
    path = f"/srv/{moment}"
    return Key(f"system.{moment}", [f"touch {path}"], path, "touched", on="awx", **lasting(path))


def lasting(stays):
    return {"lasts": True, "stays": stays}


def corefile(name, value, sign):
    """What comes back is kubexm's wording of kubeadm's Corefile."""
    return Key(f"dns.{name}", value, COREFILE, sign, stays=COREFILE)


def audit(name, value, sign, **more):
    base = {"kubernetes.audit.enabled": True}
    return Key(f"kubernetes.audit.{name}", value, API, sign, base, **more)


def network(name, value, place, sign):
    base = {"network.plugin": name.partition(".")[0]}
    return Key(f"network.{name}", value, place, sign, base, is_alone=True)


def endpoint(name, value, sign, also=(), **more):
    name = f"controlPlaneEndpoint.{name}"
    return Key(name, value, "kubelet", sign, also=dict(also), on="wx", is_alone=True, **more)


def external_etcd(name, value, place, sign):
    base = {f"etcd.external.{each}": "old.pem" for each in ("caFile", "certFile", "keyFile")}
    base.update({"etcd.type": "external", "etcd.external.endpoints": ["https://198.51.100.7:2379"]})
    return Key(f"etcd.external.{name}", value, place, sign, base, is_alone=True)


def containerd(prefix, **more):
    config = {"plugins": {"io.containerd.grpc.v1.cri": {"max_concurrent_downloads": len(prefix)}}}
    runtime, proxy = prefix[0] + "run", f"http://{prefix[0]}.example.com:3128"
    direct, base = f"{prefix[0]}.direct.example.com", {"containerd.proxy": "http://p.example.com"}
    if not more:  # the workers' pool overrides these two
        more = {"on": "a"}
    return [
        Key(f"{prefix}.config", config, "containerd", f"downloads = {len(prefix)}", **more),
        Key(f"{prefix}.runtimes", {runtime: {"binary": "/opt/r"}}, "containerd", runtime, **more),
        Key(f"{prefix}.proxy", proxy, "containerd", proxy, **more),
        Key(f"{prefix}.noProxy", [direct], "containerd", direct, base, **more),
    ]


_VIP = {"controlPlaneEndpoint.address": "192.0.2.100"}
_BALANCER = {"controlPlaneEndpoint.address": "198.51.100.9"}
_EXTERNAL_PKI = "/etc/kubernetes/pki/external-etcd"
# Turned off, encryption keeps its keys for old snapshots, and a configuration that writes plainly.
_KEYS_STAY = "encryption|kubeadm|valid.yaml|kube-apiserver|control-plane|cluster.json"
_CERTIFICATE_STAYS = "kubelet-server-current"
_HARDENING = {"is_for_all": True, "is_alone": True}
CHANGEABLE = [
    endpoint("address", "198.51.100.9", "198.51.100.9", stays="haproxy"),
    endpoint("internalLoadbalancer", "kube-vip", "192.0.2.100", _VIP),
    endpoint("externalLoadbalancer", "external", "198.51.100.9", _BALANCER),
    Key(
        "controlPlaneEndpoint.externalDNS",
        True,
        "haproxy",
        None,
        {"controlPlaneEndpoint.internalLoadbalancer": "haproxy"},
        also={"controlPlaneEndpoint.internalLoadbalancer": ""},
        is_alone=True,
    ),
    Key("kubernetes.clusterName", "renamed", MANAGER, "renamed"),
    Key("kubernetes.proxyMode", "ipvs", PROXY, "ipvs"),
    Key("kubernetes.disableKubeProxy", True, PROXY, None, is_alone=True),
    Key("kubernetes.enableKubeProxy", False, PROXY, None, is_alone=True),
    Key("kubernetes.masqueradeAll", True, PROXY, "masqueradeAll"),
    Key("kubernetes.maxPods", 77, "kubelet", '"maxPods": 77'),
    Key("kubernetes.podPidsLimit", 4000, "kubelet", '"podPidsLimit": 4000'),
    Key("kubernetes.autoRenewCerts", False, "kubexm-renew.timer", None, off=True),
    Key("kubernetes.certificateValidity", "1000h", "/etc/kubexm/kubeadm.yaml", "3600000s"),
    Key(
        "kubernetes.apiserverCertExtraSans",
        ["api.example.com"],
        "/etc/kubernetes/pki/apiserver.crt",
        "api.example.com",
    ),
    Key("kubernetes.featureGates", {"SomeGate": True}, SCHEDULER, "SomeGate"),
    Key("kubernetes.apiserverArgs", {"event-ttl": "2h"}, API, "event-ttl"),
    Key("kubernetes.controllerManagerArgs", {"kube-api-qps": "40"}, MANAGER, "kube-api-qps"),
    Key("kubernetes.schedulerArgs", {"kube-api-burst": "80"}, SCHEDULER, "kube-api-burst"),
    Key("kubernetes.kubeletArgs", {"v": "3"}, "kubelet", "--v=3"),
    Key("kubernetes.kubeProxyArgs", {"v": "4"}, PROXY, "--v=4"),
    Key("kubernetes.kubeletConfiguration", {"eventBurst": 9}, "kubelet", "eventBurst"),
    Key("kubernetes.kubeProxyConfiguration", {"oomScoreAdj": -9}, PROXY, "oomScoreAdj"),
    Key("kubernetes.audit.enabled", True, API, "audit-log-path"),
    audit("policy", POLICY, "auditor"),
    audit("policyFile", "policy.yaml", "auditor", is_alone=True),
    audit("logPath", "/var/log/elsewhere/audit.log", "elsewhere"),
    audit("maxAge", 311, '"311"'),
    audit("maxBackups", 312, '"312"'),
    audit("maxSize", 313, '"313"'),
    Key("kubernetes.files", [{"path": "/etc/site/x", "content": "site text"}], API, "site text"),
    external_etcd("endpoints", ["https://198.51.100.8:2379"], API, "198.51.100.8"),
    external_etcd("caFile", "new.pem", f"{_EXTERNAL_PKI}/ca.crt", "new"),
    external_etcd("certFile", "new.pem", f"{_EXTERNAL_PKI}/client.crt", "new"),
    external_etcd("keyFile", "new.pem", f"{_EXTERNAL_PKI}/client.key", "new"),
    Key("etcd.extraArgs", {"snapshot-count": "5000"}, "etcd", "snapshot-count"),
    Key("etcd.backupDir", "/srv/snapshots", SNAPSHOTS, "/srv/snapshots"),
    Key("etcd.backupPeriod", 0, SNAPSHOT_TIMER, None, is_alone=True),
    Key("etcd.backupPeriodHours", 7, SNAPSHOT_TIMER, "420min"),
    Key("etcd.keepBackupNumber", 17, SNAPSHOTS, "tail -n 17"),
    Key("backup.recipients", [RECIPIENT], BACKUPS, RECIPIENT, stays="bin/age", is_alone=True),
    Key(
        "backup.destination",
        "/mnt/backups",
        BACKUPS,
        "store /mnt/backups",
        {"backup.recipients": [RECIPIENT]},
        is_alone=True,
    ),
    Key(
        "network.bridge.mode",
        "vxlan",
        "kubexm-routes",
        "type vxlan",
        off="routed",
        is_for_all=True,
    ),
    Key(
        "network.policy",
        "enforce",
        KUBE_ROUTER,
        "--run-firewall=true",
        {"network.policy": "none"},
        off="none",
        is_for_all=True,
    ),
    network("calico.ipipMode", "CrossSubnet", CALICO, "CrossSubnet"),
    network("calico.vxlanMode", "CrossSubnet", CALICO, "CrossSubnet"),
    network("calico.vethMTU", 1380, "configmap/calico-config", "1380"),
    network("calico.ipAutoDetectionMethod", "interface=eth7", CALICO, "eth7"),
    network("flannel.backendMode", "host-gw", FLANNEL, "host-gw"),
    network("flannel.directRouting", True, FLANNEL, "DirectRouting"),
    Key("registry.privateRegistry", "hub.example.com", API, "hub.example.com", is_alone=True),
    Key(
        "registry.namespaceOverride",
        "flat",
        API,
        "hub.example.com/flat",
        {"registry.privateRegistry": "hub.example.com"},
        is_alone=True,
    ),
    Key("registry.registryMirrors", ["https://m.example.com"], "containerd", "m.example.com"),
    Key("registry.insecureRegistries", ["old.example.com"], "containerd", "old.example.com"),
    Key(
        "registry.auths",
        {"r.example.com": {"username": "puller", "password": "made-up-login"}},
        "containerd",
        "puller",
    ),
    # The host's own settings and software may be in use by then.
    Key(
        "system.ntpServers",
        ["time.example.com"],
        "systemd-timesyncd",
        "time.example.com",
        on="awx",
        **lasting("timesyncd"),
    ),
    Key("system.timezone", "Asia/Tokyo", "/etc/localtime", "Tokyo", on="awx", **lasting("localt")),
    Key("system.debs", ["socat"], "/packages/socat", "installed", on="aw", **lasting("socat")),
    Key("system.rpms", ["nmap"], "/packages/nmap", "installed", on="x", **lasting("nmap")),
    Key("system.modules", ["sctp"], "kernel", "sctp", **lasting("module sctp")),
    Key("system.sysctlParams", {"vm.swappiness": "7"}, "kernel", "swappiness"),
    Key("system.skipConfigureOS", True, "kubelet", "swapoff", removes=True, is_alone=True),
    *map(hook, ("preInstall", "postClusterInstall", "postInstall")),
    Key(
        "security.profile",
        "cis",
        API,
        "tls-cipher-suites",
        also={"security.encryptSecrets": False},
        stays=f"{_CERTIFICATE_STAYS}|/users/etcd|/proc/sys/(vm|kernel)",
        **_HARDENING,
    ),
    Key(
        "security.encryptSecrets", True, API, "secretbox", off=False, stays=_KEYS_STAY, **_HARDENING
    ),
    Key(
        "security.kubeletServingCertificates",
        True,
        API,
        "kubelet-certificate-authority",
        stays=_CERTIFICATE_STAYS,
        **_HARDENING,
    ),
    Key("security.etcdUser", True, "/users/etcd", "etcd", on=ETCD_HOSTS, **lasting("/users/etcd")),
    Key("security.selinux", False, "containerd", "enable_selinux", removes=True, on="x", off=True),
    *containerd("containerd"),
    *containerd("pools.containerd", on="wx"),
    Key("pools.kubeletConfiguration", {"podsPerCore": 9}, "kubelet", "podsPerCore", on="wx"),
    Key("pools.kubeletArgs", {"provider-id": "p"}, "kubelet", "provider-id", on="wx"),
    Key("pools.labels", {"pool": "blue"}, "node", "blue", on="wx"),
    Key("pools.taints", ["pooled:NoSchedule"], "node", "pooled", on="wx"),
    Key("hosts.labels", {"disk": "ssd"}, "node", "ssd", on="w"),
    Key("hosts.taints", ["gpu:NoSchedule"], "node", "gpu", on="w"),
    Key("dns.nodeEtcHosts", ["203.0.113.1 nas"], "/etc/hosts", "203.0.113.1 nas"),
    corefile("dnsEtcHosts", ["203.0.113.2 wiki"], "wiki"),
    corefile("coredns.upstreamDNSServers", ["203.0.113.53"], "203.0.113.53"),
    corefile(
        "coredns.externalZones", [{"zones": ["corp"], "nameservers": ["203.0.113.3"]}], "corp"
    ),
    corefile("coredns.rewriteBlock", "rewrite name old.example new.example", "old.example"),
    corefile("coredns.additionalConfigs", "whoami", "whoami"),
    Key(
        "addons",
        [{"name": "extra", "sources": [{"yaml": {"path": ["addon.yaml"]}}]}],
        "configmap/extra",
        "extra",
    ),
]
KEYS = {key.name: key for key in CHANGEABLE}
# Each with a value that every command must refuse.
FIXED = {
    "controlPlaneEndpoint.domain": "api.example.com",
    "controlPlaneEndpoint.port": 7443,
    "kubernetes.dnsDomain": "other.local",
    "kubernetes.nodeCidrMaskSize": 25,
    "etcd.type": "kubeadm",
    "etcd.port": 3379,
    "etcd.peerPort": 3380,
    "etcd.dataDir": "/srv/etcd",
    "network.plugin": "flannel",
    "network.kubePodsCIDR": "10.240.0.0/16",
    "network.kubeServiceCIDR": "10.100.0.0/16",
    "registry.containerdDataDir": "/srv/containerd",
}
# Patterns for the keys that set nothing up on a running cluster's hosts, and why.
NO_SETTINGS = {
    r"global\..*|waive": "how kubexm itself works",
    r"hosts\.(?!labels|taints).*|roleGroups": "which hosts there are, and how to reach them",
    r"artifacts\..*|kubernetes\.version": "what a bundle holds, which `upgrade` brings",
    r"security\.ca\..*": "only a new cluster takes it",
    r"kubernetes\.(type|containerManager)|controlPlaneEndpoint\.kubevipMode": "it has one value",
}
