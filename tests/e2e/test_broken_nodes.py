"""The proof, on hosts and networks that are broken in ways that leave every node Ready."""

import pytest
from scenarios import impatient

from lab import check_traffic
from lab.bastion import PLANE, WORKER, eventually, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]
OBJECTS = ("jobs,pods,services,networkpolicies", "-A", "-l", "k8s-app=kubexm-proof")
LISTENERS = "ps -eo args= | grep -c '[s]ocket-activate' || :"
# Each with what mends it, and what the message must say. The last two have no check of their own.
BREAKS = {
    "node2": ("iptables -A FORWARD -j REJECT", "iptables -D FORWARD -j REJECT", "-j REJECT"),
    "node3": (
        "nft 'add table inet site; add chain inet site pass "
        "{ type filter hook forward priority 0; policy drop; }'",
        "nft delete table inet site",
        "chain pass of table inet site",
    ),
    "node4": (
        "mount -t tmpfs -o noexec opt /opt",
        "mount -o remount,exec /opt",
        "/opt, which is mounted noexec",
    ),
    "node5": (
        "nft 'add table netdev wire; add chain netdev wire in "
        "{ type filter hook ingress device eth0 priority 0; }; add rule netdev wire in "
        "ip daddr 10.244.0.0/16 meta length > 1400 drop'",
        "nft delete table netdev wire",
        "MTU",
    ),
    "node6": (
        "ip xfrm policy add dst 10.244.0.0/16 dir fwd action block",
        "ip xfrm policy flush",
        "cannot reach",
    ),
}


def leftovers(op, *hosts):
    listeners = {op.lab.sh(host, LISTENERS) for host in hosts} - {"0"}
    return [*op.get(*OBJECTS)["items"], *listeners]


@pytest.mark.long(minutes=12)
class TestSixHosts:
    def test_the_preflight_names_what_it_can_before_anything_changes(self, shared):
        shared.boot(shape(1, 5))
        for host, (script, _, _) in BREAKS.items():
            shared.lab.sh(host, script)
        rows = {row.split()[0]: row for row in shared.run("create", status=1).splitlines()}
        for host in ("node2", "node3", "node4"):
            assert BREAKS[host][2] in rows[host]
        assert shared.lab.sh("node1", "ls /var/lib | grep -c kubexm", check=False) == "0"

    def test_the_proof_names_each_broken_node_and_not_the_healthy_one(self, shared):
        shared.spec["preflight"] = {"skip": ["forwarding", "mounts"]}
        with impatient(shared, START_PATIENCE=60):
            shared.run("create", status=1)
        failed = shared.outcomes("Failed")
        print(*failed.values(), sep="\n\n")
        assert sorted(failed) == list(BREAKS)
        for host, (_, _, said) in BREAKS.items():
            assert said in failed[host]
        assert len(shared.ready_nodes()) == 6
        eventually(lambda: not leftovers(shared, *shape(1, 5)), 30)

    def test_the_next_run_proves_them_again(self, shared):
        for host in ("node2", "node3", "node4", "node5"):
            shared.lab.sh(host, BREAKS[host][1])
        shared.run("create", status=1)
        assert list(shared.outcomes("Failed")) == ["node6"]
        assert shared.proved() == ["node1", "node2", "node3", "node4", "node5"]

        shared.lab.sh("node6", BREAKS["node6"][1])
        shared.run("create")
        assert "node6" in shared.proved() and len(shared.proved()) == 3
        shared.run("create")
        assert (shared.proved(), shared.changes()) == ([], {})

    def test_it_passes_restricted_pod_security_taints_and_a_cordon(self, shared):
        label = "pod-security.kubernetes.io/enforce"
        shared.kubectl("label", "namespace", "kube-system", f"{label}=restricted")
        shared.kubectl("taint", "node", "node2", "only=mine:NoExecute")
        shared.kubectl("cordon", "node3")
        assert [node["proved"] for node in shared.status(deep=True)["nodes"]] == [True] * 6
        shared.kubectl("label", "namespace", "kube-system", f"{label}-")
        assert leftovers(shared, *shape(1, 5)) == []

    def test_each_other_leg_is_named_too(self, shared):
        shared.lab.sh("node2", "iptables -I INPUT -p tcp --dport 10250 -j REJECT")
        shared.lab.sh("node3", "iptables -t raw -A PREROUTING -d 10.96.0.10 -j DROP")
        shared.lab.sh(
            "node4", "iptables -t raw -A PREROUTING -d 10.96.0.0/16 -p tcp --dport 8080 -j DROP"
        )
        with impatient(shared, SERVICE_PATIENCE=45):
            status = shared.status(1, deep=True)
        print(*status["problems"], sep="\n\n")
        assert [node["proved"] for node in status["nodes"]] == [
            True,
            False,
            False,
            False,
            True,
            True,
        ]
        logs, dns, service = sorted(status["problems"])
        assert "cannot read its pod's logs" in logs and "--dport 10250" in logs
        assert "cannot resolve" in dns and "-d 10.96.0.10" in dns
        assert "no answer through the Service" in service
        shared.lab.sh("node2", "iptables -D INPUT 1")
        for host in ("node3", "node4"):
            shared.lab.sh(host, "iptables -t raw -F")
        shared.run("create")
        assert {"node2", "node3", "node4"} < set(shared.proved())
        others = [step.partition(" (")[0] for step in shared.changes() if "(prove-" not in step]
        assert others == ["take a backup"]

    def test_a_killed_proof_is_made_again_and_expires_by_itself(self, shared):
        shared.spec["system"] = {"sysctlParams": {"net.ipv4.tcp_keepalive_time": "601"}}
        shared.run("create", "--no-verify")
        assert not any(id.startswith("prove") for id in shared.result())
        shared.kill_at(["create"], "call the next pods")
        assert shared.lab.sh("node2", LISTENERS) == "2"  # nsenter, and its child
        [job] = shared.kubectl("get", "jobs", "-n", "kube-system", "-o", "name").split()
        soon = '{"spec": {"activeDeadlineSeconds": 1}}'
        shared.kubectl("patch", "-n", "kube-system", job, "-p", soon)
        eventually(lambda: not leftovers(shared, *shape(1, 5)), 60)
        shared.forget()
        shared.run("create")
        assert len(shared.proved()) == 6

    def test_plain_status_sees_dns_and_forwarding(self, shared):
        shared.lab.sh("node2", "echo 'net.ipv4.ip_forward = 0' >>/etc/sysctl.conf")
        shared.lab.sh("node2", "sysctl -q --system", check=False)
        shared.kubectl("scale", "-n", "kube-system", "deployment/coredns", "--replicas", "0")
        dns, forwarding = shared.status(1)["problems"]
        assert "CoreDNS is scaled to 0" in dns
        assert forwarding.startswith("node2: net.ipv4.ip_forward is 0; remove /etc/sysctl.conf:")


