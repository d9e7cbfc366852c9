"""The proof's decisions, and the causes that it names. tests/e2e has it on real clusters."""

import os
import random
import re
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import kubexm as k
from kubexm import ApiSnapshot, Facts, Node, Pod
from support.planning import prepare, running, write_cluster

PODS = "10.244.0.0/16"
NO_PROBES = dict.fromkeys([*k.FORWARDING_PROBES, *k.FIREWALL_PROBES, "folders", "mtu"], "")


def facts(routes=(), **probes):
    return Facts(routes=routes, probes={**NO_PROBES, **probes})


def iptables(*rules):
    return facts(iptables="\n".join(["*filter", *(f"-A {rule}" for rule in rules), "COMMIT"]))


def nftables(*rules, policy="drop", table="inet site", chain="pass"):
    body = "".join(f"\t\t{rule}\n" for rule in rules)
    return facts(
        nftables=f"table {table} {{\n\tset s {{\n\t\ttype ipv4_addr\n\t}}\n\n\tchain plain {{\n\t}}"
        f"\n\n\tchain {chain} {{\n\t\ttype filter hook forward priority filter; policy {policy};\n"
        f"{body}\t}}\n}}"
    )


@pytest.mark.parametrize(
    ("host", "named"),
    [
        (iptables("FORWARD -j REJECT --reject-with icmp-host-prohibited"), "-A FORWARD -j REJECT"),
        (iptables('FORWARD -m comment --comment "no more" -j DROP'), "no more"),
        (iptables("FORWARD -j KUBE-FORWARD", "FORWARD -j LOG", "FORWARD -j DROP"), "-j DROP"),
        (iptables("FORWARD -m state --state ESTABLISHED -j ACCEPT", "FORWARD -j DROP"), "-j DROP"),
        (iptables(f"FORWARD -s {PODS} -j ACCEPT", "FORWARD -j DROP"), None),
        (iptables("FORWARD -j KUBEXM-FORWARD", "FORWARD -j DROP"), None),
        (iptables("FORWARD -i eth9 -j DROP", "INPUT -j DROP"), None),
        (nftables(), "chain pass of table inet site"),
        (nftables("ct state established,related accept"), "chain pass"),
        (nftables("reject with icmpx admin-prohibited", policy="accept"), "chain pass"),
        (nftables(f"ip saddr {PODS} accept"), None),
        (nftables("jump other"), None),
        (nftables(policy="accept"), None),
        (
            nftables(table="ip filter", chain="FORWARD"),
            None,
        ),  # a policy of iptables, which ours beats
        (nftables(table="ip filter", chain="forward"), "chain forward of table ip filter"),
    ],
)
def test_only_a_rule_that_surely_stops_pods_is_called_a_block(host, named):
    problems = [problem for problem, _ in k.forward_blocks(host, PODS)]
    assert [named in problem for problem in problems] == ([True] if named else [])


def test_rules_for_the_host_itself_are_suspected_only_when_they_matter():
    host = iptables("INPUT -p udp -j DROP", "FORWARD -i eth9 -j DROP")
    assert k.dropping_rules(host, False) == ["`iptables -t filter -A FORWARD -i eth9 -j DROP`"]
    assert len(k.dropping_rules(host, True)) == 2


def test_a_chain_is_suspected_only_if_forwarded_packets_pass_it():
    host = iptables(
        "INPUT -p tcp --dport 22 -j f2b-sshd",
        "FORWARD -j site",
        "f2b-sshd -s 192.0.2.9/32 -j REJECT",
        "site -g deeper",
        "deeper -p udp -j DROP",
    )
    assert k.dropping_rules(host, False) == ["`iptables -t filter -A deeper -p udp -j DROP`"]


