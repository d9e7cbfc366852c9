"""Replacing the CAs of a running cluster, and going back and forth over that by `restore`."""

import base64
import re
import shutil
import subprocess

import pytest
from scenarios import problems

from lab import Kubectl, LabError, check_traffic, premises
from lab.bastion import PLANE, WORKER, eventually, shape
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]
ROTATE = ["certs", "rotate-ca", "--yes", "--service-account-key"]
KEYS = "cd /etc/kubernetes/pki; sha256sum ca.* front-proxy-ca.* etcd/ca.* sa.*"
CA = "/etc/kubernetes/pki/ca.crt"
KUBE_PROXY = ["get", "pods", "-n", "kube-system", "-l", "k8s-app=kube-proxy", "-o", "name"]


def keep_kubeconfig(op, name):
    """Return kubectl with a copy of today's kubeconfig."""
    shutil.copy(op.kubectl.kubeconfig, op.folder / name)
    return Kubectl(op.lab, op.kubectl.program, op.folder / name)


def is_refused(kubectl, *options):
    """By the server, and not because the client no longer trusts it."""
    with pytest.raises(LabError) as failure:
        kubectl("get", "--raw", "/api/v1/nodes", "--insecure-skip-tls-verify", *options)
    return re.search("Unauthorized|must be logged in", str(failure.value))


def published(op):
    """Return each text that the cluster hands out as its CA."""
    roots = op.get("configmaps", "-A", "--field-selector=metadata.name=kube-root-ca.crt")["items"]
    clients = op.get("-n", "kube-system", "configmap/extension-apiserver-authentication")["data"]
    joining = op.get("-n", "kube-public", "configmap/cluster-info")["data"]["kubeconfig"]
    texts = [each["data"]["ca.crt"] for each in roots]
    texts.append(clients["client-ca-file"])
    texts.append(base64.b64decode(re.search(r"authority-data: (\S+)", joining)[1]).decode())
    return {text.strip() for text in texts}


@pytest.mark.long(minutes=12)
class TestThreeControlPlanes:
    def test_the_cas_are_rotated_under_traffic_and_killed_in_each_phase(self, shared):
        op = shared
        op.boot(shape(3, 1))
        op.spec["security"] = {"profile": "cis"}
        op.run("create")
        address, old = deploy_web(op, apart=True), keep_kubeconfig(op, "old.conf")
        token = op.kubectl("create", "token", "default", "--duration=24h")
        op.run("backup", "-o", "old.tar")
        keys = op.lab.sh("node1", KEYS).splitlines()

        with probing(op, "node4", f"http://{address}") as web, probing(
            op, "node4", "https://127.0.0.1:6443/version"
        ) as api:
            op.kill_at(ROTATE, "trust both CAs on node1", delay=4, changed=True)
            assert "run `certs rotate-ca` again" in op.run("create", status=2)
            op.kill_at(ROTATE, "sign with the new CAs on node2", delay=1, changed=True)
            said = op.run(*ROTATE, status=1)
            assert len(re.findall(r"default/web-\S+ deployment/web", said.split("Error:")[1])) == 2
            assert "kube-system/" not in said.split("Error:")[1]
            assert old("get", "nodes")
            again = [*ROTATE, "--restart-pods"]
            op.kill_at(again, "list the earlier pods on node3", delay=3)
            op.kill_at(again, "reissue the kubelet's certificates on node2", changed=True)
            op.kill_at(again, "drop the old CAs on node2", delay=6, changed=True)
            op.run(*again)
        assert web.passed and not web.failed
        assert api.passed and not api.failed

        assert is_refused(old)
        assert is_refused(op.kubectl, "--token", token, "--kubeconfig=/dev/null", *server(op))
        for host in ("node1", "node2", "node3"):
            assert set(keys).isdisjoint(op.lab.sh(host, KEYS).splitlines())
        ca = op.lab.sh("node1", f"cat {CA}")
        assert ca.count("BEGIN") == 1 and op.lab.sh("node4", f"cat {CA}") == ca
        eventually(lambda: published(op) == {ca})
        assert "Nothing would change" in op.run("create", "--check")
        assert op.status()["differences"] == []

    def test_a_new_node_joins(self, shared):
        op = shared
        op.lab.start("node5")
        op.list_hosts({**dict.fromkeys(("node1", "node2", "node3"), PLANE), **workers(4, 5)})
        op.run("create")
        assert check_traffic(op.kubectl, "node5", "node4") == "hello from node5"

    def test_an_older_backup_brings_the_old_access_back_and_says_so(self, shared):
        op = shared
        rotated = keep_kubeconfig(op, "rotated.conf")
        said = op.run("restore", "old.tar", "--yes")
        assert "works again, also one that was revoked" in said
        old = Kubectl(op.lab, op.kubectl.program, op.folder / "old.conf")
        assert "node5" in old("get", "nodes")
        assert is_refused(rotated)
        assert len(op.authorities(*shape(3, 2))) == 1
        assert op.status(deep=True)["differences"] == []


