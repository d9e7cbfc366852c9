"""What only a host with a kernel of its own can show."""

import pytest
from scenarios import shorten_shutdowns

from lab import check_traffic, stock
from lab.bastion import VERSION, eventually, old_bundle, shape
from lab.traffic import pod

pytestmark = pytest.mark.lab
SWAP = "sed 1d /proc/swaps | cut -d' ' -f1 | sort"
# The start of any unit pulls in swap.target, whose jobs may outlast it.
START_A_UNIT = "systemd-run -q --wait true; while systemctl list-jobs | grep swap; do sleep 1; done"
SLOW_LEASES = {
    "leader-elect-lease-duration": "120s",
    "leader-elect-renew-deadline": "100s",
    "leader-elect-retry-period": "10s",
}


def in_pod(op, name, script):
    return op.kubectl("exec", name, "--", "sh", "-c", script)


def lasting_swap(op):
    op.lab.sh("node2", START_A_UNIT)
    return op.lab.sh("node2", SWAP).split()


def cut_power_during(op, command, host, condition):
    """Cut a host's power once a script succeeds there, and kill the run with it."""
    with op.start(*command) as process:
        try:
            wait = f"timeout 600 sh -c 'until {condition}; do sleep 0.5; done'"
            op.lab.sh(host, wait)
            op.lab.stop(host)
        finally:
            process.kill()
    op.lab.start(host)


def unpacks_layer(number):
    return f"ls /var/lib/containerd/*overlayfs/snapshots/{number} 2>/dev/null"


@pytest.mark.long(minutes=25)
class TestAnEmulatedWorker:
    """It has cgroup v2, AppArmor, systemd-resolved, and swap in a file and in zram."""

    def test_a_skewed_clock_is_refused(self, shared):
        shared.boot(shape(1, 0), old_bundle())
        shared.lab.start("node2", "vm")
        shared.list_hosts(shape(1, 1))
        shared.spec["security"] = {"profile": "cis"}
        shared.lab.sh("node2", "date -s '+10 min'")
        assert "its clock is +" in shared.run("create", "--check", status=1)
        shared.lab.sh("node2", "date -s '-10 min'")
        assert shared.lab.sh("node2", SWAP).split() == ["/dev/zram0", "/swapfile"]
        assert "br_netfilter" not in shared.lab.sh("node2", "lsmod")

    def test_create_converges_after_a_power_cut(self, shared):
        cut_power_during(shared, ["create"], "node2", unpacks_layer(1))
        shared.run("create")
        assert shared.proved() == ["node1", "node2"]
        assert lasting_swap(shared) == []
        assert check_traffic(shared.kubectl, "node1", "node2") == "hello from node1"

    def test_pods_are_confined_and_ask_the_real_resolver(self, shared):
        profile = in_pod(shared, "client-node2", "cat /proc/1/attr/current")
        assert profile == "cri-containerd.apparmor.d (enforce)"
        chosen = shared.lab.sh("node2", "grep ^nameserver /etc/kubexm/resolv.conf")
        assert chosen == "nameserver 192.0.2.1"

    def test_a_memory_limit_holds(self, shared):
        greedy = pod("greedy", "node2", "cat /sys/fs/cgroup/cpu.max; exec tail /dev/zero")
        greedy["spec"]["restartPolicy"] = "Never"
        limits = {"memory": "48Mi", "cpu": "500m"}
        greedy["spec"]["containers"][0]["resources"] = {"limits": limits}
        shared.apply(greedy)
        eventually(lambda: shared.get("pod/greedy")["status"]["phase"] == "Failed", 240)
        [status] = shared.get("pod/greedy")["status"]["containerStatuses"]
        assert status["state"]["terminated"]["reason"] == "OOMKilled"
        assert shared.kubectl("logs", "greedy") == "50000 100000"

    def test_a_reboot_keeps_swap_off_and_the_kernel_s_settings(self, shared):
        shorten_shutdowns(shared, ["node2"])
        shared.run("reboot", "--limit", "node2", "--yes")
        assert lasting_swap(shared) == []
        settings = "kernel.panic vm.overcommit_memory net.bridge.bridge-nf-call-iptables"
        assert shared.lab.sh("node2", f"sysctl -n {settings}").split() == ["10", "1", "1"]
        assert "br_netfilter" in shared.lab.sh("node2", "lsmod")

    def test_swap_can_be_kept_after_all(self, shared):
        shared.spec["kubernetes"]["kubeletConfiguration"] = {"failSwapOn": False}
        shared.run("create")
        shared.run("reboot", "--limit", "node2", "--yes")
        assert lasting_swap(shared) == ["/dev/zram0", "/swapfile"]

    def test_a_rolling_change_converges_after_a_power_cut(self, shared):
        del shared.spec["kubernetes"]["kubeletConfiguration"]
        shared.spec["kubernetes"]["maxPods"] = 77
        cut_power_during(shared, ["create"], "node2", "grep -q 77 /var/lib/kubelet/config.yaml")
        shared.run("create")
        assert shared.get("node/node2")["status"]["capacity"]["pods"] == "77"
        assert shared.status()["differences"] == []
        assert lasting_swap(shared) == []

    def test_it_is_upgraded(self, shared):
        shared.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
        shared.run("upgrade")
        assert shared.versions()[0] == {("v1.34.3", "containerd://2.1")}
        assert check_traffic(shared.kubectl, "node1", "node2") == "hello from node1"

    def test_delete_turns_swap_on_again(self, shared):
        shared.run("delete", "--yes")
        assert shared.lab.sh("node2", SWAP).split() == ["/dev/zram0", "/swapfile"]
        left = "ls /usr/local/bin; ls -d /etc/kubernetes /var/lib/kubelet /var/lib/containerd"
        left += " /etc/systemd/system/swap.target"
        assert shared.lab.sh("node2", left, check=False) == ""


@pytest.mark.long(minutes=20)
def test_one_host_with_selinux_enforcing_and_ipvs(op):
    """Its containerd has sync_fs, which the worker's above lacks, so its power is cut too."""
    op.lab.down()
    op.lab.start("node1", "vm-selinux")
    op.list_hosts(shape(1, 0))
    op.spec["global"]["bundle"] = str(stock.bundle_folder(VERSION))
    op.spec["kubernetes"].update(
        proxyMode="ipvs", controllerManagerArgs=SLOW_LEASES, schedulerArgs=SLOW_LEASES
    )
    op.patience = 1800
    cut_power_during(op, ["create"], "node1", unpacks_layer(2))
    op.run("create")
    assert check_traffic(op.kubectl, "node1", "node1", 400) == "hello from node1"
    assert ":0050 rr" in op.lab.sh("node1", "cat /proc/net/ip_vs")
    assert op.lab.sh("node1", "getenforce") == "Enforcing"
    names = ("web-node1", "client-node1")
    labels = {in_pod(op, name, "cat /proc/1/attr/current") for name in names}
    assert len(labels) == 2
    assert all(":container_t:s0:c" in label for label in labels)