@pytest.mark.parametrize(
    ("host", "said"),
    [
        (facts(["10.244.1.0/24 via 192.0.2.2 dev eth0 proto 107 "]), None),
        (facts(), "no route to the pods of b"),
        (facts(["10.244.1.0/24 via 1.1.1.1 proto 107", "blackhole 10.244.1.0/25"]), "blackhole"),
        (facts(forwarding="0", sysctls="/etc/sysctl.conf:3:x"), "is 0; remove /etc/sysctl.conf:3"),
        (facts(bridging="0"), "bridge-nf-call-iptables is 0"),
        (facts(rules="9:\tfrom 10.244.0.0/16 prohibit"), "9: from 10.244.0.0/16 prohibit"),
    ],
)
def test_the_likely_cause_comes_from_the_host(tmp_path, host, said):
    cluster = write_cluster(tmp_path)
    install, peers = prepare("create", cluster, {}), [Node("b", "192.0.2.2", "10.244.1.0/24")]
    causes = list(k.traffic_causes(install, cluster.hosts[0], host, peers))
    assert said in causes[0] if said else causes == []


class Network(k.Proof):
    """A proof among make-believe pods. `works` says whether one reaches another."""

    def __init__(self, names, works, hosts_reach):
        self.paths, self.evidence, self.ring = k.Paths(), k.Cache(), names
        self.works, self.hosts_reach, self.tries = works, hosts_reach, 0

    def _path_failure(self, c, source, target):
        self.tries += 1
        return "" if self.works(source, target) else f"{source} to {target}"

    def blamed(self):
        for step in (self.try_next_peers, self.try_other_peers):
            for name in self.ring:
                step(SimpleNamespace(host=k.Host(name), memory={"deadline": 0}))
        suspicion = lambda name: (not self.hosts_reach(name),)  # noqa: E731
        return {name for name in self.ring if self.paths.faults_of(name, suspicion)}


@pytest.mark.parametrize("seed", range(300))
def test_exactly_the_broken_nodes_are_blamed_at_a_linear_cost(seed):
    chance = random.Random(seed)
    names = [f"n{number}" for number in range(chance.randint(2, 40))]
    broken = set(chance.sample(names, chance.randint(0, len(names) - 1)))
    ways = {name: chance.choice(["in", "out", "in out"]) for name in sorted(broken)}

    def works(source, target):
        return "out" not in ways.get(source, "") and "in" not in ways.get(target, "")

    network = Network(names, works, lambda name: name not in broken)
    assert network.blamed() == broken
    assert network.tries <= (12 if broken else 2) * len(names)


def test_a_fault_between_sound_hosts_is_never_passed_over():
    names, far = list("abcdef"), set("def")
    split = Network(names, lambda one, other: (one in far) == (other in far), lambda _: True)
    assert split.blamed()
    assert Network(names, lambda *_: False, lambda _: True).blamed() == set(names)


def test_witnesses_are_few_and_start_with_coredns():
    assert k.choose_witnesses({"new"}, [*"abcd", "new"], dns={"d", "new"}) == ["d", "a"]
    assert k.choose_witnesses({"a"}, ["a"], dns={"a"}) == []


def test_coredns_on_a_broken_node_is_not_the_others_fault(tmp_path):
    dns = k.CoreDNS(k.make_model(write_cluster(tmp_path), {}))
    pods = {"1": Pod("1", "a", "kube-dns"), "2": Pod("2", "w", "kube-dns", problem="503")}
    snapshot = ApiSnapshot({name: Node(name) for name in "aw"}, pods, {"coredns": 2})
    assert (dns.problem(snapshot), dns.outage(snapshot)) == ("CoreDNS: 503", "")
    assert dns.problem(snapshot, broken={"w"}) == ""
    with pytest.raises(k.Blocked, match="only on a, w"):
        dns.problem(snapshot, broken={"a", "w"})
    assert "scaled to 0" in dns.outage(replace(snapshot, pods={}, replicas={"coredns": 0}))


def dns_pod(node, phase="Running", **metadata):
    ready = {"type": "Ready", "status": str(phase == "Running")}
    return {
        "metadata": {"name": "coredns", "labels": {"k8s-app": "kube-dns"}, **metadata},
        "spec": {"nodeName": node},
        "status": {"phase": phase, "conditions": [ready]},
    }


