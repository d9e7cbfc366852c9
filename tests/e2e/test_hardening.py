"""The CIS profile through a cluster's life, and the keys of its Secrets."""

import base64
import json
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

import kubexm
from lab import check_traffic, stock
from lab.bastion import PLANE, VERSION, WORKER, eventually, old_bundle, shape
from lab.cis import failed_checks, flags_of
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]
EXAMPLE = Path(__file__).parents[2] / "examples/hardened.yaml"
AUDIT_LOG = "/var/log/kubernetes/audit/audit.log"
SERVING = "/var/lib/kubelet/pki/kubelet-server-current.pem"
# What kubeadm's defaults leave open.
UNHARDENED = {
    *("1.1.7", "1.1.12", "1.2.5", "1.2.15", "1.2.16", "1.2.17", "1.2.18", "1.2.19", "1.2.30"),
    *("1.3.2", "1.4.1", "4.1.1", "4.1.9"),
}


def plant(op, *names):
    for name in names:
        op.kubectl("create", "secret", "generic", name, f"--from-literal=word=value-of-{name}")


def secrets(op):
    """The names of those that read back right."""
    items = eventually(lambda: op.get("secrets"))["items"]
    words = {each["metadata"]["name"]: base64.b64decode(each["data"]["word"]) for each in items}
    return {name for name, word in words.items() if word.decode() == f"value-of-{name}"}


def stored_in(op, host):
    """The numbers of the keys that etcd has Secrets in, with 0 for plain text."""
    listing = json.loads(op.etcdctl(host, "get /registry/secrets/ --prefix -w json"))
    values = [base64.b64decode(each["value"]) for each in listing["kvs"]]
    found = [re.match(rb"k8s:enc:secretbox:v1:kubexm-(\d+)", value) for value in values]
    return {int(each[1]) if each else 0 for each in found}


def files_with(op, host, name, places="/var/lib/etcd /var/log/kubernetes"):
    text = f"value-of-{name}"
    patterns = f"-e {text} -e {base64.b64encode(text.encode()).decode()}"
    return op.lab.sh(host, f"grep -rlaF {patterns} {places} || [ $? = 1 ]").split()


def keys_loaded(op, host):
    return op.lab.sh(host, "grep -c name: /etc/kubernetes/encryption/config.yaml || :")


def newest_snapshot(op, host, name):
    op.lab.sh(host, "systemctl start kubexm-snapshot.service")
    path = op.lab.sh(host, "ls /var/backups/etcd/*.db").split()[-1]
    with (op.folder / name).open("wb") as out:
        subprocess.run(op.lab.host_command(host, "cat", path), stdout=out, check=True)


def backup_format(op, name):
    with tarfile.open(op.folder / name) as tar:
        return json.load(tar.extractfile("backup.json"))["format"]


def differences(op):
    """Whether or not an API server is restarting."""
    return op.run_json("status", status=None)["differences"]


def logs_and_exec_work(op):
    pod = op.get("pods", "-l", "app=web")["items"][0]["metadata"]["name"]
    logs = op.kubectl("logs", "-n", "kube-system", "kube-scheduler-node2", "--tail=1")
    return bool(logs) and op.kubectl("exec", pod, "--", "echo", "in") == "in"


