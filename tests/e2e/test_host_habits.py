"""Hosts as people have them: odd mounts, resolvers, sudo rules, leftovers and firewalls."""

import os

import pytest

from lab import check_traffic, debian, images, programs, stock
from lab.bastion import VERSION, eventually, shape

pytestmark = pytest.mark.lab
LATE_MOUNT = """mkdir -p /var/late /var/lib/containerd
printf '[Service]\\nType=oneshot\\nExecStart=sleep 15\\n' >/etc/systemd/system/late.service
echo '/var/late /var/lib/containerd none bind,nofail,x-systemd.requires=late.service' >>/etc/fstab
mount /var/lib/containerd; systemctl daemon-reload"""
LISTEN = "systemd-run -qu {unit} systemd-socket-activate {options} cat"
# Each has what is done to node2, how that is undone, and what the preflight says.
REFUSED = {
    "overlay": (
        "mkdir -p /srv/data /var/lib/containerd; mount --bind /srv/data /var/lib/containerd",
        "umount /var/lib/containerd; rmdir /var/lib/containerd",
        "cannot hold the overlays",
    ),
    "tmpfs": (
        "mkdir /var/lib/kubelet; mount -t tmpfs tmpfs /var/lib/kubelet",
        "umount /var/lib/kubelet; rmdir /var/lib/kubelet",
        "ends with a reboot",
    ),
    "port": (
        LISTEN.format(unit="taken", options="-l 10256"),
        "systemctl stop taken",
        "something listens on 10256",
    ),
    "resolver": (
        "echo nameserver 127.0.0.1 >/etc/resolv.conf\n"
        + LISTEN.format(unit="dns", options="-d -l 127.0.0.1:53"),
        "echo nameserver 192.0.2.1 >/etc/resolv.conf; systemctl stop dns",
        "dns.coredns.upstreamDNSServers",
    ),
    "Podman": (
        "mkdir -p /etc/cni/net.d; echo {} >/etc/cni/net.d/87-podman-bridge.conflist",
        "rm -r /etc/cni",
        "no cluster runs here",
    ),
}


@pytest.mark.long(minutes=7)
class TestOddSetUps:
    def test_a_time_zone_that_a_host_lacks_is_named(self, shared):
        shared.boot(shape(1, 1))
        shared.spec["system"] = {"timezone": "Mars/Olympus"}
        assert "has no time zone Mars/Olympus" in shared.run("create", status=1)
        del shared.spec["system"]

    @pytest.mark.parametrize("case", REFUSED)
    def test_the_preflight_refuses(self, shared, case):
        do, undo, words = REFUSED[case]
        shared.lab.sh("node2", do)
        said = shared.run("create", status=1)
        shared.lab.sh("node2", undo)
        assert words in said

    def test_a_mount_that_comes_late_is_waited_for(self, shared):
        shared.lab.sh("node2", LATE_MOUNT)
        shared.run("create")
        shared.reboot("node2")
        eventually(lambda: shared.lab.sh("node2", "systemctl is-active containerd"))
        assert "kube-proxy" in shared.lab.sh("node2", "ctr -n k8s.io images ls")

    def test_sudo_s_log_stops_a_backup(self, shared):
        shared.lab.sh("node1", "echo 'Defaults log_input,log_output' >/etc/sudoers.d/log")
        root = dict(shared.spec["global"])
        shared.spec["global"].update(user="ops", password="lab-password")
        said = shared.run("backup", "-o", "backup.tar", status=2)
        shared.lab.sh("node1", "echo 'Defaults:ops !log_input, !log_output' >>/etc/sudoers.d/log")
        shared.run("backup", "-o", "backup.tar")
        shared.spec["global"] = root
        assert "node1: sudo records all input or output" in said

    def test_coredns_follows_the_hosts_resolver(self, shared):
        for host in shape(1, 1):
            shared.lab.sh(host, "echo nameserver 192.0.2.2 >/etc/resolv.conf")
        assert "earlier resolver" in str(shared.run_json("status", status=None)["differences"])
        assert "new resolver" in shared.run("create", "--check", status=3)
        shared.run("create")
        assert "Nothing would change" in shared.run("create", "--check")

    def test_a_wildcard_in_a_search_domain_is_named(self, shared):
        wildcard = 'template IN A site.example {\n answer "{{ .Name }} 5 IN A 192.0.2.99"\n}'
        shared.spec["dns"] = {"coredns": {"additionalConfigs": wildcard}}
        shared.lab.sh("node2", "echo search site.example >>/etc/resolv.conf")
        try:
            said = shared.run("create", status=1)
        finally:
            shared.lab.sh("node2", "sed -i /search/d /etc/resolv.conf")
        assert "a wildcard in site.example gives Services the address 192.0.2.99" in said
        pods = shared.get("pods", "-n", "kube-system", "-l", "k8s-app=kube-dns")["items"]
        running = [pod["metadata"] for pod in pods if pod["status"]["phase"] == "Running"]
        assert len({each["labels"]["pod-template-hash"] for each in running}) == 1

    def test_a_node_under_pressure_is_not_healthy(self, shared):
        edit = "sed -i '/nodefs.available/s/1%/99%/' /var/lib/kubelet/config.yaml"
        shared.lab.sh("node2", f"{edit}; systemctl restart kubelet")
        eventually(
            lambda: "DiskPressure" in str(shared.run_json("status", status=None)["problems"])
        )
        assert not shared.status(1)["healthy"]

    def test_an_immutable_folder_is_stepped_round(self, shared):
        shared.lab.install("node2", "e2fsprogs")
        folder = "/var/lib/kubelet/frozen"
        shared.lab.sh("node2", f"mkdir {folder}; touch {folder}/file; chattr +i {folder}")
        try:
            said = shared.run("remove-node", "node2", "--yes")
        finally:
            shared.lab.sh("node2", f"chattr -i {folder}; rm -r /var/lib/kubelet")
        assert f"{folder}/file" in said and "immutable" in said
        assert shared.ready_nodes() == ["node1"]

    def test_a_disk_below_the_kubelet_s_threshold_is_refused(self, shared):
        thresholds = shared.spec["kubernetes"]["kubeletConfiguration"]["evictionHard"]
        thresholds["imagefs.available"] = "99%"
        said = shared.run("create", status=1)
        del thresholds["imagefs.available"]
        assert "the kubelet keeps" in said

    def test_a_later_node_is_told_of_images_that_it_lacks(self, shared):
        archive = shared.folder / "app.tar"
        images.build("registry.example/team/app:1", images.tools() / "bin/busybox", archive)
        shared.run("images", "load", archive, "--no-verify")
        assert "node2 lacks registry.example/team/app:1" in shared.run("create")