@pytest.mark.long(minutes=7)
class TestASitesCa:
    def test_it_is_taken_with_the_same_key_and_a_later_end(self, shared):
        op = shared
        op.boot(shape(1, 1))
        premises.certificate(op.folder, "root")
        first = premises.certificate(op.folder, "first", "root")
        op.spec["etcd"] = {"type": "kubeadm"}
        op.spec["kubernetes"]["certificateValidity"] = "480h"
        name_ca(op, "first")
        op.run("create")
        before = keep_kubeconfig(op, "before.conf")

        later = issue_anew(op, days=900)
        assert later != first
        assert "take the CA's certificate" in op.run("create", "--check", status=3)
        proxies = op.kubectl(*KUBE_PROXY).split()
        op.kill_at(["create"], "take the CA's certificate on node1")
        assert "restart your own pods" in op.run("create")
        assert set(proxies).isdisjoint(op.kubectl(*KUBE_PROXY).split())
        for host in ("node1", "node2"):
            assert op.lab.sh(host, f"cat {CA}") == later.strip()
            assert base64.b64encode(later.encode()).decode() in op.lab.sh(
                host, "cat /etc/kubernetes/kubelet.conf"
            )
        eventually(lambda: later in op.get("configmap/kube-root-ca.crt")["data"]["ca.crt"])
        assert before("get", "nodes")
        assert "Nothing would change" in op.run("create", "--check")

    def test_it_is_taken_also_once_the_earlier_one_has_ended(self, shared):
        op = shared
        ended = issue_anew(op, days=-1)
        data = base64.b64encode(ended.encode()).decode()
        for host in ("node1", "node2"):
            embed = f"sed -i 's|authority-data: .*|authority-data: {data}|' /etc/kubernetes/*.conf"
            op.lab.sh(host, f"printf %s '{ended}' >{CA}; {embed}; systemctl restart kubelet")
        assert "ca.crt has expired" in problems(op)
        assert "issue it anew with its own key" in op.run("certs", "rotate-ca", "--yes", status=2)
        issue_anew(op, days=1000)
        op.run("create")
        assert op.run_json("status", "--warn-days=5")["differences"] == []

    def test_one_with_another_key_takes_a_rotation(self, shared):
        op = shared
        before = keep_kubeconfig(op, "before.conf")
        premises.certificate(op.folder, "second", "root")
        second = name_ca(op, "second")
        assert "`certs rotate-ca`" in op.run("create", status=2)
        op.run("certs", "rotate-ca", "--yes")
        assert is_refused(before)
        chain = (op.folder / "chain.crt").read_text()
        eventually(lambda: published(op) == {second.strip(), chain.strip()})
        op.run("create")
        assert published(op) == {second.strip(), chain.strip()}
        assert "Nothing would change" in op.run("create", "--check")


def issue_anew(op, days):
    """Have the root sign the first CA's key again, and put that in the file."""
    ask = "openssl req -new -key first.key -subj /CN=first -addext basicConstraints=CA:TRUE"
    sign = f"openssl x509 -req -copy_extensions copy -days {days} -CA root.crt -CAkey root.key"
    subprocess.run(f"{ask} | {sign} -out first.crt", shell=True, cwd=op.folder, check=True)
    return name_ca(op, "first")


def name_ca(op, name):
    """Put this CA in the file, with the root after it, and return its certificate."""
    own, root = ((op.folder / f"{each}.crt").read_text() for each in (name, "root"))
    (op.folder / "chain.crt").write_text(own + root)
    op.spec["security"]["ca"] = {"certFile": "chain.crt", "keyFile": f"{name}.key"}
    return own


def workers(*numbers):
    return {f"node{number}": WORKER for number in numbers}


def server(op):
    return ["--server", f"https://{op.lab.address('node1')}:6443"]
