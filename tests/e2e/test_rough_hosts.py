"""Hosts as operators really have them, and runs that do not get to finish."""

import json
import threading
from shlex import quote

import pytest

from lab import check_traffic, stock
from lab.bastion import PLANE, VERSION, eventually, old_bundle, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]
PASSWORD = 'it\'s $(touch /pwned) "planted"'
REGISTRY_PASSWORD = "planted-`touch /pwned`"
HOSTILE = "a \"b\" 'c' $(touch /pwned) %n \\ $HOME"
SYNC, SNAPSHOTS = "/usr/local/sbin/sync", "/var/lib/containerd/*overlayfs/snapshots"
LOSING_SYNC = f"""#!/bin/sh
[ "$*" = '-f /var/lib/containerd' ] || exec /usr/bin/sync "$@"
find {SNAPSHOTS}/*/fs -type f -exec truncate -s 0 {{}} +
echo 'lost its writes' >&2; exit 1
"""
KUBEKEY = """\
# 集群配置
apiVersion: kubekey.kubesphere.io/v1alpha2
kind: Cluster
metadata:
  name: lab
spec:
  global:
    bundle: {bundle}
    knownHostsFile: known_hosts
    jumpHost: {{address: 192.0.2.14, user: ops, password: lab-password}}
  hosts:
  - &login {{name: node1, address: 192.0.2.11, user: ops, password: {{env: PASSWORD}}}}
  - {{<<: *login, name: node2, address: 192.0.2.12}}
  - {{<<: *login, name: node3, address: 192.0.2.13,
     port: "22",}}
  roleGroups:
    etcd: [node1]
    master: [node1]
    worker:
    - node[2:3]
  controlPlaneEndpoint: {{domain: lb.kubesphere.local, address: "", port: 6443}}
  kubernetes:
    version: v{version}
    maxPods: 77
    proxyMode: nftables
    kubeletArgs: [{argument}]
    kubeProxyArgs: [v=1]
    kubeletConfiguration: {kubelet}
    kubeProxyConfiguration: {proxy}
  network: {{plugin: bridge}}
  registry:
    auths: {{"registry.example.test": {{username: me, password: {registry}}}}}
"""
AWKWARD = """chsh -s /usr/bin/fish ops
echo 'echo Willkommen; printf oops >&2; umask 077' >/etc/fish/conf.d/noise.fish
echo 'de_DE.UTF-8 UTF-8' >/etc/locale.gen; locale-gen; echo LANG=de_DE.UTF-8 >/etc/default/locale
echo 'Defaults umask=0077' >/etc/sudoers.d/umask
mount -t tmpfs -o noexec tmpfs /tmp
sed -i /Subsystem/d /etc/ssh/sshd_config; systemctl restart ssh"""


