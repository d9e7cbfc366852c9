"""What `status` says of timers, backups and certificates, its metrics, and the rules on those."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import yaml

import kubexm
from support.certificates import certificate
from support.hosts import SHAPES, Site
from support.hosts_state import PKI
from support.operating import in_folder, put

RULES = Path(__file__).parents[2] / "examples/alerts.yml"
HOUR, DAY = 3600, 86400
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def timer(state="enabled", active="active", result="success", started=5):
    said = f"ActiveState={active} UnitFileState={state} Result={result}"
    return {"timers": f"kubexm-backup {said} ExecMainStartTimestampMonotonic={started}"}


def backed_up(*hours):
    return {"backed up": "\n".join(str(int(time.time()) - each * HOUR) for each in hours)}


def ending(leaf=300, ca=3000):
    def line(name, days):
        end = time.strftime("%Y%m%d%H%M%S", time.gmtime(time.time() + days * DAY + HOUR))
        return f"{PKI}/{name}.crt {''.join(certificate(name, end).splitlines()[1:-1])}"

    days = {"ca": 3650, "etcd/ca": ca, "front-proxy-client": 365, "apiserver": leaf}
    return {"certificates": "\n".join(line(*each) for each in days.items())}


@pytest.fixture
def site(tmp_path):
    site = Site.built(tmp_path, SHAPES["one, kubexm"])
    site["a"].says.update({**timer(), **backed_up(3), **ending()})
    return site


def test_a_healthy_cluster_s_upkeep_is_reported(site):
    found = site.do("status --strict").json
    assert (found["healthy"], found["problems"]) == (True, [])
    assert 3 * HOUR <= found["backupAgeSeconds"] < 4 * HOUR
    assert found["timers"] == [
        {"host": "a", "name": "kubexm-backup", "enabled": True, "lastResult": "success"}
    ]
    assert [(each["path"], each["daysLeft"]) for each in found["certificates"]] == [
        (f"{PKI}/apiserver.crt", 300),
        (f"{PKI}/etcd/ca.crt", 3000),
    ]
    text = kubexm.status_text(found)
    assert "The last good backup is 3 hours old. The CAs have 3000 days left." in text


@pytest.mark.parametrize(
    ("make", "given", "flags", "problem"),
    [
        (timer, {"state": "disabled"}, "", "a: kubexm-backup.timer is stopped or disabled"),
        (timer, {"active": "inactive"}, "", "a: kubexm-backup.timer is stopped or disabled"),
        (timer, {"result": "timeout"}, "", "a: kubexm-backup.service failed"),
        (timer, {"started": 0}, "", ""),
        (backed_up, [48], "", ""),
        (backed_up, [50], "", "the last good backup is 2 days old"),
        (backed_up, [50, 1], "", ""),
        (backed_up, [50], "--max-backup-age 3d", ""),
        (backed_up, [3], "--max-backup-age 2h", "the last good backup is 3 hours old"),
        (backed_up, [], "", ""),
        (backed_up, [], "--max-backup-age 2h", "no host knows of any backup"),
        (ending, {"leaf": 30, "ca": 90}, "", ""),
        (ending, {"leaf": 29}, "", r"apiserver.crt ends on 20.*`certs renew`"),
        (ending, {"leaf": -1}, "--warn-days 0", "apiserver.crt has expired"),
        (ending, {"ca": 89}, "", r"etcd/ca.crt ends on 20.*`certs rotate-ca`"),
        (ending, {"leaf": 7, "ca": 21}, "--warn-days 7", ""),
    ],
)
def test_what_makes_it_unhealthy(site, make, given, flags, problem):
    site["a"].says.update(make(**given) if isinstance(given, dict) else make(*given))
    problems = site.do(f"status {flags}", 1 if problem else 0).json["problems"]
    assert [bool(re.search(problem, each)) for each in problems] == [True] * bool(problem)


@pytest.mark.parametrize("cause", ["cordoned", "pending"])
def test_what_counts_only_with_strict(site, cause):
    if cause == "cordoned":
        site.world.api.nodes["w"]["cordoned"] = True
    else:
        site.edit({"kubernetes": {"maxPods": 77}})
    assert site.do("status").json["healthy"]
    assert not site.do("status --strict", 1).json["healthy"]


def test_a_node_under_pressure_is_unhealthy(site):
    site.world.api.nodes["w"]["pressures"] = ["DiskPressure"]
    nodes = site.do("status", 1).json["nodes"]
    assert [each["pressures"] for each in nodes] == [[], ["DiskPressure"], []]


def test_a_live_cluster_of_another_tool_is_not_called_down(tmp_path):
    site = Site(tmp_path, SHAPES["one, kubexm"])
    site["a"].says["other cluster"] = "name prod\nserver https://192.0.2.1:6443\nrunning kubelet"
    found = site.do("status", 1).json
    assert (found["nodes"][0]["api"], found["nodes"][0]["ready"], found["etcd"]) == (None, None, [])
    text = kubexm.status_text(found)
    assert text.startswith("demo: not on the hosts that answered") and "DOWN" not in text
    assert "a: it belongs to the cluster prod at https://192.0.2.1:6443" in text


def test_the_probe_finds_each_timer_also_by_its_record_alone(site, tmp_path):
    units = ["kubexm-renew.timer", "kubexm-renew.service", "kubexm-routes.service", "other.timer"]
    for name in units:
        put(tmp_path, f"etc/systemd/system/{name}")
    for name in site["a"].below(kubexm.DAEMONS):
        put(tmp_path, name)
    done = in_folder(
        tmp_path, kubexm.TIMERS_PROBE, paths=["/etc/systemd/system"], systemctl='echo "$3=x"'
    )
    timers = sorted(unit[:-6] for unit in site["a"].enabled if unit.endswith(".timer"))
    assert "kubexm-backup" in timers
    assert done.stdout.splitlines() == [f"{name} UnitFileState=x Result=x" for name in timers]


# Metrics.


def samples_in(text):
    rows = (line.rpartition(" ") for line in text.splitlines() if line.startswith("kubexm_"))
    return {series: int(value) for series, _, value in rows}


def promtool(*words, **options):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_metrics_have_the_status_s_values(site):
    site["a"].says.update(timer(result="exit-code"))
    site.world.api.nodes["w"].update(cordoned=True, pressures=["DiskPressure", "PIDPressure"])
    site["x"].stop("kubelet")
    samples = samples_in(site.do("status --prometheus", 1).said)
    found = {re.sub(r'kubexm_|cluster="demo",?|\{\}|"', "", k): v for k, v in samples.items()}
    expected = {
        "healthy{}": 0,
        "timer_enabled{host=a,timer=kubexm-backup}": 1,
        "timer_failed{host=a,timer=kubexm-backup}": 1,
        "node_cordoned{host=a}": 0,
        "node_cordoned{host=w}": 1,
        "node_pressures{host=w}": 2,
        "node_ready{host=x}": 0,
        "apiserver_ready{host=a}": 1,
        "apiserver_ready{host=w}": None,
        "etcd_size_bytes{host=a}": 2**20,
    }
    assert {name: found.get(name) for name in expected} == expected
    hours = {
        "status_timestamp_seconds{}": 0,
        "backup_timestamp_seconds{}": -3,
        "certificate_expiry_timestamp_seconds{host=a,kind=leaf}": 300 * 24 + 1,
        "certificate_expiry_timestamp_seconds{host=a,kind=ca}": 3000 * 24 + 1,
    }
    assert {name: round((found[name] - time.time()) / HOUR) for name in hours} == hours


@needs_promtool
def test_promtool_takes_the_metrics_whatever_a_node_is_called(site):
    status = site.do("status").json
    status["nodes"][1]["name"] = 'a "b" \\ \t\x1b\n é'
    assert promtool("check", "metrics", input=kubexm.metrics_text(status) + "\n") == ""


def test_the_file_is_for_all_to_read_and_replaces_only_metrics(site, tmp_path):
    command, path = "status --prometheus -o {here}/kubexm.prom", tmp_path / "kubexm.prom"
    assert samples_in(site.do(command).said) == {}
    assert path.stat().st_mode & 0o777 == 0o644 and path.read_text().endswith("\n")
    site["a"].says.update(backed_up(99))
    site.do(command, 1)
    assert samples_in(path.read_text())['kubexm_healthy{cluster="demo"}'] == 0
    path.write_text("notes")
    assert "--force" in site.do(command, 2).said and path.read_text() == "notes"


def test_one_format_at_a_time(site):
    assert "name one" in site.do("status --prometheus --json", 2).said
    assert "add --prometheus" in site.do("status -o {here}/metrics", 2).said


# The example rules.


def rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


def test_the_rules_name_only_metrics_that_status_prints(site):
    printed = {name.partition("{")[0] for name in samples_in(site.do("status --prometheus").said)}
    named = {name for rule in rules() for name in re.findall(r"kubexm_\w+", rule["expr"])}
    assert len(named) > 10 and named <= printed


@needs_promtool
def test_each_alert_fires_for_its_cause_and_for_no_other(site, tmp_path):
    """Each case lasts 25 hours, and changes some of a healthy cluster's real samples."""
    healthy, end = samples_in(site.do("status --prometheus").said), 25 * HOUR
    for series in healthy:
        if "_timestamp_" in series:
            healthy[series] += end - int(time.time()) + 60
    causes = {
        "": {},
        "ClusterUnhealthy": {"kubexm_healthy": 0},
        "StatusStale": {"status_timestamp": end - HOUR},
        "StatusAbsent": {"kubexm_": None},
        "BackupOld": {"backup_timestamp": end - 50 * HOUR},
        "BackupAbsent": {"backup_timestamp": None},
        "TimerDisabled": {"timer_enabled": 0},
        "TimerFailed": {"timer_failed": 1},
        "CertificateExpiring": {'"leaf"': end + 29 * DAY},
        "CAExpiring": {'"ca"': end + 89 * DAY},
        "NodeNotReady": {'node_ready.*"w"': 0},
        "NodeLeftCordoned": {'node_cordoned.*"w"': 1},
        "NodeUnderPressure": {'node_pressures.*"w"': 1},
        "ChangesPending": {"pending_changes": 2},
        "EtcdNearQuota": {"etcd_size": 81, "etcd_quota": 100},
    }
    assert [f"Kubexm{name}" for name in causes][1:] == [rule["alert"] for rule in rules()]

    def case(name, changes):
        samples = dict(healthy)
        for pattern, value in changes.items():
            samples.update({each: value for each in healthy if re.search(pattern, each)})
        series = [
            {"series": s, "values": f"{v}+0x300"} for s, v in samples.items() if v is not None
        ]
        firing = [{"labels": f'{{alertname="Kubexm{name}"}}', "value": 1}] if name else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "25h", "exp_samples": firing}
        return {"interval": "5m", "input_series": series, "promql_expr_test": [check]}

    cases = [case(*each) for each in causes.items()]
    document = {"rule_files": [str(RULES)], "evaluation_interval": "30m", "tests": cases}
    assert "14 rules found" in promtool("check", "rules", RULES)
    assert "SUCCESS" in promtool("test", "rules", put(tmp_path, "cases.json", json.dumps(document)))
