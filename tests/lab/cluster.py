"""The cluster file for lab hosts."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from .hosts import Lab


def cluster_file(lab: Lab, roles: Mapping[str, Sequence[str]], name: str = "lab") -> dict[str, Any]:
    """A cluster of the hosts in `roles`. It names no version, so the bundle decides."""
    return {
        "apiVersion": "kubexm.io/v1alpha1",
        "kind": "Cluster",
        "metadata": {"name": name},
        "spec": {
            "global": {
                "user": "root",
                "privateKeyPath": str(lab.key),
                "knownHostsFile": str(lab.known_hosts),
            },
            "hosts": [
                {"name": host, "address": lab.address(host), "roles": list(its_roles)}
                for host, its_roles in roles.items()
            ],
            "kubernetes": {
                # The hosts share this machine's disk, which may be nearly full.
                "kubeletConfiguration": {
                    "evictionHard": {"nodefs.available": "1%"},
                    "imageGCHighThresholdPercent": 100,
                },
                # The size of the conntrack table cannot be set from a network namespace.
                "kubeProxyConfiguration": {"conntrack": {"maxPerCore": 0}},
            },
            "network": {"plugin": "bridge"},
            # Most scenarios are not about hardening, and are quicker without it.
            "security": {"profile": "none"},
        },
    }
