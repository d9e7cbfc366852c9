"""Throw-away Linux hosts (systemd and sshd) on one machine, on a network with no way out.

Real kubeadm, kubelet, containerd and etcd run on them. `python3 tests/lab` lists the commands.
"""

from . import stock
from .cluster import cluster_file
from .hosts import Lab
from .machine import LabError, missing
from .traffic import Kubectl, await_answer, check_traffic, import_busybox

__all__ = [
    "Kubectl",
    "Lab",
    "LabError",
    "await_answer",
    "check_traffic",
    "cluster_file",
    "import_busybox",
    "missing",
    "stock",
]