class TestACoreDnsPodThatIsBeingReplaced:
    """It would answer the proof in the place of the pods that have the new Corefile."""

    COMPLAINT = "CoreDNS: a replaced pod has yet to end"
    DELETED = "2026-01-01T00:00:00Z"

    @pytest.fixture
    def complaint_beside(self, tmp_path, monkeypatch):
        """What the wait for CoreDNS misses with two Ready pods and this one, or an empty text."""

        def look(pod, memory=()):
            pods = dict(enumerate(map(Pod.from_json, [dns_pod("a"), dns_pod("w"), pod])))
            nodes = {name: Node(name) for name in ("a", "w", "broken")}
            nodes["dead"] = Node("dead", problem="NodeStatusUnknown")
            snapshot = ApiSnapshot(nodes, pods, {"coredns": 2})
            monkeypatch.setattr(k.KubernetesApi, "snapshot", lambda *_: snapshot)
            dns = k.CoreDNS(k.make_model(write_cluster(tmp_path), {}))
            try:
                dns.health_step(lambda c: ["broken"]).run(SimpleNamespace(memory=dict(memory)))
            except k.NotYet as error:
                return str(error)
            return ""

        return look

    def test_it_does_not_count_for_a_new_one_that_is_not_ready(self, complaint_beside):
        assert complaint_beside(dns_pod("w", "Pending")) == self.COMPLAINT

    def test_it_is_waited_for_until_it_has_ended(self, complaint_beside):
        assert complaint_beside(dns_pod("w")) == self.COMPLAINT
        assert complaint_beside(dns_pod("w", deletionTimestamp=self.DELETED)) == self.COMPLAINT
        assert complaint_beside(dns_pod("w", "Succeeded", deletionTimestamp=self.DELETED)) == ""

    def test_one_that_a_shutdown_has_left_listed_is_not_waited_for(self, complaint_beside):
        assert complaint_beside(dns_pod("w", "Failed")) == ""

    @pytest.mark.parametrize("node", ["dead", "broken"])
    def test_nor_is_one_on_a_node_that_does_not_work(self, complaint_beside, node):
        assert complaint_beside(dns_pod(node, deletionTimestamp=self.DELETED)) == ""

    def test_one_that_is_stuck_does_not_fail_the_run(self, complaint_beside):
        stuck = dns_pod("w", deletionTimestamp=self.DELETED)
        assert complaint_beside(stuck, {"deadline": 0}) == ""

    def test_it_is_noticed_where_its_successor_is_on_a_broken_node(self, tmp_path):
        dns = k.CoreDNS(k.make_model(write_cluster(tmp_path), {}))
        listed = [dns_pod("a"), dns_pod("w"), dns_pod("a", deletionTimestamp=self.DELETED)]
        pods = dict(enumerate(map(Pod.from_json, listed)))
        snapshot = ApiSnapshot({name: Node(name) for name in "aw"}, pods, {"coredns": 2})
        assert dns.has_old_pods(snapshot, broken={"w"})


def planned(cluster, command, states, **options):
    runtime = cluster.runtime_builder().offline()
    runtime = runtime.with_config(prepare(command, cluster, states, **options))
    kind = next(each for each in k.OPERATIONS if each.name == command)
    return kind.pipeline.plan(runtime.task_context()).nodes


@pytest.mark.parametrize("command", ["create", "upgrade", "restore"])
@pytest.mark.parametrize("hooks", [[], ["true"]])
def test_the_proof_ends_a_run_unless_that_is_a_check_or_skips_it(tmp_path, command, hooks):
    cluster = write_cluster(tmp_path, system={"postInstall": hooks})

    def proof(**options):
        nodes = planned(cluster, command, running(cluster), **options)
        return [node for node in nodes if node.module == "proof"]

    assert proof()[-1].id.endswith(".record-the-proof")
    assert not any(node.step.changes for node in proof())
    assert proof(no_verify=True) == proof(check=True) == []


def test_an_upgrade_is_finished_before_the_proof_can_fail(tmp_path):
    cluster = write_cluster(tmp_path)
    nodes = {node.id: node for node in planned(cluster, "upgrade", running(cluster))}

    def ancestors(id):
        found, waiting = set(), [id]
        while waiting:
            new = set(nodes[waiting.pop()].parents) - found
            found |= new
            waiting += new
        return found

    finish = "finish-upgrade.record-the-new-version"
    assert finish in ancestors("prove-pods.look-for-changes")
    assert not any(id.startswith(("prove", "await-dns")) for id in ancestors(finish))


