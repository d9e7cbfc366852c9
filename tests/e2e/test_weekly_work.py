"""Patching, power work, new images and asking for help, on a cluster behind a gap."""

import base64
import json
import shutil
import subprocess
import tarfile

import pytest
from scenarios import shorten_shutdowns, upstream_for

import kubexm
from lab import check_traffic, images, stock
from lab.bastion import VERSION, eventually, old_bundle, shape
from lab.workload import deploy_web, probing

pytestmark = [pytest.mark.lab, pytest.mark.long]
HOSTS = list(shape(3, 2))
APP = "images.example/site/app"
OUTSIDER = "node6"  # it is in no cluster, and so never reboots
RUNNING = "ps -eo comm | grep -E '^(kube|etcd|httpd|coredns|haproxy)' || :"


def app_archive(folder, tag):
    path = folder / f"app-{tag}.tar"
    images.build(f"{APP}:{tag}", images.tools() / "bin/busybox", path)
    return path


def as_docker_saves_it(op, tag):
    source = f"oci-archive:{app_archive(op.folder, tag)}"
    saved = f"docker-archive:{op.folder}/saved-{tag}.tar:{APP}:{tag}"
    subprocess.run(["skopeo", "--insecure-policy", "copy", "-q", source, saved], check=True)
    return f"saved-{tag}.tar"


def version_run_from(op, image, node, policy="Never"):
    name = f"app-{kubexm.digest_of(image + node)[:6]}"
    container = {"name": "main", "image": image, "imagePullPolicy": policy}
    spec = {
        "nodeName": node,
        "restartPolicy": "Never",
        "containers": [{**container, "command": ["/bin/cat", "/etc/version"]}],
    }
    op.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    version = eventually(lambda: op.kubectl("logs", name))
    op.kubectl("delete", "pod", name)
    return version


def boots(op, hosts=HOSTS):
    return {host: op.lab.sh(host, "cat /proc/sys/kernel/random/boot_id") for host in hosts}


def cordoned(op):
    nodes = op.get("nodes")["items"]
    return [node["metadata"]["name"] for node in nodes if node["spec"].get("unschedulable")]


def start_balancer(op):
    """For probes from outside, with the settings of kubexm's own."""
    op.lab.start(OUTSIDER)
    op.lab.install(OUTSIDER, "haproxy")
    servers = "".join(f"  server {host} {op.lab.address(host)}:6443\n" for host in HOSTS[:3])
    (op.folder / "haproxy.cfg").write_text(
        kubexm.HAPROXY_TEMPLATE.format(port=6443, servers=servers)
    )
    op.lab.put(OUTSIDER, op.folder / "haproxy.cfg", "/etc/haproxy/haproxy.cfg")
    op.lab.sh(OUTSIDER, "systemctl restart haproxy")