def fetched_by_name(op, server, client):
    """The size of 3 MB from a pod on `server`, as it arrives in one on `client`."""
    check_traffic(op.kubectl, server, client, 300)
    op.kubectl("exec", f"web-{server}", "--", "sh", "-c", "head -c 3000000 /dev/urandom >/tmp/big")
    fetch = f"timeout 60 wget -qO- http://web-{server}/big | wc -c"
    return int(op.kubectl("exec", f"client-{client}", "--", "sh", "-c", fetch))


@pytest.mark.long(minutes=3.5)
def test_nodes_behind_a_router_get_a_tunnel_that_survives_a_power_cut(op):
    op.boot(shape(1, 0))
    op.lab.start("node200")
    op.list_hosts({"node1": PLANE, "node200": WORKER})
    before = op.footprint("node200")
    op.kill_at(["create"], "write routes", changed=True)
    op.run("create")
    assert op.proved() == ["node1", "node200"]
    assert "10.244." not in op.lab.run("ip", "route").stdout
    assert op.lab.sh("node200", "cat /sys/class/net/vxlan.kubexm/mtu") == "1450"
    assert fetched_by_name(op, "node200", "node1") == 3000000
    for host in ("node1", "node200"):
        op.lab.stop(host)
    for host in ("node1", "node200"):
        op.lab.start(host)
    assert eventually(lambda: fetched_by_name(op, "node200", "node1")) == 3000000
    assert "Nothing would change" in op.run("create", "--check")
    op.run("delete", "--yes")
    assert op.footprint("node200") == before


@pytest.mark.long(minutes=2.5)
def test_a_network_that_drops_pods_packets_is_told_the_key(op):
    op.boot(shape(1, 1))
    assert not op.lab.run("sysctl", "-qw", "net.bridge.bridge-nf-call-iptables=1").returncode
    assert not op.lab.run(
        "iptables", "-A", "FORWARD", "-d", "10.244.0.0/16", "-j", "DROP"
    ).returncode
    op.run("create", status=1)
    failed = op.outcomes("Failed")
    assert sorted(failed) == ["node1", "node2"]
    assert all("set network.bridge.mode to vxlan" in message for message in failed.values())

    op.spec["network"]["bridge"] = {"mode": "vxlan"}
    op.run("create")
    assert fetched_by_name(op, "node2", "node1") == 3000000
    del op.spec["network"]["bridge"]
    assert "Nothing would change" in op.run("create", "--check")
