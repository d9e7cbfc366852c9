"""Moves that take a whole cluster along: to other addresses, and through several minors."""

import pytest

from lab import await_answer, check_traffic, stock
from lab.bastion import VERSION, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]
BETA_API = "admissionregistration.k8s.io/v1beta1"


@pytest.mark.long(minutes=4)
@pytest.mark.parametrize(("etcd", "moving"), [("kubexm", 1), ("kubeadm", 2)])
def test_the_only_control_plane_gets_another_address(op, etcd, moving):
    op.boot(shape(1, 1))
    op.spec.update(etcd={"type": etcd}, security={"profile": "cis"})
    op.run("create")
    check_traffic(op.kubectl, "node1", "node2")
    op.kubectl("exec", "web-node1", "--", "sh", "-c", "echo precious >/tmp/data")
    op.kubectl("create", "secret", "generic", "kept", "--from-literal=word=precious")

    for number, host in enumerate(op.spec["hosts"][:moving], 51):
        host["address"] = f"192.0.2.{number}"
        op.lab.renumber(host["name"], host["address"])
    assert "`change-address`" in op.run("create", status=2)
    op.kill_at(["change-address", "--yes"], "stop the control plane and etcd on node1", delay=2)
    assert "run change-address again" in op.run("create", status=2)
    op.run("change-address", "--yes")

    assert op.kubectl("exec", "web-node1", "--", "cat", "/tmp/data") == "precious"
    assert op.get("secret/kept")["data"]
    assert await_answer(op.kubectl, "node1", "node2") == "hello from node1"
    assert "https://192.0.2.51:2380" in op.etcdctl("node1", "member list")
    assert "Nothing would change" in op.run("create", "--check")
    assert op.status()["differences"] == []


@pytest.mark.long(minutes=8)
def test_one_command_goes_through_two_minors(op):
    op.boot(shape(1, 1), stock.bundle_folder("1.32.3"))
    op.spec["kubernetes"]["apiserverArgs"] = {"runtime-config": f"{BETA_API}=true"}
    op.run("create")
    op.kubectl("get", "--raw", f"/apis/{BETA_API}/validatingadmissionpolicies")

    op.spec["kubernetes"]["version"] = VERSION
    last, middle = (f"--bundle={stock.bundle_folder(each)}" for each in (VERSION, "1.33.4"))
    assert "skips a minor" in op.run("upgrade", last, status=2)
    said = op.run("upgrade", last, middle, "--check", status=3)
    assert "v1.32.3 becomes v1.33.4" in said and "then v1.33.4 becomes v1.34.3" in said
    removed = f"{BETA_API} validatingadmissionpolicies, which 1.34 removes"
    assert removed in said
    assert removed in op.run("upgrade", last, middle, status=2)

    op.kill_at(["upgrade", last, middle, "--yes"], "update kubelet on node1")
    assert "The next is to v1.34.3" in op.run("upgrade", last, middle, "--yes")
    assert op.versions()[0] == {("v1.34.3", "containerd://2.1")}
    assert check_traffic(op.kubectl, "node1", "node2") == "hello from node1"
    assert "Nothing would change" in op.run("create", "--check", last)
