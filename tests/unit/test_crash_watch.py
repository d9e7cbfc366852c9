"""Telling a control plane that keeps crashing from one that is only starting."""

from types import SimpleNamespace

import pytest

import kubexm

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
