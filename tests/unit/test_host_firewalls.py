"""What firewalld and ufw are told about pods. The scripts run here, against stand-ins for those."""

from types import SimpleNamespace

import pytest

import kubexm as k
from support.operating import in_folder, put
from support.planning import write_cluster

PODS, SERVICES = "10.244.0.0/16", "10.96.0.0/16"
ROLES = {"a": "master", "w": "worker", "x": "worker"}  # at 192.0.2.1 to 192.0.2.3
UFW = """\
touch rules
case $* in
  'show added') echo 'Added user rules:'; sed 's/^/ufw /' rules ;;
  *delete*) grep -vxF "$(echo "$*" | sed 's/delete //')" rules >rest; mv rest rules ;;
  *) echo "$*" >>rules ;;
esac"""
# Each store is a folder, with a file of rules for each zone and policy, and one of a zone's ranges.
FIREWALL_CMD = """\
store=running
mkdir -p running permanent
case $* in -q*--get-* | -q*--info-* | -q*--list-*) echo 'no -q with a question' >&2; exit 2 ;; esac
case $* in *--add-rich-rule*--remove-rich-rule*) echo 'not allowed together' >&2; exit 2 ;; esac
for word; do
  value=${word#*=}
  case $word in
    --permanent) store=permanent ;;
    --zone=* | --policy=*) name=$value ;;
    --new-*) : >$store/$value ;;
    --info-*) [ -e $store/$value ] || exit 1 ;;
    --add-egress-zone=*) echo "$value" >egress-$name ;;
    --list-egress-zones) cat egress-$name || exit 1 ;;
    --list-all-zones) cat zones-$store 2>/dev/null ;;
    --reload) cp permanent/* running; echo >>reloads ;;
    --list-rich-rules) cat $store/$name ;;
    --add-rich-rule=*) echo "$value" >>$store/$name ;;
    --remove-rich-rule=*) grep -vxF "$value" $store/$name >rest; mv rest $store/$name ;;
    --get-zone-of-source=*) (cd $store; grep -lsxF "$value" *.ranges) || exit 1 ;;
    --add-source=*) echo "$value" >>$store/$name.ranges ;;
    --remove-source=*) grep -vxF "$value" $store/$name.ranges >rest; mv rest $store/$name.ranges ;;
  esac
done
exit 0"""
PROGRAMS = {"ufw": UFW, "firewall-cmd": FIREWALL_CMD, "note": 'echo "$1" >>ledger'}


def lines(path):
    return sorted(path.read_text().splitlines())


def steps_of(root, daemon, roles=ROLES):
    cluster = write_cluster(root, roles)
    install = k.Installation(k.make_model(cluster, {}))
    return k.HostFirewalls(install.model, install.ports).steps_by_daemon()[daemon], cluster


def opened(root, daemon, host="w", roles=ROLES):
    """Take the step as the engine would. Return None if it had nothing to do."""
    (step, *_), cluster = steps_of(root, daemon, roles)
    c = SimpleNamespace(host=next(each for each in cluster.hosts if each.name == host))
    (root / "ledger").touch()
    if in_folder(root, step.unless(c), **PROGRAMS).returncode == 0:
        return None
    return in_folder(root, step.script(c), **PROGRAMS)


def ufw_rules(*ports, nodes=("192.0.2.1", "192.0.2.2/31")):
    to_host = [f"any port {port} proto tcp" for port in (53, 10250, *ports)]
    rules = [f"allow from {PODS} to {to}" for to in (SERVICES, "any port 53 proto udp", *to_host)]
    routes = [f"route allow from {node} to {PODS}" for node in nodes]
    return sorted([*rules, f"route allow from {PODS}", *routes])


@pytest.mark.parametrize(("host", "ports"), [("w", []), ("a", [6443])])
def test_ufw_opens_only_the_ports_that_serve_pods(tmp_path, host, ports):
    assert opened(tmp_path, "ufw", host).returncode == 0
    assert lines(tmp_path / "rules") == ufw_rules(*ports)
    assert opened(tmp_path, "ufw", host) is None