@pytest.mark.long(minutes=2.5)
def test_firewalls_open_to_pods_only_what_the_cluster_needs(op):
    """kube-router takes part where it is at hand, since it accepts packets ahead of ufw."""
    bundle = stock.bundle_folder(VERSION)
    if os.environ.get("LAB_PROGRAMS"):
        bundle = programs.lay_over(bundle, op.folder / "bundle", *programs.images("kube-router"))
    op.boot(shape(1, 0), bundle)
    op.lab.start("node2", debian.NEWER_SUITE)
    op.list_hosts(shape(1, 1))
    op.lab.install("node1", "ufw")
    op.lab.sh(
        "node1",
        "ufw allow 22,6443/tcp; ufw allow from 192.0.2.12; ufw allow 7001; ufw --force enable",
    )
    op.lab.sh(
        "node2",
        "systemctl is-system-running --wait || :\n"
        "firewall-cmd --add-port=10250/tcp\n"
        "firewall-cmd --runtime-to-permanent",
    )
    for host in shape(1, 1):
        op.lab.sh(host, LISTEN.format(unit="site", options="-a --inetd -l 7001 -l 7002"))
    rules = (
        "ufw show added",
        "for what in zones policies; do firewall-cmd --permanent --get-$what; done",
    )
    before = [op.lab.sh(host, rule) for host, rule in zip(shape(1, 1), rules)]
    op.run("create")
    op.lab.sh("node2", "firewall-cmd --zone=kubexm-pods --add-port=7001/tcp")

    for host, other in (("node1", "node2"), ("node2", "node1")):
        assert check_traffic(op.kubectl, host, other) == f"hello from {host}"
    for host in shape(1, 1):
        call = f"echo $p | timeout 3 nc -w 1 {op.lab.address(host)} $p"
        script = f"for p in 7001 7002; do {call} 2>/dev/null || :; done"
        assert op.kubectl("exec", f"client-{host}", "--", "sh", "-c", script) == "7001"
        address = op.get(f"pod/web-{host}")["status"]["podIP"]
        op.lab.run("ip", "route", "add", address, "via", op.lab.address(host))
        assert op.lab.run("curl", "--noproxy", "*", "-sm", "3", f"{address}:8080").stdout == ""
    assert "Nothing would change" in op.run("create", "--check")

    op.run("delete", "--yes")
    assert [op.lab.sh(host, rule) for host, rule in zip(shape(1, 1), rules)] == before
    assert "KUBE" not in op.lab.sh("node1", "iptables-save")
