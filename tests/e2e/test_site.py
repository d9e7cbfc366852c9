"""A cluster that fits into a site: its CA, its logins, its DNS, its proxy and its own runtimes."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

import kubexm
from lab import LabError, debian, premises, stock
from lab.bastion import VERSION, eventually, old_bundle, shape
from lab.cis import flags_of
from lab.hosts import BASTION

pytestmark = [pytest.mark.lab, pytest.mark.long]
OIDC = Path(__file__).parents[2] / "examples/oidc.yaml"
CONFIG, DROP_IN = "/etc/containerd/config.toml", "/etc/containerd/conf.d/99-vendor.toml"
CRI = "io.containerd.grpc.v1.cri"
VENDOR = f"""version = 2
[plugins."{CRI}".containerd.runtimes.vendor]
runtime_type = "io.containerd.runc.v2"
"""


def run_pod(op, name, image=stock.BUSYBOX_IMAGE, **spec):
    container = {"name": "main", "image": image, "command": ["/bin/sleep", "3600"]}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0, **spec}
    op.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})


def reinstall_with_crun(op, host):
    """As Debian 13: the crun of 12 is too old for what containerd asks of it."""
    op.lab.wipe(host, debian.NEWER_SUITE)
    op.lab.sh(host, "systemctl -q disable --now firewalld")
    op.lab.install(host, "crun")


def resolves(op, name):
    """As a new pod sees it, since an upgrade drains the old."""
    run_pod(op, "asker")
    answer = eventually(lambda: op.kubectl("exec", "asker", "--", "nslookup", "-type=a", name))
    return answer.split()[-1]


def kubelet_of(op, host):
    answer = op.kubectl("get", "--raw", f"/api/v1/nodes/{host}/proxy/configz")
    return json.loads(answer)["kubeletconfig"]


def who(op, *options):
    user = json.loads(op.kubectl(*options, "auth", "whoami", "-o", "json"))["status"]["userInfo"]
    return user["username"], set(user["groups"]) - {"system:authenticated"}


def asks_for_certificate(op, node, name, names):
    """As the kubelet of `node`, but with these names."""
    (op.folder / "req.cnf").write_text("[req]\ndistinguished_name=dn\nstring_mask=nombstr\n[dn]\n")
    command = (
        "openssl req -new -config req.cnf -nodes -keyout req.key -newkey ec "
        f"-pkeyopt ec_paramgen_curve:prime256v1 -subj /O=system:nodes/CN=system:node:{node} "
        f"-addext subjectAltName={names}"
    )
    request = subprocess.check_output(command.split(), cwd=op.folder)
    spec = {
        "request": base64.b64encode(request).decode(),
        "signerName": "kubernetes.io/kubelet-serving",
        "usages": ["digital signature", "server auth"],
    }
    kind = {"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest"}
    item = json.dumps({**kind, "metadata": {"name": name}, "spec": spec})
    identity = ["--as", f"system:node:{node}", "--as-group", "system:nodes"]
    op.kubectl(*identity, "create", "--validate=false", "-f", "-", input=item)


@pytest.mark.long(minutes=15)
class TestASite:
    def test_the_cluster_is_made_under_an_intermediate_ca(self, shared):
        op = shared
        op.boot(shape(1, 2), old_bundle())
        reinstall_with_crun(op, "node3")
        op.root = premises.certificate(op.folder, "root")
        own = premises.certificate(op.folder, "cluster", "root")
        (op.folder / "chain.pem").write_text(own + op.root)
        op.spec["security"]["ca"] = {"certFile": "chain.pem", "keyFile": "root.key"}
        assert "is not the key of the first certificate" in op.run("create", status=2)
        assert op.lab.sh("node1", "ls /var/lib/kubexm", check=False) == ""

        op.spec["security"]["ca"]["keyFile"] = "cluster.key"
        op.spec["kubernetes"]["kubeletConfiguration"]["serverTLSBootstrap"] = True
        op.spec["dns"] = {"dnsEtcHosts": "203.0.113.1 printer.site.example"}
        op.kill_at(["create"], "write ca.key", changed=True)
        op.run("create")
        assert op.lab.sh("node2", "cat /etc/kubernetes/pki/ca.crt") == own.strip()
        trusted = op.get("configmap/kube-root-ca.crt")["data"]["ca.crt"]
        assert trusted == own + op.root
        (op.folder / "pods.pem").write_text(trusted)
        curl = ["curl", "-fsS", "--noproxy", "*", "--cacert", op.folder / "pods.pem"]
        assert op.lab.run(*curl, "https://192.0.2.11:6443/readyz").stdout == "ok"
        assert resolves(op, "printer.site.example") == "203.0.113.1"

        (op.folder / "cluster.key").unlink()  # the cluster has it now
        assert "Nothing would change" in op.run("create", "--check")

    def test_only_a_request_with_the_nodes_own_names_is_approved(self, shared):
        op = shared
        asks_for_certificate(op, "node2", "csr-own", "DNS:node2,IP:192.0.2.12")
        asks_for_certificate(op, "node2", "csr-more", "DNS:node2,DNS:kubernetes,IP:192.0.2.12")
        asks_for_certificate(op, "node2", "csr-other", "DNS:node2,IP:192.0.2.11")
        asks_for_certificate(op, "node9", "csr-unlisted", "DNS:node9,IP:192.0.2.19")
        op.lab.sh("node1", "systemctl start kubexm-approve.service")
        pending = {
            each["metadata"]["name"] for each in op.get("csr")["items"] if not each["status"]
        }
        assert pending == {"csr-more", "csr-other", "csr-unlisted"}

    def test_a_person_gets_a_kubeconfig_of_their_own(self, shared):
        op = shared
        op.run("kubeconfig", "--user", "ann", "--group", "dev", "--valid", "2h", "-o", "ann.conf")
        as_ann = ["--kubeconfig", str(op.folder / "ann.conf")]
        assert who(op, *as_ann) == ("ann", {"dev"})
        with pytest.raises(LabError, match="Forbidden"):
            op.kubectl(*as_ann, "get", "pods")
        login = json.loads((op.folder / "ann.conf").read_text())["users"][0]["user"]
        certificate = base64.b64decode(login["client-certificate-data"])
        for seconds, has_expired in (("7000", 0), ("7300", 1)):
            check = ["openssl", "x509", "-noout", "-checkend", seconds]
            assert subprocess.run(check, input=certificate).returncode == has_expired

    def test_people_log_in_by_oidc_and_a_bad_file_is_taken_back(self, shared):
        op = shared
        example = kubexm.parse_yaml(OIDC.read_text())[0]["spec"]["kubernetes"]
        op.spec["kubernetes"].update(example)
        [provider] = example["files"][0]["content"]["jwt"]
        provider["issuer"].update(url=premises.ISSUER, certificateAuthority=op.root)
        with premises.identity_provider(op.lab, op.folder):
            op.run("create", "--no-verify")
            token = premises.id_token(op.folder, "bob", ["ops"])
            server = ["--server=https://192.0.2.11:6443", "--kubeconfig=/dev/null"]
            login = [*server, f"--certificate-authority={op.folder}/pods.pem", f"--token={token}"]
            assert eventually(lambda: who(op, *login)) == ("oidc:bob", {"oidc:ops"})

            provider["issuer"]["url"] = "not a URL"
            assert "issuer.url" in op.run("create", status=1)
            assert eventually(lambda: who(op, *login), 180) == ("oidc:bob", {"oidc:ops"})
            provider["issuer"]["url"] = premises.ISSUER

    def test_a_pool_has_its_own_kubelet_runtime_labels_and_taints(self, shared):
        op = shared
        op.spec["roleGroups"] = {"fast": ["node3"]}
        pool = {
            "kubeletConfiguration": {"maxPods": "many", "cpuManagerPolicy": "static"},
            "kubeletArgs": {"reserved-cpus": "0"},
            "containerd": {"runtimes": {"crun": {"binary": "/usr/bin/missing"}}},
            "labels": {"speed": "high"},
            "taints": [{"key": "fast", "effect": "PreferNoSchedule"}],
        }
        op.spec["pools"] = {"fast": pool}
        output = op.run("create", status=1)
        assert "pools.fast.kubeletConfiguration is not valid" in output
        assert "/usr/bin/missing is not installed" in output

        pool["kubeletConfiguration"]["maxPods"] = 55
        pool["containerd"]["runtimes"]["crun"]["binary"] = "/usr/bin/crun"
        others = op.lab.sh("node2", "systemctl show -p MainPID containerd kubelet")
        op.kill_at(["create"], "check the new path to the API", 1)
        op.run("create")
        assert op.lab.sh("node2", "systemctl show -p MainPID containerd kubelet") == others
        assert [kubelet_of(op, host)["maxPods"] for host in ("node2", "node3")] == [110, 55]
        assert kubelet_of(op, "node3")["imageGCHighThresholdPercent"] == 100
        node = op.get("node/node3")
        assert node["metadata"]["labels"]["speed"] == "high"
        assert node["spec"]["taints"] == [{"key": "fast", "effect": "PreferNoSchedule"}]
        run_pod(op, "in-crun", runtimeClassName="crun")
        assert eventually(lambda: op.kubectl("exec", "in-crun", "--", "echo", "in")) == "in"
        assert op.lab.sh("node3", "crun --root /run/containerd/runc/k8s.io list -q")
        op.kubectl("delete", "pod", "in-crun")

    def test_dns_and_the_pool_hold_through_an_upgrade(self, shared):
        op = shared
        zone = {"zones": ["corp.example"], "nameservers": [f"{BASTION}:5354"]}
        coredns = {"upstreamDNSServers": [f"{BASTION}:5353"], "externalZones": [zone]}
        op.spec["dns"].update(coredns=coredns, nodeEtcHosts="203.0.113.4 store.site.example")
        wanted = {
            "printer.site.example": "203.0.113.1",
            "far.example": "203.0.113.2",
            "wiki.corp.example": "203.0.113.3",
        }
        with premises.name_server(
            op.lab, op.folder, 5353, "203.0.113.2 far.example"
        ), premises.name_server(op.lab, op.folder, 5354, "203.0.113.3 wiki.corp.example"):
            assert "configure CoreDNS" in op.run("create", "--check", status=3)
            op.run("create")
            assert {name: resolves(op, name) for name in wanted} == wanted
            op.kubectl("delete", "pod", "asker")
            op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
            op.run("upgrade", "--yes")
            assert {name: resolves(op, name) for name in wanted} == wanted
        assert "203.0.113.4" in op.lab.sh("node2", "getent hosts store.site.example")
        assert kubelet_of(op, "node3")["maxPods"] == 55
        assert "authentication-config" in flags_of(op, "node1", "kube-apiserver")
        assert "Nothing would change" in op.run("create", "--check")

    def test_containerd_takes_settings_a_proxy_and_a_vendors_file(self, shared):
        op = shared
        op.spec["containerd"] = {
            "config": {"plugins": {CRI: {"max_concurrent_downloads": 7}}},
            "proxy": f"http://me:open-sesame@{BASTION}:{premises.PROXY_PORT}",
        }
        op.lab.sh("node2", f"mkdir /etc/containerd/conf.d; echo '{VENDOR}' >{DROP_IN}")
        op.lab.sh("node2", f"sed -i 's/version = 2/version = 3/' {DROP_IN}")
        assert "would replace all settings" in op.run("create", status=1)
        op.lab.sh("node2", f"sed -i 's/version = 3/version = 2/' {DROP_IN}")
        op.run("create", "--no-verify")
        merged = op.lab.sh("node2", "containerd config dump")
        assert "runtimes.vendor]" in merged and "max_concurrent_downloads = 7" in merged
        with premises.proxy(op.lab, op.folder) as log:
            run_pod(op, "pulled", "images.example/app:1")
            eventually(lambda: "CONNECT images.example:443" in log.read_text())
            assert base64.b64encode(b"me:open-sesame").decode() in log.read_text()
        op.kubectl("delete", "pod", "pulled")
        assert "open-sesame" not in op.lab.sh("node2", "systemctl show containerd")
        assert not any("open-sesame" in log.read_text() for log in op.work_dir.glob("runs/*"))

    def test_edits_by_hand_are_seen(self, shared):
        op = shared
        edit = f'[plugins."{CRI}".registry.configs."r.example".auth]\npassword = "by-hand"'
        op.lab.sh("node2", f"echo '{edit}' >>{CONFIG}")
        output = op.run("create", status=1)
        assert "r.example.auth.password=***" in output and "by-hand" not in output
        assert "by-hand" in op.lab.sh("node2", f"cat {CONFIG}")
        op.lab.sh("node2", f"rm {CONFIG}")

        drift = "echo 'maxPods: 9' >>/var/lib/kubelet/config.yaml; systemctl restart kubelet"
        op.lab.sh("node2", drift)
        assert "config.yaml was changed by hand" in op.run("create", "--check", status=3)
        op.run("create", "--no-verify")
        assert kubelet_of(op, "node2")["maxPods"] == 110

    def test_all_of_it_is_restored_on_fresh_hosts_and_can_be_taken_out(self, shared):
        op = shared
        op.run("backup", "-o", "backup.tar")
        op.lab.wipe("node1")
        reinstall_with_crun(op, "node3")
        op.run("restore", "backup.tar", "--yes")
        assert eventually(lambda: kubelet_of(op, "node3"))["maxPods"] == 55
        assert "Nothing would change" in op.run("create", "--check")

        for key in ("pools", "roleGroups", "dns", "containerd"):
            del op.spec[key]
        op.run("create")
        assert kubelet_of(op, "node3")["maxPods"] == 110
        assert op.get("runtimeclasses")["items"] == []
        assert "printer" not in op.get("configmap/coredns", "-n", "kube-system")["data"]["Corefile"]
        op.run("delete", "--yes")
        assert op.lab.sh("node2", "find /etc/containerd -type f") == DROP_IN