@pytest.mark.long(minutes=28)
class TestTheExample:
    def test_the_profile_is_turned_on_under_traffic(self, shared):
        op = shared
        op.boot(shape(3, 1), old_bundle())
        op.spec["kubernetes"]["apiserverArgs"] = {"event-ttl": "2h0m0s"}
        op.run("create")
        assert op.versions() == ({("v1.33.4", "containerd://1.7")}, {"3.5.16"})
        assert failed_checks(op) == UNHARDENED
        address = deploy_web(op, apart=True)
        plant(op, "early")
        pods = op.get("pods")["items"]

        example = kubexm.parse_yaml(EXAMPLE.read_text())[0]["spec"]
        assert example["hosts"] == op.spec["hosts"]
        op.spec.update(kubexm.merged(op.spec, example))
        assert "rewrite every Secret" in op.run("create", "--check", status=3)
        with probing(op, "node4", f"http://{address}") as web, probing(
            op, "node4", "https://127.0.0.1:6443/version"
        ) as api:
            assert "write-ahead log" in op.run("create")
        assert web.passed and not web.failed
        assert api.passed and not api.failed
        assert [pod["status"]["containerStatuses"] for pod in op.get("pods")["items"]] == [
            pod["status"]["containerStatuses"] for pod in pods
        ]
        assert failed_checks(op) == set()
        assert op.lab.sh("node1", "ps -o user= -C etcd") == "etcd"
        assert "Nothing would change" in op.run("create", "--check")

        deploy_web(op)  # the upgrade below is to be held up on a worker
        op.kubectl("rollout", "status", "deployment/web")
        eventually(lambda: len(op.get("pods")["items"]) == 2)

    def test_no_secret_is_on_a_disk_and_the_kubelets_are_verified(self, shared):
        op = shared
        plant(op, "late")
        assert secrets(op) == {"early", "late"}
        assert stored_in(op, "node1") == {1}
        for host in ("node1", "node2", "node3"):
            assert files_with(op, host, "late") == []
            assert all(path.endswith(".wal") for path in files_with(op, host, "early"))
        logs = "".join(op.lab.sh(f"node{n}", f"grep /secrets {AUDIT_LOG}") for n in (1, 2, 3))
        assert '"name":"late"' in logs
        assert logs_and_exec_work(op)
        privileged = ["run", "root", "--image=x", "--privileged", "--dry-run=server"]
        with pytest.raises(Exception, match="violates PodSecurity"):
            op.kubectl(*privileged)
        op.run("backup", "-o", "first.tar")
        assert backup_format(op, "first.tar") == 2
        assert kubexm.Backup.open(op.folder / "first.tar").keyring

    def test_a_control_plane_is_replaced(self, shared):
        op = shared
        op.lab.stop("node1")
        assert "cannot use 1 host" in op.run("secrets", "rotate-key", status=1)
        op.run("remove-node", "node1", "--yes")
        op.lab.start("node5")
        op.lab.start("node6")  # only with a second worker does an upgrade drain
        op.list_hosts({**shape(3, 1), "node5": PLANE, "node6": WORKER})
        del op.spec["hosts"][0]
        op.run("create")
        direct = ["--context", "lab@node5", "get", "secret/early", "-o", "name"]
        assert op.kubectl(*direct) == "secret/early"
        assert failed_checks(op) == set()

    def test_the_key_is_rotated_and_that_is_killed(self, shared):
        op = shared
        with probing(op, "node4", "https://127.0.0.1:6443/version") as api:
            op.kill_at(["secrets", "rotate-key"], "write with the new key", 2, changed=True)
            assert "`create` finishes it" in " ".join(differences(op))
            eventually(lambda: plant(op, "midway") or True)  # its API server may be restarting
            op.forget()
            op.run("secrets", "rotate-key")
        assert api.passed and not api.failed
        op.run("kubeconfig")
        assert secrets(op) == {"early", "late", "midway"}
        assert stored_in(op, "node2") == {2}
        assert {keys_loaded(op, host) for host in ("node2", "node3", "node5")} == {"1"}

    def test_an_upgrade_under_load_is_killed_and_then_held_up(self, shared):
        op = shared
        address = op.get("service/web")["spec"]["clusterIP"]
        op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
        assert "`upgrade` changes its version" in op.run("create", status=2)

        with probing(op, "node4", f"http://{address}") as web, probing(
            op, "node6", "https://127.0.0.1:6443/version"
        ) as api:
            op.kill_at(["upgrade"], "kubeadm upgrade apply", 5, changed=True)
            assert "upgrade is unfinished" in op.run("create", status=2)
            op.kubectl("patch", "pdb/web", "--type=merge", "-p", '{"spec": {"minAvailable": 2}}')
            output = op.run("upgrade", "--drain-timeout", "20", status=1)
            assert 'evicting pods/"web-' in output
            assert not any("kubeadm upgrade apply" in step for step in op.changes())
            planes = op.processes("node2", "node3", "node5")
            op.kubectl("patch", "pdb/web", "--type=merge", "-p", '{"spec": {"minAvailable": 1}}')
            op.forget()
            op.run("upgrade")
        assert "node2" in op.proved()  # the run that upgraded it never came to its proof
        redone = [
            step
            for step, hosts in op.changes().items()
            if "node2" in hosts and "(prove-" not in step
        ]
        assert not [
            step for step in redone if "drain" in step or "start" in step or "kubeadm" in step
        ]
        for host, before in planes.items():  # kube-proxy and CoreDNS may roll; the services stay
            assert op.processes(host)[host].split("/")[0] == before.split("/")[0]
        assert op.versions() == ({("v1.34.3", "containerd://2.1")}, {"3.5.30"})
        assert not any(node["spec"].get("unschedulable") for node in op.get("nodes")["items"])
        assert "--event-ttl=2h0m0s" in op.lab.sh("node3", "ps -ww -o args= -C kube-apiserver")
        assert web.passed and api.passed
        assert not web.failed
        assert not api.failed
        op.run("create")
        assert op.changes() == {}

    def test_it_is_still_hardened(self, shared):
        op = shared
        assert secrets(op) == {"early", "late", "midway"}
        assert failed_checks(op) == set()
        assert logs_and_exec_work(op)
        assert "Nothing would change" in op.run("create", "--check")

    def test_the_first_backup_is_restored_on_fresh_hosts(self, shared):
        op = shared
        op.boot(shape(3, 1), old_bundle())
        op.forget()
        op.run("restore", "first.tar", "--yes")
        assert secrets(op) == {"early", "late"}
        assert failed_checks(op) == set()
        for name in ("early", "late"):
            assert files_with(op, "node1", name) == []
        assert check_traffic(op.kubectl, "node1", "node4") == "hello from node1"
        assert "Nothing would change" in op.run("create", "--check")


