"""Hosts as people really have them: other tools, firewalls, proxies and missing routes."""

import subprocess
from pathlib import Path

import pytest

import kubexm
from lab import check_traffic, debian, stock
from lab.bastion import PLANE, VERSION, WORKER, eventually, old_bundle, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]
RUN = Path(__file__).parent.parent / "run"
PROXY = """mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\\nDefaultEnvironment=https_proxy=http://127.0.0.1:9 no_proxy=.lan\\n' \\
  >/etc/systemd/system.conf.d/proxy.conf
systemctl daemon-reexec; until systemctl show-environment | grep -q proxy; do sleep 0.2; done"""
RESOLVED = """mkdir -p /run/systemd/resolve
echo 'nameserver 192.0.2.1' >/run/systemd/resolve/resolv.conf
echo 'nameserver 127.0.0.53' >/etc/resolv.conf"""
OPEN_PORTS = """until firewall-cmd -q --state; do sleep 0.5; done
for store in '' --permanent; do
  firewall-cmd -q $store --add-port=6443/tcp --add-port=10250/tcp --add-port=2379-2380/tcp
done"""


@pytest.mark.long(minutes=0.5)
def test_the_preflight_names_the_place(op):
    op.boot(shape(1, 2))
    op.spec["etcd"] = {"dataDir": "/srv/small/etcd"}
    op.lab.sh("node1", "mkdir /srv/small; mount -t tmpfs -o size=50m small /srv/small")
    op.lab.sh(
        "node2",
        """ip link add cni0 type bridge; ip address add 10.88.0.1/16 dev cni0
        echo 'nameserver 10.96.0.53' >/etc/resolv.conf
        echo 'net.ipv4.ip_forward=0' >/etc/sysctl.conf""",
    )
    op.lab.sh(
        "node3",
        """cd /usr/lib/systemd/system; mkdir kubelet.service.d
        printf '[Service]\\nExecStart=\\nExecStart=/usr/bin/kubelet' \\
          >kubelet.service.d/10-kubeadm.conf
        mount --bind -o ro /usr /usr
        mkdir /etc/kubernetes; echo '    server: https://shop.example:6443' \\
          >/etc/kubernetes/kubelet.conf; systemd-run -q -u etcd sleep 1h""",
    )
    found = op.run_json("preflight", status=1)
    said = {(each["host"], each["check"]): f"{each['problem']} {each['fix']}" for each in found}
    wanted = {
        ("node1", "disk"): "/srv/small has 50 MiB free, for /srv/small/etcd",
        ("node1", "mounts"): "/srv/small/etcd is on /srv/small, which is tmpfs",
        ("node2", "foreign"): "ip link del cni0",
        ("node2", "ranges"): "DNS server 10.96.0.53",
        ("node2", "forwarding"): "/etc/sysctl.conf:1:",
        ("node3", "foreign"): "cluster at https://shop.example:6443, which is alive",
        ("node3", "units"): "10-kubeadm.conf replaces",
        ("node3", "mounts"): "is on /usr, which is mounted ro",
    }
    assert said.keys() == wanted.keys()
    assert [text for key, text in wanted.items() if text not in said[key]] == []


@pytest.mark.long(minutes=4)
class TestProxyAndNoDefaultRoute:
    def test_they_become_a_cluster(self, shared):
        shared.boot(shape(3, 0))
        shared.lab.install("node1", "systemd-timesyncd")
        shared.lab.install("node3", "ufw")
        shared.lab.sh("node3", "ufw allow from 192.0.2.0/24; ufw --force enable")
        for host in ("node1", "node2"):
            shared.lab.sh(host, f"ip route del default\n{PROXY}\n{RESOLVED}")
        shared.run("create")
        assert shared.proved() == ["node1", "node2", "node3"]
        assert shared.lab.sh("node2", "curl -ksm 5 https://10.96.0.1/livez") == "ok"
        assert "10.244.0.0/16" in shared.lab.sh("node3", "ufw status")

    def test_the_route_and_the_resolver_hold_after_a_boot(self, shared):
        shared.lab.sh("node2", "echo 'nameserver 192.0.2.1' >/etc/resolv.conf")
        shared.reboot("node2")  # systemd-resolved's file is gone with /run
        shared.lab.sh("node2", "ip route del default")
        livez = "curl -ksm 5 https://10.96.0.1/livez"
        eventually(lambda: shared.lab.sh("node2", livez) == "ok")
        assert shared.lab.sh("node2", "readlink /etc/kubexm/resolv.conf") == "/etc/resolv.conf"
        eventually(lambda: shared.status(deep=True))

    def test_a_member_that_is_cut_off_is_out_and_the_quorum_holds(self, shared):
        shared.lab.sh(
            "node1", "iptables -I INPUT -m iprange --src-range 192.0.2.12-192.0.2.13 -j DROP"
        )
        members = eventually(lambda: shared.status(1))["etcd"]
        assert [member["healthy"] for member in members] == [False, True, True]
        shared.lab.sh("node1", "iptables -D INPUT 1")

    def test_chrony_takes_the_place_of_timesyncd(self, shared):
        status = shared.lab.folder / "node1/var/lib/dpkg/status"
        for deb in debian.debs_for(status, "chrony"):
            shared.lab.put("node1", deb, f"/srv/debs/{deb.name}")
        script = kubexm.install_files_script("apt-get", "/srv/debs")
        shared.lab.sh("node1", f"export LC_ALL=C\n{script}")
        assert shared.lab.sh("node1", "command -v chronyd")

    def test_delete_takes_the_route_and_the_rules_away(self, shared):
        shared.run("delete", "--yes")
        assert "10.96" not in shared.lab.sh("node1", "ip route")
        assert "10.244" not in shared.lab.sh("node3", "ufw status")


