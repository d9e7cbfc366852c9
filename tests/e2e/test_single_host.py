"""One hardened host, through an upgrade, a renewal, new CAs and an encrypted backup."""

import json

import pytest

from lab import check_traffic, stock
from lab.bastion import VERSION, old_bundle, shape
from lab.cis import failed_checks
from lab.machine import call

pytestmark = pytest.mark.lab
CERTIFICATES = """cd /etc/kubernetes
sha256sum pki/apiserver.crt pki/etcd/server.crt pki/apiserver-etcd-client.crt admin.conf \\
  /var/lib/kubelet/pki/kubelet-client-current.pem /var/lib/kubelet/pki/kubelet-server-current.pem"""


def test_one_host_is_upgraded_and_its_certificates_renewed(op):
    op.boot(shape(1, 0), old_bundle())
    op.spec["security"] = {"profile": "cis"}
    op.run("create")
    assert op.versions() == ({("v1.33.4", "containerd://1.7")}, {"3.5.16"})
    op.kubectl("create", "secret", "generic", "earlier", "--from-literal=word=value-of-earlier")

    call("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", op.folder / "key")
    op.spec["backup"] = {"recipients": [(op.folder / "key.pub").read_text()]}
    op.spec["global"]["bundle"] = str(stock.bundle_with_age(VERSION))
    op.run("upgrade")
    assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})

    before, ca = op.lab.sh("node1", CERTIFICATES).splitlines(), op.authorities("node1")
    op.run("certs", "renew")
    assert set(before).isdisjoint(op.lab.sh("node1", CERTIFICATES).splitlines())
    assert op.authorities("node1") == ca

    op.run("certs", "rotate-ca", "--yes")
    assert op.authorities("node1") != ca

    made = op.read("node1", op.lab.sh("node1", "ls /var/backups/etcd/*.age"))
    (op.folder / "timer.age").write_bytes(made)
    said = op.run("backup", "verify", "timer.age", "--identity=key", "--json", file=False)
    assert json.loads(said)["objects"]["secrets"] == 1

    assert op.get("secret/earlier")["data"]
    assert op.lab.sh("node1", "grep -rl value-of-earlier /var/lib/etcd || [ $? = 1 ]") == ""
    assert failed_checks(op) == set()
    assert check_traffic(op.kubectl, "node1", "node1") == "hello from node1"
    assert "Nothing would change" in op.run("create", "--check")