def is_still_marked(tmp_path, mark, passed, marked):
    """Host a, at the end of a proof."""
    proof = k.Proof(prepare("create", write_cluster(tmp_path), {}))
    proof.has_network, proof.marked = True, set(marked)
    proof.served, proof.logged = set(passed), set("abcw")
    (tmp_path / "unproved").write_text(mark)

    def run(script):
        last = str(script).splitlines()[-1]
        subprocess.run(["sh", "-c", last], env={**os.environ, "STATE": str(tmp_path)}, check=True)

    if proof.has_passed("a"):
        proof.record(SimpleNamespace(host=k.Host("a"), runner=SimpleNamespace(run=run)))
    return (tmp_path / "unproved").exists()


@pytest.mark.parametrize(
    ("mark", "passed", "marked", "stays"),
    [
        ("", "a", "", False),
        ("", "bcw", "abcw", True),  # it failed, and the run ignores errors
        ("all\n", "abcw", "", False),
        ("all\n", "ab", "abcw", False),
        ("all\n", "abc", "abc", True),  # w did not answer
    ],
)
def test_no_node_is_forgotten_before_it_is_proved(tmp_path, mark, passed, marked, stays):
    assert is_still_marked(tmp_path, mark, passed, marked) == stays


def workload(kind="DaemonSet", seen=2, **status):
    return {
        "kind": kind,
        "metadata": {"name": "kube-proxy", "namespace": "kube-system", "generation": 2},
        "spec": {"replicas": 3},
        "status": {"observedGeneration": seen, "desiredNumberScheduled": 3, **status},
    }


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        (workload(updatedNumberScheduled=3, numberAvailable=3), ""),
        (
            workload(seen=1, updatedNumberScheduled=3, numberAvailable=3),
            "the controller manager has not seen the change",
        ),
        (workload(numberAvailable=3), "0 of 3 pods are up to date"),
        (workload(updatedNumberScheduled=3, numberAvailable=2), "2 of 3 pods are available"),
        (workload("Deployment", updatedReplicas=1), "1 of 3 pods are up to date"),
        (workload("Deployment", replicas=3, updatedReplicas=3, availableReplicas=3), ""),
        (workload("Deployment", replicas=3, updatedReplicas=3), "0 of 3 pods are available"),
        (  # one of those that serve is an old pod
            workload("Deployment", replicas=4, updatedReplicas=3, availableReplicas=3),
            "2 of 3 pods are available",
        ),
        (workload("Job"), "no pod of it runs or has succeeded"),
        (workload("Job", succeeded=1), ""),
    ],
)
def test_a_rollout_is_complete_only_with_the_new_pods(item, problem):
    assert k.Rollout.from_json(item).problem == problem


def test_coredns_need_only_be_up_to_date_since_it_has_a_wait_of_its_own():
    item = workload("Deployment", replicas=3, updatedReplicas=3)
    item["metadata"]["labels"] = {"k8s-app": "kube-dns"}
    assert k.Rollout.from_json(item).problem == ""


def look_at_rollout(updated, memory, node_problem=""):
    """The notices, if the wait ends."""
    waiting = {"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    pods = [
        {
            "metadata": {"name": name, "namespace": "kube-system"},
            "spec": {"nodeName": "w"},
            "status": {"containerStatuses": [waiting]},
        }
        for name in ("unrelated", "kube-proxy-p")
    ]
    workloads = [workload(updatedNumberScheduled=updated)]
    api = SimpleNamespace(
        items=lambda *_: pods,
        snapshot=lambda c: ApiSnapshot({"w": Node("w", problem=node_problem)}),
    )
    install = SimpleNamespace(api=api, network=SimpleNamespace(daemon=()), has_network=False)
    notices = []
    c = SimpleNamespace(memory=memory, notice=notices.append, runner=None)
    assert k.is_rolled_out(install, lambda c: workloads, c)
    return notices


def test_a_rollout_fails_only_once_it_stands_still():
    with pytest.raises(k.NotYet):
        look_at_rollout(2, {"updated": 1, "deadline": 0})
    with pytest.raises(k.KubexmError, match="up to date\nkube-proxy-p on w: CrashLoopBackOff"):
        look_at_rollout(1, {"updated": 1, "deadline": 0})