@pytest.mark.long(minutes=13.5)
class TestOneControlPlaneWithStackedEtcd:
    def test_a_backup_without_keys_restores_and_is_then_encrypted(self, shared):
        op = shared
        op.boot(shape(1, 1))
        op.before = op.footprint("node1")
        op.spec["etcd"] = {"type": "kubeadm"}
        op.run("create", "--no-verify")
        plant(op, "a")
        op.run("backup", "-o", "plain.tar")
        assert not kubexm.Backup.open(op.folder / "plain.tar").keyring
        op.spec["security"] = {"profile": "cis"}
        assert "run `create` first" in op.run("upgrade", status=2)
        op.run("restore", "plain.tar", "--yes")
        assert secrets(op) == {"a"}
        assert stored_in(op, "node1") == {1}
        assert failed_checks(op) == set()

    def test_a_rotation_outlives_a_power_cut(self, shared):
        op = shared
        op.run("backup", "-o", "one.tar")
        newest_snapshot(op, "node1", "one.db")
        cut = lambda: op.reboot("node1")  # noqa: E731
        op.kill_at(["secrets", "rotate-key"], "write with the new key", 3, cut, changed=True)
        assert secrets(op) == {"a"}
        op.run("create")
        assert stored_in(op, "node1") == {2}
        assert keys_loaded(op, "node1") == "1"
        plant(op, "b")
        op.run("backup", "-o", "two.tar")
        newest_snapshot(op, "node1", "two.db")

    def test_a_snapshot_restores_with_any_backup_that_has_its_keys(self, shared):
        op = shared
        op.lab.wipe("node1")
        output = op.run("restore", "one.tar", "--snapshot", "two.db", "--yes", status=2)
        assert "in the key kubexm-0002" in output
        op.run("restore", "two.tar", "--snapshot", "one.db", "--yes")
        assert secrets(op) == {"a"}
        assert stored_in(op, "node1") == {2}

    def test_serving_certificates_renew_with_no_bastion_and_on_demand(self, shared):
        op = shared
        op.lab.sh("node2", f"rm {SERVING}; systemctl restart kubelet")
        before = eventually(lambda: op.lab.sh("node2", f"sha256sum {SERVING}"), 150)
        listed = op.run_json("certs", "check")["certificates"]
        assert {each["host"] for each in listed if each["path"] == SERVING} == {"node1", "node2"}
        op.run("certs", "renew")
        assert op.lab.sh("node2", f"sha256sum {SERVING}") != before
        assert eventually(lambda: op.kubectl("get", "--raw", "/api/v1/nodes/node2/proxy/healthz"))

    def test_a_changed_audit_policy_takes_effect(self, shared):
        op = shared
        rules = [{"level": "Request", "resources": [{"resources": ["configmaps"]}]}]
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}
        op.spec["kubernetes"]["audit"] = {"policy": policy}
        op.run("create")
        op.kubectl("create", "configmap", "seen", "--from-literal=word=value-of-seen")
        assert files_with(op, "node1", "seen", AUDIT_LOG) == [AUDIT_LOG]
        assert len(op.lab.sh("node1", "ls /etc/kubexm/mounted").split()) == 1

    def test_turning_it_off_decrypts_first(self, shared):
        op = shared
        del op.spec["kubernetes"]["audit"]
        op.spec["security"] = {"profile": "none"}
        assert "to false to decrypt" in op.run("create", status=2)
        op.spec["security"]["encryptSecrets"] = False
        op.run("create")
        assert secrets(op) == {"a"}
        assert stored_in(op, "node1") == {0}
        assert keys_loaded(op, "node1") == "0"
        assert "kubelet-certificate-authority" not in flags_of(op, "node1", "kube-apiserver")
        del op.spec["security"]
        assert "Nothing would change" in op.run("create", "--check")

    def test_delete_leaves_the_audit_log_and_no_user(self, shared):
        op = shared
        op.run("delete", "--yes")
        left = set(op.footprint("node1")) - set(op.before)
        assert AUDIT_LOG in left
        assert [path for path in left if not path.startswith(("/var/log/kube", "/var/back"))] == []
        assert op.lab.sh("node1", "getent passwd etcd; getent group etcd", check=False) == ""