@pytest.mark.long(minutes=22)
class TestAClosedSite:
    def test_a_signed_bundle_makes_a_cluster_a_few_hosts_at_a_time(self, shared):
        op = shared
        op.boot(shape(3, 2))
        shorten_shutdowns(op, HOSTS)
        published = op.folder / "published"
        subprocess.run(["cp", "-as", stock.bundle_folder(VERSION), published], check=True)
        for tag in ("1.0", "2.0"):
            app_archive(published / "amd64/images", tag)
        del op.spec["global"]["bundle"]
        op.spec["kubernetes"]["version"] = VERSION
        op.spec["network"]["policy"] = "none"  # the lab's upstream has no kube-router
        with upstream_for(op, published) as upstream:
            op.spec.update(upstream.settings())
            op.spec["artifacts"]["images"] = [stock.BUSYBOX_IMAGE, f"{APP}:1.0"]
            op.run("bundle", "build", "-o", "bundle.tar")
            op.spec["artifacts"]["images"] = [stock.BUSYBOX_IMAGE, f"{APP}:2.0"]
            op.run("bundle", "build", "--base", "bundle.tar", "-o", "second.tar")
        del op.spec["artifacts"], op.spec["registry"]
        op.forget()

        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", op.folder / "key"])
        (op.folder / "signers").write_text(f"builder {(op.folder / 'key.pub').read_text()}")
        op.spec["global"]["signers"] = "signers"
        op.spec["security"] = {"profile": "cis"}
        assert "is not signed" in op.run("create", status=2)
        for name in ("bundle.tar", "second.tar"):
            op.run("bundle", "sign", name, "--key", "key", file=False)

        assert "add node2, node3 to --limit" in op.run("create", "--limit", "node1", status=2)
        op.run("create", "--limit", "node[1:2],node3,node4")
        assert op.lab.sh("node5", "ls /var/lib/kubexm", check=False) == ""
        others = op.processes(*HOSTS[:4])
        op.kill_at(["create", "--limit", "node5"], "kubeadm join", changed=True)
        op.run("create", "--limit", "node5")
        assert "node5" in op.proved() and op.ready_nodes() == HOSTS
        assert op.processes(*HOSTS[:4]) == others
        assert op.lab.sh("node2", "kubectl get nodes -o name").count("node/") == 5
        assert "unix:///run/containerd/containerd.sock" in op.lab.sh("node5", "crictl ps")

    def test_a_setting_is_tried_on_one_node_first(self, shared):
        op = shared
        op.run("create")
        others = op.processes(*HOSTS[:4])
        op.spec["kubernetes"].update(maxPods=77, masqueradeAll=True)
        op.run("create", "--limit", "node5", "--no-verify")
        most = [node["status"]["capacity"]["pods"] for node in op.get("nodes")["items"]]
        assert most == ["110"] * 4 + ["77"]
        assert op.processes(*HOSTS[:4]) == others
        del op.spec["kubernetes"]["maxPods"], op.spec["kubernetes"]["masqueradeAll"]
        assert "changed by hand" not in op.run("create", "--no-verify")
        assert "Nothing would change" in op.run("create", "--check")

    def test_a_command_runs_everywhere_with_its_words_as_given(self, shared):
        op = shared
        words = ["a  b", "$HOME", "it's", "", "*", "--", "-f"]
        output = op.run("exec", "--", "printf", "<%s>", *words)
        assert f"== {', '.join(HOSTS)}: exit status 0\n<a  b><$HOME><it's><><*><--><-f>" in output
        output = op.run("exec", "--limit", "node[3:4]", "--", "kubectl", "get", "ns", status=1)
        assert "== node3: exit status 0\nNAME" in output and "== node4: exit status 127" in output

    def test_a_rolling_reboot_that_is_killed_loses_no_probe(self, shared):
        op = shared
        deploy_web(op)
        start_balancer(op)
        (op.folder / "patch.sh").write_bytes(
            b"#!/bin/bash\r\ncat /proc/sys/kernel/random/boot_id >>/root/patched\r\n"
        )
        op.kubectl("cordon", "node3")
        before, command = boots(op), ["reboot", "--yes", "--run", "patch.sh"]
        with probing(op, OUTSIDER, "https://127.0.0.1:6443/version") as api:
            op.kill_at(command, r"control planes: reboot on node2", changed=True)
            first = boots(op, HOSTS[:2])
            op.forget()
            op.run(*command)
        assert api.passed > 100 and api.failed == ()
        assert op.proved() == HOSTS
        op.run("kubeconfig")
        after = boots(op)
        assert all(after[host] != before[host] for host in HOSTS)
        assert first.items() <= after.items()
        assert {host: op.lab.sh(host, "cat /root/patched") for host in HOSTS} == before
        assert cordoned(op) == ["node3"]
        op.kubectl("uncordon", "node3")
        op.lab.stop(OUTSIDER)

    def test_a_host_that_does_not_return_stops_the_rollout(self, shared):
        op = shared
        before, command = boots(op), ["reboot", "--yes", "--limit", "worker", "--timeout", "30"]
        op.lab.stays_down.add("node4")
        assert "it has not come back" in op.run(*command, status=1)
        assert boots(op, ["node5"]).items() <= before.items()
        op.lab.stays_down.clear()
        op.lab.start("node4")
        back = boots(op, ["node4"])
        op.run(*command[:4])
        assert [host for host, id in boots(op).items() if id != before[host]] == HOSTS[3:]
        assert boots(op, ["node4"]) == back and cordoned(op) == []

    def test_a_part_is_stopped_only_if_the_rest_can_go_on(self, shared):
        op = shared
        assert "no quorum" in op.run("stop", "--limit", "node[1:2]", "--yes", status=2)
        op.run("stop", "--limit", "node1,node4", "--grace", "5", "--yes")
        assert op.lab.sh("node1", RUNNING) == op.lab.sh("node4", RUNNING) == ""
        status = op.status(status=1)
        assert [node["name"] for node in status["nodes"] if node["stopped"]] == ["node1", "node4"]
        assert not status["stopped"]
        refusal = op.run("reboot", "--limit", "node2", "--yes", status=2)
        assert "node1: still out of service" in refusal
        op.run("start", "--limit", "node1,node4")
        assert cordoned(op) == [] and op.status()["healthy"]

    def test_it_is_stopped_loses_power_and_starts_with_its_data(self, shared):
        op = shared
        op.kubectl("create", "configmap", "kept", "--from-literal=word=still-here")
        script = "trap 'sleep 2; echo flushed >/data/db; exit' TERM; while :; do sleep 0.2; done"
        container = {
            "name": "main",
            "image": stock.BUSYBOX_IMAGE,
            "command": ["/bin/sh", "-c", script],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }
        spec = {"containers": [container], "volumes": [{"name": "data", "emptyDir": {}}]}
        op.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "db"}, "spec": spec})
        op.kubectl("wait", "--for=condition=Ready", "pod/db")

        command = ["stop", "--grace", "15", "--yes"]
        op.kill_at(command, "stop the workloads", changed=True)
        op.run(*command)
        [backup] = op.work_dir.glob("before-stop-*.tar")
        assert kubexm.Backup.open(backup).revision
        for host in HOSTS:
            op.reboot(host)
        op.forget()
        assert "lab v1.34.3: stopped" in op.run("status", status=1)
        assert "run `start` first" in op.run("create", status=2)
        assert [op.lab.sh(host, RUNNING) for host in HOSTS] == [""] * 5

        op.kill_at(["start"], "wait for etcd")
        op.run("start")
        assert op.proved() == HOSTS
        op.run("kubeconfig")
        assert op.get("configmap/kept")["data"] == {"word": "still-here"}
        assert eventually(lambda: op.kubectl("exec", "db", "--", "cat", "/data/db")) == "flushed"
        assert "Nothing would change" in op.run("create", "--check")

    def test_a_second_version_crosses_in_a_partial_bundle(self, shared):
        op = shared
        first, second = ((op.folder / name).stat().st_size for name in ("bundle.tar", "second.tar"))
        print(f"the whole bundle has {first} bytes, and the partial one {second}")
        assert second < first / 10
        flipped = bytearray((op.folder / "second.tar").read_bytes())
        flipped[second // 2] ^= 1
        (op.folder / "flipped.tar").write_bytes(flipped)
        merge = ["bundle", "merge", "--signers", "signers", "-o", "merged.tar", "bundle.tar"]
        assert "corrupt" in op.run(*merge, "flipped.tar", file=False, status=2)
        op.run(*merge, "second.tar", file=False)

        op.kill_at(["images", "load", "merged.tar"], "import the images", changed=True)
        output = op.run("images", "load", "merged.tar")
        digest = output.split(f"{APP}:2.0 (amd64): ")[1].split()[0]
        assert version_run_from(op, f"{APP}:2.0", "node4") == "2.0"
        assert version_run_from(op, f"{APP}@{digest}", "node5") == "2.0"
        assert "kube-apiserver" not in op.lab.sh("node4", "ctr -n k8s.io images ls -q")
        op.run("images", "load", "merged.tar")
        assert list(op.changes()) == ["remove the test pods (prove-images.remove-the-test-pods)"]

        saved = as_docker_saves_it(op, "3.0")
        assert "is not signed" in op.run("images", "load", saved, status=2)
        del op.spec["global"]["signers"]
        op.run("images", "load", saved, "--limit", "node4")
        assert version_run_from(op, f"{APP}:3.0", "node4") == "3.0"
        assert "app:3.0" not in op.lab.sh("node5", "ctr -n k8s.io images ls -q")

    def test_support_holds_the_cause_and_no_secret(self, shared):
        op = shared
        op.kubectl("create", "secret", "generic", "word", "--from-literal=word=planted-secret")
        token = op.kubectl("create", "token", "default")
        op.spec["registry"] = {"auths": {"r.example": {"username": "u", "password": "planted-pw"}}}
        op.run("create", "--limit", "node4")
        del op.spec["registry"]  # so that this run does not know the password
        keys = op.lab.sh("node1", "cat /etc/kubernetes/pki/*.key /etc/kubernetes/admin.conf")
        keyring = op.lab.sh("node1", "cat /etc/kubexm/encryption-keys.json")
        (op.folder / "leaked").write_text(f"{keys}\n{keyring}\n{token}\npassword=planted-too\n")
        op.lab.put("node2", op.folder / "leaked", "/run/leaked")
        op.lab.sh("node2", "systemd-run --wait -q -u kubexm-leak cat /run/leaked")
        planted = ["planted-", base64.b64encode(b"planted-secret").decode(), token.split(".")[2]]
        planted += [word[:40] for word in keys.split() if len(word) >= 60]
        planted += [key.reveal() for key in kubexm.keys_in(keyring).values()]

        def collect():
            op.run("support", "-o", "support.tar.gz")
            with tarfile.open(op.folder / "support.tar.gz") as tar:
                files = {each.name: tar.extractfile(each).read().decode() for each in tar}
            assert [(n, w) for n, text in files.items() for w in planted if w in text] == []
            return {name.partition("/")[2]: text for name, text in files.items()}

        files = collect()
        assert "node5" in files["cluster/nodes.txt"] and "node5" in files["cluster/node-events.txt"]
        assert "password=***" in files["hosts/node2/journal-kubexm.log"]
        assert "r.example" in files["hosts/node4/files/etc/containerd/config.toml"]

        op.lab.stop("node5")
        crash = "sed -i 's/^    - kube-apiserver$/&\\n    - --no-such-flag=1/' kube-apiserver.yaml"
        for host in HOSTS[:3]:
            op.lab.sh(host, f"cd /etc/kubernetes/manifests; {crash}")
        logs = "grep -rl 'unknown flag' /var/log/pods/kube-system_kube-apiserver-*"
        for host in HOSTS[:3]:
            eventually(lambda host=host: op.lab.sh(host, logs))
        op.forget()
        files = collect()
        assert "cannot be reached" in files["hosts/node5/unreachable.txt"]
        causes = [name for name, text in files.items() if "unknown flag: --no-such-flag" in text]
        assert {name.split("/")[1] for name in causes} == set(HOSTS[:3])
        assert not json.loads(files["status.json"])["healthy"]
        shutil.rmtree(op.folder / "published")


@pytest.mark.long(minutes=6)
def test_a_small_cluster_with_stacked_etcd_and_an_older_containerd(op):
    op.boot(shape(1, 1), old_bundle())
    shorten_shutdowns(op, HOSTS[:2])
    op.spec["etcd"] = {"type": "kubeadm"}
    op.run("create", "--no-verify")
    archives = [app_archive(op.folder, "1.0"), as_docker_saves_it(op, "2.0"), old_bundle()]
    op.run("images", "load", *archives)
    assert version_run_from(op, f"{APP}:2.0", "node2") == "2.0"

    before = boots(op, HOSTS[:2])
    op.run("reboot", "--yes")
    assert set(boots(op, HOSTS[:2]).values()).isdisjoint(before.values())
    op.run("stop", "--grace", "20", "--yes")
    assert op.lab.sh("node1", RUNNING) == ""
    op.run("stop")
    assert op.changes() == {}
    op.run("start")
    assert check_traffic(op.kubectl, "node1", "node2") == "hello from node1"
    op.run("stop", "--grace", "3", "--yes")
    op.lab.wipe("node1")
    fresh = op.footprint("node1")
    op.run("restore", max(op.work_dir.glob("before-stop-*.tar")), "--yes")
    assert op.status()["healthy"]
    op.run("stop", "--grace", "3", "--yes")
    op.run("delete", "--yes")
    assert op.footprint("node1") == fresh


@pytest.mark.long(minutes=2.5)
def test_the_bundle_and_later_images_go_to_the_private_registry(op):
    op.boot(shape(1, 1))
    with upstream_for(op, stock.bundle_folder(VERSION)) as upstream:
        op.spec.update(upstream.settings(private=True))
        op.spec["kubernetes"]["version"] = VERSION
        op.spec["artifacts"]["images"] = [stock.BUSYBOX_IMAGE]
        op.run("bundle", "push")
        op.run("create")
        op.kubectl("run", "by-upstream-name", f"--image={stock.BUSYBOX_IMAGE}", "--", "sleep", "1h")
        op.kubectl("wait", "--for=condition=Ready", "pod/by-upstream-name", "--timeout=60s")
        assert op.ready_nodes() == ["node1", "node2"]
        assert not any("import" in node["stepName"] for node in op.result().values())
        pulled = {
            container["image"]
            for pod in op.get("pods", "-nkube-system")["items"]
            for container in pod["spec"]["containers"]
        }
        assert {image.partition("/private/")[0] for image in pulled} == {upstream.registry}

        archives = [app_archive(op.folder, "1.0"), as_docker_saves_it(op, "2.0")]
        op.run("images", "load", *archives)
        assert version_run_from(op, f"{APP}:2.0", "node1", "Always") == "2.0"
        upstream.forget_requests()
        op.run("images", "load", *archives)
        assert {each.method for each in upstream.requests()} <= {"GET", "HEAD"}

        op.lab.sh("node2", "rm -r /etc/containerd/certs.d/*")
        assert "its kubelet does not find" in op.run("images", "load", *archives, status=1)
