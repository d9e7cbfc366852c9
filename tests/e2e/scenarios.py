"""What the scenarios of several files share."""

import contextlib

import kubexm
from lab.hosts import BASTION
from lab.upstream import Upstream

# kubexm knows the SHA-256 of its default downloads, so the lab's own builds go by other versions.
UNPINNED = {
    "containerd": "2.1.4",
    "runc": "1.4.0",
    "cni": "1.9.0",
    "crictl": "1.34.1",
    "helm": "3.19.1",
}
_IMPATIENT = """\
import sys
sys.path.insert(0, "built.pyz")
import kubexm
vars(kubexm).update({seconds})
kubexm.run()
"""


def upstream_for(op, folder, **options):
    return Upstream(folder, op.lab.command(), BASTION, UNPINNED, **options)


def problems(op, **options):
    return "\n".join(op.status(1, **options)["problems"])


def healthy_members(op, status=0):
    return [member["name"] for member in op.status(status)["etcd"] if member["healthy"]]


@contextlib.contextmanager
def impatient(op, **seconds):
    """For a wait that is meant to be in vain: the archive runs with these constants lowered."""
    assert all(each < getattr(kubexm, name) for name, each in seconds.items())
    archive, aside = op.folder / "kubexm.pyz", op.folder / "built.pyz"
    archive.rename(aside)
    archive.write_text(_IMPATIENT.format(seconds=seconds))
    try:
        yield
    finally:
        aside.replace(archive)


def shorten_shutdowns(op, hosts):
    """The lab's pause image ignores SIGTERM, and systemd would give it 90 s."""
    for host in hosts:
        setting = "echo DefaultTimeoutStopSec=5s >>/etc/systemd/system.conf"
        op.lab.sh(host, f"{setting}; systemctl daemon-reexec")