@pytest.mark.long(minutes=2)
def test_a_kubekey_file_through_a_jump_host_by_password(op):
    op.lab.up(4)
    op.lab.install("node3", "fish", "locales")
    op.lab.sh("node3", AWKWARD)
    for host in shape(1, 2):
        op.lab.run(*op.lab.host_command(host, "chpasswd"), input=f"ops:{PASSWORD}\n", check=True)
        op.lab.sh(host, "iptables -A INPUT -p tcp --dport 22 ! -s 192.0.2.14 -j REJECT")
    kubernetes = op.spec["kubernetes"]
    op.file, op.environment["PASSWORD"] = "config-sample.yaml", PASSWORD
    (op.folder / op.file).write_text(
        KUBEKEY.format(
            bundle=stock.bundle_folder(VERSION),
            version=VERSION,
            registry=json.dumps(REGISTRY_PASSWORD),
            argument=json.dumps(f"provider-id={HOSTILE}"),
            kubelet=json.dumps(kubernetes["kubeletConfiguration"]),
            proxy=json.dumps(kubernetes["kubeProxyConfiguration"]),
        ),
        encoding="utf-8",
    )

    listings, done = set(), threading.Event()

    def watch():
        while not done.wait(0.1):
            listing = op.lab.run("ps", "-eww", "-o", "args=", errors="replace").stdout
            listings.update(listing.split("\n"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        output = op.run("create", "-v")
    finally:
        done.set()
        watcher.join()

    assert "ssh -N -L 6443:192.0.2.11:6443" in output
    assert check_traffic(op.kubectl, "node2", "node3") == "hello from node2"
    node = op.get("node/node3")
    assert node["spec"]["providerID"] == HOSTILE
    assert node["status"]["capacity"]["pods"] == "77"
    assert node["spec"]["podCIDR"].startswith("10.233.")
    assert "--v=1" in op.lab.sh("node3", "ps -ww -o args= -C kube-proxy")
    assert REGISTRY_PASSWORD in op.lab.sh("node3", "cat /etc/containerd/config.toml")
    assert op.lab.sh("node3", "ls /pwned", check=False) == ""

    key = op.lab.sh("node1", "sed -n 2p /etc/kubernetes/pki/etcd/ca.key")
    # The automatic backup holds the keys on purpose.
    [backup] = op.work_dir.glob("after-create-*.tar")
    assert backup.stat().st_mode & 0o777 == 0o600
    files = [path for path in op.work_dir.rglob("*") if path.is_file() and path != backup]
    written = [path.read_text() for path in files]
    assert any("kubeadm join" in line for line in listings)
    for text in (output, "\n".join(listings), *written):
        assert not [secret for secret in ("planted", "lab-password", key) if secret in text]


@pytest.mark.long(minutes=1.5)
def test_one_host_installs_itself(op):
    op.boot(shape(1, 0))
    op.lab.install("node1", "python3")
    op.run("bundle", "pack", op.spec["global"]["bundle"], "-o", "bundle.tar", file=False)
    del op.spec["global"]
    op.spec["hosts"] = [{"name": "solo", "type": "local", "roles": list(PLANE)}]
    op.run("validate")
    for name in ("kubexm.pyz", "bundle.tar", "cluster.json"):
        op.lab.put("node1", op.folder / name, f"/root/{name}")
    op.lab.sh("node1", "systemctl stop ssh; cd /root; python3 kubexm.pyz create -f cluster.json")
    op.work_dir.mkdir(parents=True)
    op.kubectl.kubeconfig.write_text(op.lab.sh("node1", "cat /root/.kubexm/lab/kubeconfig"))
    assert check_traffic(op.kubectl, "solo", "solo") == "hello from solo"
    assert "taints" not in op.get("node/solo")["spec"]


@pytest.mark.long(minutes=0.5)
def test_the_preflight_names_each_problem_and_changes_nothing(op):
    op.boot(shape(1, 3))
    op.lab.sh("node1", "iptables -A INPUT -p tcp -s 192.0.2.12 --dport 6443 -j REJECT")
    op.lab.sh("node2", "ip route add 10.244.5.0/24 dev eth0; mv /usr/sbin/iptables /root")
    op.lab.sh(
        "node3",
        "systemd-run systemd-socket-activate -l 10250 -a true; "
        f"echo {op.lab.sh('node2', 'cat /etc/machine-id')} >/run/id; "
        "mount --bind /run/id /etc/machine-id",
    )
    op.lab.sh("node4", "mkdir /etc/kubernetes; touch /etc/kubernetes/kubelet.conf")
    found = op.run_json("preflight", status=1)
    assert {(each["host"], each["check"]) for each in found if each["fatal"]} == {
        ("node2", "firewall"),
        ("node2", "ranges"),
        ("node2", "programs"),
        ("node3", "ports"),
        ("node3", "clones"),
        ("node4", "foreign"),
    }
    assert "cannot connect to node1:6443" in op.run("create", status=1)
    assert op.lab.sh("node1", "ls /var/lib/kubexm; ss -Hltn sport = 6443", check=False) == ""


def assert_healthy(op, planes, hosts):
    op.run("create")
    assert op.ready_nodes() == hosts
    assert len(op.authorities(*hosts)) == 1
    assert [member["name"] for member in op.status()["etcd"]] == planes
    assert check_traffic(op.kubectl, hosts[0], hosts[-1]) == f"hello from {hosts[0]}"


KILL_POINTS = [
    ("install kubeadm", 0),
    ("create the etcd CA", 0),
    ("start etcd", 0),
    ("record the etcd member", 0),
    ("import the images for joining", 5),
    ("create a bootstrap token", 0),
    ("copy the cluster's CAs", 1),
    ("configure the pod bridge", 0),
    ("apply CoreDNS", 0),
]


@pytest.mark.long(minutes=4)
def test_a_create_killed_at_each_stage_carries_on(op):
    """Each run is killed a little further on, and the hosts are listed in another order."""
    op.boot(shape(3, 1))
    for step, delay in KILL_POINTS:
        op.kill_at(["create"], step, delay, changed=True)
        op.spec["hosts"].reverse()
        op.forget()
    assert_healthy(op, ["node1", "node2", "node3"], ["node1", "node2", "node3", "node4"])


@pytest.mark.long(minutes=3)
def test_a_cut_connection_a_power_cut_and_a_full_disk(op):
    op.boot(shape(1, 2))
    op.lab.sh("node3", "mount -t tmpfs -o size=100m tmpfs /usr/local/bin")
    assert "/usr/local/bin has 100 MiB free" in op.run("create", status=1)
    op.spec["preflight"] = {"skip": ["disk"]}

    def cut_power_during_init():
        eventually(lambda: op.lab.sh("node1", "ls /etc/kubernetes/manifests/kube-apiserver.yaml"))
        op.lab.stop("node1")

    op.kill_at(["create"], "record the etcd member", action=cut_power_during_init)
    failed = {
        host: each["message"]
        for node in op.result().values()
        for host, each in node["hostResults"].items()
        if each["status"] == "Failed"
    }
    assert "No space left" in failed["node3"]
    assert "cannot be reached" in failed["node1"]
    op.lab.start("node1")
    op.lab.sh("node3", "mount -o remount,size=1g /usr/local/bin")

    def cut_connections():
        eventually(lambda: op.lab.sh("node1", "pgrep -f 'kubeadm [i]nit --config'"))
        for host in shape(1, 2):
            op.lab.sh(host, "pkill -9 -P $(systemctl show -p MainPID --value ssh)")

    op.kill_at(
        ["create"], "record the etcd member|wait for etcd|enable kubelet", action=cut_connections
    )
    assert {node["status"] for node in op.result().values()} == {"Success"}
    assert_healthy(op, ["node1"], ["node1", "node2", "node3"])


@pytest.mark.long(minutes=1.5)
def test_layers_that_a_power_cut_emptied_are_unpacked_again(op):
    """A lab host's power cut loses no writes, so a stand-in for `sync` empties the pause image."""
    op.boot(shape(1, 1), old_bundle())
    op.lab.sh("node2", f"printf %s {quote(LOSING_SYNC)} >{SYNC}; chmod +x {SYNC}")
    assert "lost its writes" in op.run("create", status=1)
    assert op.lab.sh("node2", f"find {SNAPSHOTS}/*/fs -type f -size 0")
    op.lab.sh("node2", f"rm {SYNC}")
    op.lab.stop("node2")
    op.lab.start("node2")
    op.run("create")
    assert op.proved() == ["node1", "node2"]
    assert op.lab.sh("node2", "ls /var/lib/kubexm/unsynced-images", check=False) == ""


@pytest.mark.long(minutes=3.5)
def test_a_control_plane_that_keeps_crashing_is_explained_and_can_be_mended(op):
    op.boot(shape(1, 0))
    op.spec["kubernetes"]["apiserverArgs"] = ["no-such-flag=1"]
    output = op.run("create", status=1)
    assert "kube-apiserver keeps crashing" in output
    assert "unknown flag: --no-such-flag" in output
    print(
        op.result()["init-control-plane.kubeadm-init"]["startTime"],
        op.result()["init-control-plane.kubeadm-init"]["endTime"],
    )
    del op.spec["kubernetes"]["apiserverArgs"]
    op.run("create")

    op.spec["kubernetes"]["schedulerArgs"] = ["no-such-flag=1"]
    assert "kube-scheduler keeps crashing" in op.run("create", status=1)
    assert "no-such-flag" not in op.lab.sh("node1", "cat /etc/kubernetes/manifests/*")
    del op.spec["kubernetes"]["schedulerArgs"]
    assert_healthy(op, ["node1"], ["node1"])
