"""The scored checks of the CIS Kubernetes Benchmark 1.12, read from a host's processes and files.

The numbers, and which checks are scored, are as in Aqua Security's kube-bench (cfg/cis-1.12).
"""

from __future__ import annotations

import json
import re
from typing import Callable, Mapping

from .bastion import Operator

KUBERNETES, UNITS = "/etc/kubernetes", "/etc/systemd/system"
Flags = Mapping[str, str]
# For each file: the check of its mode, and that of its owner.
CONTROL_PLANE_FILES = {
    f"{KUBERNETES}/manifests/kube-apiserver.yaml": ("1.1.1", "1.1.2"),
    f"{KUBERNETES}/manifests/kube-controller-manager.yaml": ("1.1.3", "1.1.4"),
    f"{KUBERNETES}/manifests/kube-scheduler.yaml": ("1.1.5", "1.1.6"),
    f"{KUBERNETES}/*admin.conf": ("1.1.13", "1.1.14"),
    f"{KUBERNETES}/scheduler.conf": ("1.1.15", "1.1.16"),
    f"{KUBERNETES}/controller-manager.conf": ("1.1.17", "1.1.18"),
}
ETCD_FILES = {f"{KUBERNETES}/manifests/etcd.yaml {UNITS}/etcd.service": ("1.1.7", "1.1.8")}
NODE_FILES = {
    f"{UNITS}/kubelet.service {UNITS}/kubelet.service.d/*": ("4.1.1", "4.1.2"),
    f"{KUBERNETES}/kubelet.conf": ("4.1.5", "4.1.6"),
    "/var/lib/kubelet/config.yaml": ("4.1.9", "4.1.10"),
}


def has(*names: str) -> Callable[[Flags], bool]:
    return lambda flags: all(map(flags.get, names))


def equals(name: str, value: str, default: str = "") -> Callable[[Flags], bool]:
    return lambda flags: flags.get(name, default) == value


def lists(name: str, word: str, wanted: bool = True) -> Callable[[Flags], bool]:
    return lambda flags: (word in flags.get(name, "").split(",")) == wanted


def at_least(name: str, least: int) -> Callable[[Flags], bool]:
    return lambda flags: int(flags.get(name, 0)) >= least


FLAG_CHECKS = {
    "kube-apiserver": {
        "1.2.2": equals("token-auth-file", ""),
        "1.2.4": has("kubelet-client-certificate", "kubelet-client-key"),
        "1.2.5": has("kubelet-certificate-authority"),
        "1.2.6": lists("authorization-mode", "AlwaysAllow", False),
        "1.2.7": lists("authorization-mode", "Node"),
        "1.2.8": lists("authorization-mode", "RBAC"),
        "1.2.10": lists("enable-admission-plugins", "AlwaysAdmit", False),
        "1.2.12": lists("disable-admission-plugins", "ServiceAccount", False),
        "1.2.13": lists("disable-admission-plugins", "NamespaceLifecycle", False),
        "1.2.14": lists("enable-admission-plugins", "NodeRestriction"),
        "1.2.15": equals("profiling", "false"),
        "1.2.16": has("audit-log-path"),
        "1.2.17": at_least("audit-log-maxage", 30),
        "1.2.18": at_least("audit-log-maxbackup", 10),
        "1.2.19": at_least("audit-log-maxsize", 100),
        "1.2.21": equals("service-account-lookup", "true", default="true"),
        "1.2.22": has("service-account-key-file"),
        "1.2.23": has("etcd-certfile", "etcd-keyfile"),
        "1.2.24": has("tls-cert-file", "tls-private-key-file"),
        "1.2.25": has("client-ca-file"),
        "1.2.26": has("etcd-cafile"),
        "1.2.30": equals("service-account-extend-token-expiration", "false"),
    },
    "kube-controller-manager": {
        "1.3.2": equals("profiling", "false"),
        "1.3.3": equals("use-service-account-credentials", "true"),
        "1.3.4": has("service-account-private-key-file"),
        "1.3.5": has("root-ca-file"),
        "1.3.6": lists("feature-gates", "RotateKubeletServerCertificate=false", False),
        "1.3.7": equals("bind-address", "127.0.0.1"),
    },
    "kube-scheduler": {
        "1.4.1": equals("profiling", "false"),
        "1.4.2": equals("bind-address", "127.0.0.1"),
    },
    "etcd": {
        "2.1": has("cert-file", "key-file"),
        "2.2": equals("client-cert-auth", "true"),
        "2.3": equals("auto-tls", "false", default="false"),
        "2.4": has("peer-cert-file", "peer-key-file"),
        "2.5": equals("peer-client-cert-auth", "true"),
        "2.6": equals("peer-auto-tls", "false", default="false"),
    },
}


def flags_of(op: Operator, host: str, program: str) -> Flags:
    command = op.lab.sh(host, f"tr '\\0' '\\n' </proc/$(pgrep -x {program[:15]})/cmdline")
    return dict(re.findall(r"^--([\w-]+)=(.*)", command, re.MULTILINE))


def _files(op: Operator, host: str, files: Mapping[str, tuple[str, str]]) -> dict[str, bool]:
    verdicts = {}
    for paths, (of_mode, of_owner) in files.items():
        words = op.lab.sh(host, f"stat -c '%a %U:%G' {paths} 2>/dev/null", check=False).split()
        verdicts[of_mode] = set(words[::2]) == {"600"}
        verdicts[of_owner] = set(words[1::2]) == {"root:root"}
    return verdicts


def _node(op: Operator, host: str) -> dict[str, bool]:
    """The kubelet is asked what it runs with."""
    answer = op.kubectl("get", "--raw", f"/api/v1/nodes/{host}/proxy/configz")
    kubelet = json.loads(answer)["kubeletconfig"]
    metrics = op.lab.sh(host, "ss -Hltn 'sport = :10249'").split()[3]
    return {
        **_files(op, host, NODE_FILES),
        "4.2.1": not kubelet["authentication"]["anonymous"]["enabled"],
        "4.2.2": kubelet["authorization"]["mode"] != "AlwaysAllow",
        "4.2.3": bool(kubelet["authentication"]["x509"]["clientCAFile"]),
        "4.2.6": kubelet["makeIPTablesUtilChains"],
        "4.2.10": kubelet["rotateCertificates"],
        "4.3.1": metrics == "127.0.0.1:10249",
    }


def _control_plane(op: Operator, host: str) -> dict[str, bool]:
    """It is an etcd member too."""
    verdicts = _files(op, host, {**CONTROL_PLANE_FILES, **ETCD_FILES})
    for program, checks in FLAG_CHECKS.items():
        flags = flags_of(op, host, program)
        verdicts.update((number, check(flags)) for number, check in checks.items())
    data = flags_of(op, host, "etcd")["data-dir"]
    owners = op.lab.sh(host, f"find {KUBERNETES}/pki -printf '%u:%g\\n'").split()
    return {
        **verdicts,
        "1.1.11": op.lab.sh(host, f"stat -c %a {data}") == "700",
        "1.1.12": op.lab.sh(host, f"stat -c %U:%G {data}") == "etcd:etcd",
        "1.1.19": set(owners) == {"root:root"},
    }


def failed_checks(op: Operator) -> set[str]:
    """On any host of the cluster file."""
    failed = set()
    for host in op.spec["hosts"]:
        verdicts = _node(op, host["name"])
        if "control-plane" in host["roles"]:
            verdicts.update(_control_plane(op, host["name"]))
        failed.update(number for number, has_passed in verdicts.items() if not has_passed)
    return failed