def new_pod(age, ready="True", name="kube-proxy-p", **container):
    changed = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - age))
    return {
        "metadata": {"name": name},
        "spec": {"containers": [{"name": "a", "readinessProbe": {}}, {"name": "b", **container}]},
        "status": {
            "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": changed}]
        },
    }


def complaint_about(pod, memory, available=3, clock_offset=0):
    """What the wait for a rollout that has this pod still misses, or an empty text."""
    workloads = [workload(updatedNumberScheduled=3, numberAvailable=available)]
    api = SimpleNamespace(items=lambda *_: [pod], snapshot=lambda c: ApiSnapshot({}))
    c = SimpleNamespace(
        memory=memory,
        runner=None,
        facts=Facts(clock_offset=clock_offset),
        cache=lambda scope: k.Cache(),
    )
    try:
        assert k.is_rolled_out(SimpleNamespace(api=api), lambda c: workloads, c)
    except k.NotYet as error:
        return str(error)
    return ""


class TestAPodThatIsReadyBetweenTwoCrashes:
    COMPLAINT = "kube-proxy-p may still crash"

    @pytest.fixture(autouse=True)
    def a_long_window(self, monkeypatch):
        monkeypatch.setattr(k, "MIN_READY_SECONDS", 1000)  # however slowly the test runs

    @pytest.mark.parametrize("ready", ["True", "False"])  # its workload's status lags behind
    def test_it_does_not_end_the_wait(self, ready):
        assert complaint_about(new_pod(1, ready), {}) == self.COMPLAINT

    def test_its_age_is_taken_by_the_cluster_s_clock(self):
        assert complaint_about(new_pod(5001), {}, clock_offset=-5000) == self.COMPLAINT

    def test_each_crash_begins_the_time_anew(self):
        memory = {"complete since": time.monotonic() - 4000}
        assert complaint_about(new_pod(1), memory, 2) == "kube-proxy: 2 of 3 pods are available"
        assert complaint_about(new_pod(1), memory) == self.COMPLAINT

    def test_new_pods_cannot_hold_up_a_rollout_that_stays_complete(self):
        assert complaint_about(new_pod(1), {"complete since": time.monotonic() - 4000}) == ""

    def test_an_older_pod_a_probed_one_and_a_stranger_are_not_waited_for(self):
        pods = [new_pod(2000), new_pod(1, readinessProbe={}), new_pod(1, name="unrelated")]
        assert [complaint_about(pod, {}) for pod in pods] == ["", "", ""]


def test_a_rollout_that_a_dead_node_stalls_is_reported_and_not_waited_for():
    assert look_at_rollout(1, {}, "NodeStatusUnknown") == [
        "not waiting, with w not Ready, for kube-proxy: 1 of 3 pods are up to date"
    ]
    with pytest.raises(k.NotYet):
        look_at_rollout(1, {}, "KubeletNotReady NetworkPluginNotReady")


@pytest.mark.parametrize("command", ["create", "upgrade", "restore"])
def test_the_proof_waits_for_rollouts_and_runs_even_if_they_fail(tmp_path, command):
    cluster = write_cluster(tmp_path)
    nodes = {node.id: node for node in planned(cluster, command, running(cluster))}
    look = nodes["prove-pods.look-for-changes"]
    last = nodes["wait-for-rollouts.wait-for-coredns-s-old-pods-to-end"]
    assert "wait-for-rollouts.wait-for-the-system-pods-to-roll-out" in last.host_dependencies
    assert last.id in look.tolerates


@pytest.mark.parametrize(
    ("resolving", "node", "outcome"),
    [("", "a", k.KubexmError), ("", "w", k.Blocked), ("b", "w", k.KubexmError)],
)
def test_dns_that_fails_for_all_is_the_fault_of_coredns_s_node(tmp_path, resolving, node, outcome):
    proof = k.Proof(prepare("create", write_cluster(tmp_path), {}))
    snapshot = ApiSnapshot({}, {"1": Pod("1", "a", "kube-dns")}, {"coredns": 1})
    proof.api, proof._service_causes = SimpleNamespace(snapshot=lambda c: snapshot), lambda c: []
    proof.listeners, proof.resolving = dict.fromkeys("abw"), set(resolving)
    silent = SimpleNamespace(attempt=lambda _: SimpleNamespace(stdout=""))
    c = SimpleNamespace(host=k.Host(node), runner=silent, memory={"deadline": 0}, notice=print)
    with pytest.raises(outcome) as raised:
        proof.check_service(c)
    assert raised.type is outcome


