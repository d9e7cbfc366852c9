"""Telling a control plane that keeps crashing from one that is only starting."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import kubexm
from support.operating import in_folder, put
from support.planning import prepare, running, write_cluster

LOGS = "/var/log/pods/kube-system_{0}-a_1234/{0}/{1}.log"


def verdict(before, *later, running=False):
    """What the watch says of these listings, the first of them from before the step began."""
    listings = iter([before, *later])
    runner = SimpleNamespace(run=lambda _: next(listings), succeeds=lambda _: running)
    c = SimpleNamespace(runner=runner, memory={}, host=kubexm.Host("a"))
    try:
        for _ in range(len(later) + 1):
            kubexm.stop_when_crashing(c)
            c.memory["attempt"] = "begun"
    except kubexm.KubexmError as error:
        return str(error)
    return "starting"


@pytest.mark.parametrize(
    ("name", "before", "now", "running", "crashing"),
    [
        ("kube-scheduler", None, 1, False, False),
        ("kube-scheduler", None, 2, False, True),  # though its first two logs were never seen
        ("kube-scheduler", None, 2, True, False),
        ("kube-scheduler", None, 3, True, True),
        ("kube-apiserver", 40, 42, False, False),
        ("kube-apiserver", 40, 43, False, True),
        ("etcd", None, 2, False, False),
    ],
)
def test_starts_are_counted_from_the_beginning_of_the_step(name, before, now, running, crashing):
    earlier = "" if before is None else LOGS.format(name, before)
    assert verdict(earlier, LOGS.format(name, now), running=running) == (
        f"{name} keeps crashing" if crashing else "starting"
    )


def test_the_kubelet_is_watched_too():
    counts = [f"NRestarts={count}" for count in range(4)]
    assert verdict(*counts[:3]) == "starting"
    assert verdict(*counts) == "the kubelet keeps crashing"


MANAGER, LOST_LEASE = "kube-controller-manager", 'E0115 controllermanager.go "leaderelection lost"'


@pytest.mark.parametrize(
    ("ages", "said"),
    [
        ({}, ""),
        ({0: 9, 1: 0}, ""),  # as after a reboot
        ({6: 90, 7: 0}, f"{MANAGER} 7 {LOST_LEASE} 6\n"),
        ({9: 90, 10: 0}, f"{MANAGER} 10 {LOST_LEASE} 9\n"),
        ({6: 3600, 7: 0}, ""),  # it has run for an hour since
        ({7: 0}, ""),
    ],
)
def test_a_program_that_keeps_restarting_is_listed_with_its_last_words(tmp_path, ages, said):
    """`ages` are the seconds since each of its logs was last written."""
    for number, age in ages.items():
        lines = (f"2027-01-15T08:00:00Z stderr F {each} {number}\n" for each in ("up", LOST_LEASE))
        log = put(tmp_path, LOGS.format(MANAGER, number), "".join(lines))
        os.utime(log, (time.time() - age,) * 2)
    script = kubexm.sh(kubexm._LIST_RESTARTS, pods=kubexm.CONTROL_PLANE_PODS)
    done = in_folder(tmp_path, script, paths=["/var/log"])
    assert (done.returncode, done.stdout) == (0, said)


def explanation(folder, **listings):
    """What is said of three control planes. One whose listing is None no longer answers."""

    def runner_on(host):
        if (listing := listings.get(host.name, "")) is None:
            raise kubexm.Unreachable("no answer")
        return SimpleNamespace(attempt=lambda _: kubexm.Reply(0, listing, ""))

    cluster = write_cluster(folder)
    c = SimpleNamespace(runner_on=runner_on, cache=lambda _: kubexm.Cache())
    return kubexm.restarting_programs(prepare("create", cluster, running(cluster)).model, c)


def test_the_explanation_names_the_program_its_host_and_its_words(tmp_path):
    assert explanation(tmp_path) == ""
    assert explanation(tmp_path, b=f"{MANAGER} 7 {LOST_LEASE}\n", w="etcd 3 no member\n") == (
        f"{MANAGER} on b has restarted 7 times, after: {LOST_LEASE}"
    )


def test_a_control_plane_that_has_gone_does_not_hide_the_others_words(tmp_path):
    assert "etcd on b has restarted 3 times" in explanation(
        tmp_path, a=None, b="etcd 3 no leader\n"
    )


def failure(folder, action, explain):
    """The message of a job that fails."""
    host = kubexm.Host("w")
    runtime = replace(
        kubexm.RuntimeBuilder(None, [host], folder).offline(), explain_timeout=explain
    )
    node = kubexm.ExecutionNode("wait", kubexm.Call("wait", action), [host], [], [])
    result = kubexm.Engine().execute(runtime, kubexm.ExecutionGraph("g", [node]))
    return result.node_results["wait"].host_results["w"].message


def waits_and_then(error):
    def action(c):
        if c.memory.setdefault("looks", []):
            raise error
        c.memory["looks"].append("once")
        raise kubexm.NotYet("no range", pause=0.001)

    return action


def test_only_a_job_that_has_waited_in_vain_gets_the_explanation(tmp_path):
    def fail_at_once(c):
        raise kubexm.KubexmError("no range")

    def explain(c):
        return "it keeps restarting"

    in_vain = waits_and_then(kubexm.KubexmError("no range"))
    assert failure(tmp_path, in_vain, explain) == "no range\nit keeps restarting"
    assert failure(tmp_path, fail_at_once, explain) == "no range"
    detached = waits_and_then(kubexm.CommandError("job", kubexm.Reply(4, "", "why")))
    assert failure(tmp_path, detached, explain) == "exit status 4: why"
    assert failure(tmp_path, in_vain, lambda c: 1 / 0) == "no range"