@pytest.mark.long(minutes=10)
class TestMixedCluster:
    """node1 and node3 have sudo-rs, the Rust coreutils, firewalld and NetworkManager."""

    def test_each_refusal_of_sudo_rs_names_its_fix(self, shared):
        shared.lab.down()
        for host, suite in (("node1", debian.NEWER_SUITE), ("node2", debian.HOST_SUITE)):
            shared.lab.start(host, suite)
        shared.lab.start("node3", debian.NEWER_SUITE)
        shared.list_hosts({"node1": PLANE, "node2": WORKER, "node3": WORKER})
        tools = shared.lab.sh(
            "node1", "sudo -V 2>&1; stat --version; systemctl is-system-running --wait || :"
        )
        assert "sudo-rs" in tools and "GNU" not in tools
        for host in ("node1", "node2", "node3"):
            shared.lab.sh(host, "cp -r /root/.ssh /home/ops; chown -R ops /home/ops/.ssh")
            shared.lab.sh(host, 'echo "127.0.1.1 $(hostname)" >>/etc/hosts')
        shared.spec["global"].update(user="ops", bundle=str(old_bundle()))
        assert shared.run("preflight", "--json", status=1).count("Set sudoPassword") == 3
        shared.spec["global"]["sudoPassword"] = "lab-password"
        shared.lab.sh("node1", "gpasswd -d ops sudo")
        assert "sudo for all commands" in shared.run("preflight", status=1)
        shared.lab.sh("node1", "gpasswd -a ops sudo")

    def test_create(self, shared):
        assert "cannot connect to node1:6443" in shared.run("create", status=1)
        for host in ("node1", "node3"):
            shared.lab.sh(host, OPEN_PORTS)
        shared.run("create")
        assert shared.proved() == ["node1", "node2", "node3"]
        assert "unmanaged" in shared.lab.sh("node3", "nmcli -t device | grep ^cni0")
        shared.run("create")
        assert shared.changes() == {}

    def test_upgrade_and_renewal(self, shared):
        shared.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
        shared.kill_at(["upgrade"], "install the new tools", changed=True)
        shared.run("upgrade")
        shared.run("certs", "renew")
        assert check_traffic(shared.kubectl, "node3", "node2") == "hello from node3"

    def test_restore_after_a_power_cut(self, shared):
        shared.run("backup", "-o", "backup.tar")
        shared.reboot("node3")
        shared.run("restore", "backup.tar", "--yes")
        assert shared.proved() == ["node1", "node2", "node3"]

    def test_removal_and_delete(self, shared):
        shared.kubectl("delete", "pods", "--all", "--force")
        shared.run("remove-node", "node3", "--yes")
        shared.run("delete", "--yes")
        for host in ("node1", "node3"):
            left = """ls -A /usr/local/bin
                firewall-cmd --list-all-zones | grep 'sources:.*10.244' || :
                firewall-cmd --permanent --get-zones | grep kubexm || :
                ls /etc/NetworkManager/conf.d /var/lib /etc/systemd/system | grep kube || :"""
            assert shared.lab.sh(host, left) == ""


@pytest.mark.long(minutes=3)
def test_a_contributors_trial_asks_and_prints_a_row(op):
    op.boot(shape(1, 0))
    op.run("validate")

    def trial(typed):
        argv = op.lab.command(RUN, "--cluster", "cluster.json")
        return subprocess.run(argv, cwd=op.folder, input=typed, capture_output=True, text=True)

    assert trial("yes\n").returncode == 2
    done = trial("lab\n")
    assert done.returncode == 0, done.stderr
    [row] = done.stdout.splitlines()
    print(row)
    assert "| debian 12 amd64" in row and "| v1.34.3 | passed create, the proof, a second" in row
    assert op.lab.sh("node1", "ls /usr/local/bin") == ""