def test_status_tells_proved_failed_and_untested_nodes_apart():
    jobs = {
        "a": k.HostResult(k.Status.SUCCESS, host_name="a"),
        "b": k.HostResult(k.Status.FAILED, host_name="b", message="no pod starts"),
        "c": k.HostResult(k.Status.SKIPPED, host_name="c", message="no other node works"),
    }
    status = {"healthy": True, "problems": [], "nodes": [{"name": name} for name in "abcd"]}
    k.add_proof(status, k.GraphResult(node_results={"x": k.NodeResult(host_results=jobs)}))
    assert [node["proved"] for node in status["nodes"]] == [True, False, None, None]
    assert status["problems"] == ["b: no pod starts", "c was not proved: no other node works"]
    assert not status["healthy"]


SERVICE, POD_OF_W = "10.96.0.77", "10.244.3.5"


def served(tmp_path, searched=SERVICE, is_reached=True, broken="", memory=None):
    """Check the Service on w, whose pod gets `searched` for its name without the final dot.

    Return the scripts that the primary control plane ran.
    """
    proof = k.Proof(prepare("create", write_cluster(tmp_path), {}))
    snapshot = ApiSnapshot({}, {"1": Pod("1", "b", "kube-dns")}, {"coredns": 1})
    proof.api, proof._causes = SimpleNamespace(snapshot=lambda c: snapshot), lambda *_: ["a rule"]
    proof.service_address, proof.broken = SERVICE, set(broken)
    proof.listeners, proof.hosts = {"w": k.Listener(POD_OF_W, 1500)}, {"w": k.Host("w")}
    name, on_primary = proof.objects.dns_name, []

    def getent(script):
        address = SERVICE if script.endswith(f"{name}.") else searched
        found = name if address == SERVICE else f"{name}.corp.example"
        return k.Reply(0, f"{address} STREAM {found}\n{address} DGRAM\n" if address else "", "")

    def from_primary(script):
        on_primary.append(script)
        return "" if is_reached else "1\n"

    runners = {
        "w": SimpleNamespace(attempt=getent, run=lambda _: ""),
        "a": SimpleNamespace(run=from_primary),
    }
    c = SimpleNamespace(host=k.Host("w"), runner=runners["w"], runner_on=lambda h: runners[h.name])
    c.memory = {"deadline": 0} if memory is None else memory
    try:
        proof.check_service(c)
    except k.KubexmError:
        assert proof.served == set()
        raise
    assert proof.served == {"w"}
    return on_primary


def test_a_wildcard_in_a_search_domain_is_named(tmp_path):
    with pytest.raises(k.KubexmError, match=r"wildcard in corp\.example .* 203\.0\.113\.9\nTake"):
        served(tmp_path, searched="203.0.113.9")


def test_a_search_domain_that_only_fails_to_answer_is_no_wildcard(tmp_path):
    assert served(tmp_path, searched="")


def test_the_control_plane_calls_each_pod_from_its_host(tmp_path):
    (script,) = served(tmp_path)
    assert f" {POD_OF_W} {k.PROOF_PORT} " in script and "in_pod" not in script
    with pytest.raises(k.NotYet):
        served(tmp_path, is_reached=False, memory={})
    with pytest.raises(k.KubexmError, match=r"a cannot reach its pod, so webhooks .*\na rule"):
        served(tmp_path, is_reached=False)


def test_a_broken_control_plane_is_not_the_other_nodes_fault(tmp_path):
    assert served(tmp_path, is_reached=False, broken="a") == []