def test_ufw_loses_only_the_rules_that_kubexm_made(tmp_path):
    theirs = ["allow 22/tcp", f"allow from {SERVICES}", f"route allow from 192.0.2.2/31 to {PODS}"]
    put(tmp_path, "rules", "".join(f"{rule}\n" for rule in [*theirs, f"allow from {PODS}"]))
    put(tmp_path, "ledger", f"ufw {PODS}\n")  # as an earlier release left it
    opened(tmp_path, "ufw")
    assert lines(tmp_path / "rules") == sorted({*theirs, *ufw_rules()})
    opened(tmp_path, "ufw", roles={"a": "master", "w": "worker"})
    opened(tmp_path, "ufw", roles={"w": "worker", "a": "master", "x": "worker", "y": "worker"})
    nodes = ("192.0.2.1", "192.0.2.2/31", "192.0.2.4")
    assert lines(tmp_path / "rules") == sorted({*theirs, *ufw_rules(nodes=nodes)})
    undo = k.Ledger((tmp_path / "ledger").read_text()).undo_script()
    assert in_folder(tmp_path, undo, systemctl=":", **PROGRAMS).returncode == 0
    assert lines(tmp_path / "rules") == sorted(theirs)


@pytest.mark.parametrize("policy", ["DROP", "ACCEPT"])
def test_ufws_rules_are_repeated_ahead_of_the_pod_networks(tmp_path, policy):
    iptables = f"""\
case $* in
  *-C*) exit 1 ;;
  *ufw-user-input) echo '-N ufw-user-input
-A ufw-user-input -p tcp --dport 25 -j REJECT --reject-with tcp-reset
-A ufw-user-input -p tcp --dport 22 -j ACCEPT' ;;
  *ufw-user-forward) ;;
  *) echo "-P $3 {policy}" ;;
esac"""
    (_, script, *_), _ = steps_of(tmp_path, "ufw")
    done = in_folder(tmp_path, script.content, iptables=iptables, **{"iptables-restore": "cat"})
    said = done.stdout.splitlines()
    assert f"-A INPUT -s {PODS} -j KUBEXM-UFW-INPUT" in said
    assert f"-A FORWARD -d {PODS} -j KUBEXM-UFW-FORWARD" in said
    rules = [line.split(" ", 2)[2] for line in said if line.startswith("-A KUBEXM-UFW-INPUT")]
    wanted = ["-p tcp --dport 25 -j DROP", "-p tcp --dport 22 -j RETURN", "-j DROP"]
    assert rules[-3:] == (wanted if policy == "DROP" else [])


def rich(source, match=""):
    return f'rule family="ipv4" source address="{source}" {match}accept'


def test_firewalld_opens_only_the_ports_that_serve_pods(tmp_path):
    put(tmp_path, "ledger", f"firewalld {PODS}\n")  # as an earlier release left it
    for store in ("running", "permanent"):
        put(tmp_path, f"{store}/trusted.ranges", f"{PODS}\n198.51.100.0/24\n")
    assert opened(tmp_path, "firewalld").returncode == 0
    ports = [(53, "tcp"), (53, "udp"), (10250, "tcp")]
    to_host = [rich(PODS, f'port port="{number}" protocol="{kind}" ') for number, kind in ports]
    to_host.append(rich(PODS, f'destination address="{SERVICES}" '))
    to_pods = [rich("192.0.2.1"), rich("192.0.2.2/31")]
    for store in ("running", "permanent"):
        assert lines(tmp_path / store / "kubexm-pods") == sorted(to_host)
        assert lines(tmp_path / store / "kubexm-to-pods") == to_pods
        assert lines(tmp_path / store / "kubexm-pods.ranges") == [PODS]
        assert lines(tmp_path / store / "trusted.ranges") == ["198.51.100.0/24"]
    assert opened(tmp_path, "firewalld") is None


def test_firewalld_follows_the_nodes_without_another_reload(tmp_path):
    opened(tmp_path, "firewalld")
    assert opened(tmp_path, "firewalld", roles={"a": "master", "w": "worker"}).returncode == 0
    for store in ("running", "permanent"):
        assert lines(tmp_path / store / "kubexm-to-pods") == [rich("192.0.2.1"), rich("192.0.2.2")]
    assert len(lines(tmp_path / "reloads")) == 1


def test_firewalld_leaves_the_pod_range_in_a_zone_that_the_site_gave_it(tmp_path):
    for store in ("running", "permanent"):
        put(tmp_path, f"{store}/site.ranges", f"{PODS}\n")
    assert opened(tmp_path, "firewalld").returncode == 0
    assert not (tmp_path / "permanent/kubexm-pods.ranges").exists()
    assert opened(tmp_path, "firewalld") is None


def test_firewalld_is_not_reloaded_over_a_rule_that_is_not_permanent(tmp_path):
    put(tmp_path, "zones-running", "  ports: 2222/tcp\n")
    done = opened(tmp_path, "firewalld")
    assert done.returncode == 1
    assert done.stderr == "a reload would drop running rules that are not permanent\n"
    assert not (tmp_path / "reloads").exists()