@pytest.mark.parametrize(
    ("nodes", "has_policies", "kinds"),
    [
        ("ab", True, ["Service", *2 * ["NetworkPolicy"], "Pod", "Pod"]),
        ("a", True, ["Service", *2 * ["NetworkPolicy"], "Pod", "Pod"]),  # one to be denied
        ("a", False, ["Service", "Pod"]),  # the API server may refuse a policy
    ],
)
def test_the_proof_makes_a_policy_only_where_one_is_enforced(tmp_path, nodes, has_policies, kinds):
    objects = k.ProofObjects(k.make_model(write_cluster(tmp_path), {}))
    items = objects.owned("uid", nodes, True, has_policies)["items"]
    assert [item["kind"] for item in items] == kinds
    assert len({(item["kind"], item["metadata"]["name"]) for item in items}) == len(items)
    if has_policies:
        assert items[1]["spec"]["ingress"] == [{"ports": [{"port": k.PROOF_PORT}]}]


def test_a_network_s_pod_that_is_not_ready_is_a_cause_on_its_node(tmp_path, monkeypatch):
    proof = k.Proof(prepare("create", write_cluster(tmp_path), {}))
    pods = {"a": k.Pod("calico-node-a"), "w": k.Pod("calico-node-w", problem="CrashLoopBackOff")}
    monkeypatch.setattr(k, "network_pods", lambda install, runner: pods)
    monkeypatch.setattr(k, "traffic_causes", lambda *given: [])
    proof.api = SimpleNamespace(snapshot=lambda c: ApiSnapshot({}))
    proof.hosts, proof._facts = {name: k.Host(name) for name in pods}, lambda c, name: None
    c = SimpleNamespace(runner_on=lambda host: None)
    assert proof._causes(c, "a") == []
    [cause] = proof._causes(c, "w")
    assert cause == "the network's pod calico-node-w is not Ready: CrashLoopBackOff"


def denied(tmp_path, open_ports, nodes="abw", broken="", memory=None, snapshot=None):
    """Check the denial on w, whose pod answers on `open_ports`. Return who called it."""
    proof = k.Proof(prepare("create", write_cluster(tmp_path), {}))
    proof.api = SimpleNamespace(snapshot=lambda c: snapshot or ApiSnapshot({}))
    proof.hosts, proof.ring = {name: k.Host(name) for name in nodes}, list(nodes)
    proof.listeners, proof.broken = {"w": k.Listener(POD_OF_W, 1500)}, set(broken)
    callers = set()

    def runner_on(host):
        def attempt(script):
            pod = re.search(rf"{proof.objects.name}([-.]\w+)", script)[1]
            callers.add((host.name, pod))
            is_open = any(f" {POD_OF_W} {port} " in script for port in open_ports)
            return k.Reply(0, "" if is_open else "1\n", "")

        return SimpleNamespace(attempt=attempt)

    c = SimpleNamespace(host=k.Host("w"), runner_on=runner_on, notice=print)
    c.memory = {"deadline": 0} if memory is None else memory
    proof._check_denial(c)
    return callers


def test_a_denied_connection_is_tried_from_a_pod_that_works(tmp_path):
    assert denied(tmp_path, [k.PROOF_PORT]) == {("a", "-a")}
    assert denied(tmp_path, [k.PROOF_PORT], broken="a") == {("b", "-b")}
    assert denied(tmp_path, [k.PROOF_PORT], nodes="w") == {("w", ".second")}
    with pytest.raises(k.Blocked, match="no other node works"):
        denied(tmp_path, [k.PROOF_PORT], broken="ab")


def test_a_connection_that_should_be_denied_fails_the_proof_after_a_wait(tmp_path):
    both = [k.PROOF_PORT, k.DENIED_PORT]
    with pytest.raises(k.NotYet):
        denied(tmp_path, both, memory={})
    with pytest.raises(k.KubexmError, match=r"NetworkPolicy denies\n.*set network.policy to none"):
        denied(tmp_path, both)
    enforcing = ApiSnapshot({}, markers={"network-policy": "enforce"})
    with pytest.raises(k.KubexmError, match="NetworkPolicy denies\nkube-router: no pod yet"):
        denied(tmp_path, both, snapshot=enforcing)


def test_a_pod_that_answers_nobody_proves_no_denial(tmp_path):
    with pytest.raises(k.KubexmError, match="no connection that a NetworkPolicy allows"):
        denied(tmp_path, [])
