"""The scheduler, with steps that are plain Python and hosts that are only names."""

import json
import random
import re
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

import kubexm as k

A, B, C = HOSTS = [k.Host(name) for name in "abc"]
PATIENCE = 60  # reached only by a test that is failing


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(k, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(k, "RECONNECT", k.RetryPolicy(attempts=4, delay=0))


def node(name, action=None, hosts=HOSTS, after=(), follows=(), **options):
    step = action if isinstance(action, k.Step) else k.Call(name, action or (lambda c: None))
    return k.ExecutionNode(name, step, hosts, list(after), list(follows), **options)


class Run:
    def __init__(self, *nodes, dry_run=False, listener=lambda event: None, **engine):
        self.events = []
        recorder = k.Recorder(self.events.append, listener)
        runtime = k.RuntimeBuilder(None, HOSTS, Path("unused"), recorder=recorder).offline()
        self.result = k.Engine(**engine).execute(runtime, k.ExecutionGraph("g", nodes), dry_run)
        self.started = [e.node + e.host for e in self.events if e.kind == "start"]

    def __getitem__(self, name):
        return " ".join(each.status.value for each in self.jobs(name))

    def jobs(self, name):
        return list(self.result.node_results[name].host_results.values())


def fail_on(*names, error=k.KubexmError):
    def action(c):
        if c.host.name in names:
            raise error("broken")

    return action


class Scripted(k.Step):
    """Raises each of `errors` in turn, and then succeeds."""

    def __init__(self, *errors, done=False, undo_error=None, **options):
        super().__init__("scripted", **options)
        self.errors, self.done, self.undo_error, self.calls = list(errors), done, undo_error, []

    def precheck(self, c):
        self.calls.append("precheck")
        return self.done

    def run(self, c):
        self.calls.append("run")
        if self.errors:
            raise self.errors.pop(0)

    def rollback(self, c):
        self.calls.append("rollback")
        if self.undo_error:
            raise self.undo_error

    def describe(self, c):
        return "would run"


def test_a_host_runs_ahead_of_a_slow_one():
    ahead = threading.Event()

    def slow(c):
        assert c.host is A or ahead.wait(PATIENCE)

    run = Run(node("1", slow), node("2", lambda c: ahead.set(), follows=["1"]))
    assert run.result.status is k.Status.SUCCESS


def test_a_failure_blocks_its_own_host_and_every_barrier():
    run = Run(node("1", fail_on("b")), node("2", follows=["1"]), node("3", after=["2"]), node("4"))
    assert [run[name] for name in "1234"] == [
        "Success Failed Success",
        "Success Skipped Success",
        "Skipped Skipped Skipped",
        "Success Success Success",
    ]
    assert run.jobs("3")[0].message == "1 failed on b"
    assert [each.status.value for each in run.result.node_results.values()] == [
        "Failed",
        "Skipped",
        "Skipped",
        "Success",
    ]
    assert run.result.status is k.Status.FAILED


def test_a_tolerated_barrier_waits_but_does_not_block():
    run = Run(
        node("1", fail_on("b")),
        node("2", after=["1"], tolerates=["1"]),
        node("3", after=["1"], follows=["1"], tolerates=["1"]),
        workers=1,
    )
    assert run.started[:3] == ["1a", "1b", "1c"]
    assert (run["2"], run["3"]) == ("Success Success Success", "Success Skipped Success")


def test_fail_fast_starts_nothing_more():
    run = Run(node("1", fail_on("a")), node("2", follows=["1"]), workers=1, fail_fast=True)
    assert run.started == ["1a"] and run["1"] == "Failed Skipped Skipped"
    assert run.jobs("2")[2].message == "1 failed on a"


def test_fail_fast_does_not_blame_a_step_that_was_only_waiting():
    failed = threading.Event()

    def wait(c):
        failed.wait(PATIENCE)
        raise k.NotYet("waiting")

    run = Run(
        node("1", wait, [B]),
        node("2", fail_on("a"), [A]),
        fail_fast=True,
        listener=lambda event: event.kind == "finish" and failed.set(),
    )
    assert (run["1"], run["2"]) == ("Skipped", "Failed")


def test_ignore_errors_carries_on_and_still_fails():
    run = Run(
        node("1", fail_on("b")),
        node("2", follows=["1"]),
        node("3", after=["1"]),
        ignore_errors=True,
    )
    assert run["2"] == run["3"] == "Success Success Success"
    assert run.result.status is k.Status.FAILED


def test_the_failure_of_a_critical_step_is_never_ignored():
    run = Run(
        node("1", k.Call("guard", fail_on("b"), critical=True)),
        node("2", follows=["1"]),
        node("3", follows=["2"]),
        ignore_errors=True,
    )
    assert run["2"] == run["3"] == "Success Skipped Success"


def chain(rolling, first=None):
    return node("1", first, rolling=rolling), node("2", follows=["1"], rolling=rolling)


def test_a_rolling_chain_takes_one_host_from_end_to_end():
    assert Run(*chain(k.Rolling())).started == ["1a", "2a", "1b", "2b", "1c", "2c"]


def test_a_rolling_chain_may_branch():
    rolling = k.Rolling()
    run = Run(node("1", rolling=rolling), node("2", rolling=rolling))
    assert [name[1] for name in run.started] == list("aabbcc")


@pytest.mark.parametrize("ignore_errors", [False, True])
def test_a_failed_host_keeps_its_slot(ignore_errors):
    run = Run(*chain(k.Rolling(), fail_on("a")), ignore_errors=ignore_errors)
    assert run["1"] == "Failed Skipped Skipped" and run.jobs("2")[2].message == "1 failed on a"


@pytest.mark.parametrize(("halts", "rest"), [(False, "Success Success"), (True, "Skipped Skipped")])
def test_other_slots_stay_open_unless_the_chain_halts(halts, rest):
    assert Run(*chain(k.Rolling(2, halts), fail_on("a")), workers=1)["1"] == f"Failed {rest}"


def test_a_chain_that_cannot_finish_fails_instead_of_hanging():
    rolling = k.Rolling()
    run = Run(
        node("1", rolling=rolling),
        node("2", after=["1"]),
        node("3", follows=["2"], rolling=rolling),
    )
    assert run.result.status is k.Status.FAILED and "rolling" in run.jobs("3")[0].message


@pytest.mark.parametrize(
    ("errors", "attempts", "calls", "status"),
    [
        ([], 1, "precheck run", "Success"),
        ([k.KubexmError()], 1, "precheck run rollback", "Failed"),
        ([k.KubexmError()], 2, "precheck run rollback precheck run", "Success"),
        ([k.KubexmError()] * 2, 2, "precheck run rollback precheck run rollback", "Failed"),
        ([k.Refused()], 5, "precheck run rollback", "Failed"),
        ([k.NotYet()] * 2, 1, "precheck run run run", "Success"),
        ([k.Unreachable()], 1, "precheck run precheck run", "Success"),
        ([k.Unreachable()] * 9, 1, " ".join(["precheck run"] * 4), "Failed"),
        ([SystemExit(0)], 1, "precheck run rollback", "Failed"),
    ],
)
def test_the_life_of_a_job(errors, attempts, calls, status):
    step = Scripted(*errors, retry=k.RetryPolicy(attempts, delay=0))
    assert Run(node("1", step, [A]))["1"] == status
    assert step.calls == calls.split()


def test_work_that_is_done_is_a_success_marked_skipped():
    step = Scripted(done=True)
    run = Run(node("1", step, [A]))
    assert (run["1"], run.jobs("1")[0].skipped, step.calls) == ("Success", True, ["precheck"])


@pytest.mark.parametrize("kind", [k.KubexmError, SystemExit])
def test_a_failed_rollback_does_not_hide_the_error(kind):
    run = Run(node("1", Scripted(ValueError("first"), undo_error=kind("second")), [A]))
    assert run.jobs("1")[0].message == "ValueError: first\nthe rollback failed too: second"


def test_backoff_grows_to_its_ceiling():
    policy = k.RetryPolicy(delay=1, backoff=3, max_delay=10)
    assert [policy.pause(n) for n in (1, 2, 3, 4, 5000)] == [1, 3, 9, 10, 10]


def test_a_wait_times_out_saying_what_was_missing():
    run = Run(node("1", fail_on("a", error=k.NotYet), [A], timeout=0.02))
    assert (run["1"], run.jobs("1")[0].message) == ("Failed", "timed out: broken")


def test_a_look_that_the_deadline_cut_short_is_not_the_reason():
    looks = []

    def look(c):
        looks.append(c)
        if len(looks) <= 2:  # the first attempt's precheck and run
            raise k.NotYet("the pod crashes")
        time.sleep(1)
        raise k.NotYet("the API does not answer")

    run = Run(node("1", k.WaitFor("wait", look, timeout=1), [A]))
    assert run.jobs("1")[0].message == "timed out: the pod crashes"


def test_waits_do_not_starve_the_only_worker():
    done = []
    run = Run(
        node("wait", k.WaitFor("wait", lambda c: done, timeout=PATIENCE, cost=100)),
        node("work", done.append, [A]),
        workers=1,
    )
    assert run.result.status is k.Status.SUCCESS and run.started[0] == "waita"


def test_the_longest_remaining_path_goes_first():
    run = Run(
        node("short", hosts=[A]),
        node("head", hosts=[A]),
        node("long", k.Call("long", id, cost=9), [B], after=["head"]),
        workers=1,
    )
    assert run.started == ["heada", "longb", "shorta"]


@pytest.mark.parametrize(("scope", "seen"), [("pipeline", "aaa"), ("host", "abc")])
def test_handles_carry_values_within_their_scope(scope, seen):
    handle, got = k.Handle("name", scope), {}
    give = k.Call("give", lambda c: c.host.name, gives=handle)
    Run(
        node("1", give, HOSTS if scope == "host" else [A]),
        node("2", lambda c: got.update({c.host.name: c.get(handle)}), after=["1"]),
    )
    assert got == dict(zip("abc", seen))
    assert "no earlier step" in Run(node("1", lambda c: c.get(handle))).jobs("1")[0].message


def expanding(*nodes):
    return node("1", lambda c: k.ExecutionFragment(list(nodes)), [A])


def test_a_fragment_runs_before_the_dependents_even_when_nested():
    run = Run(
        expanding(expanding(node("x", hosts=[C])), node("y", hosts=[B], after=["1"])),
        node("2", hosts=[A], follows=["1"]),
    )
    assert run.started == ["1a", "1/a/1a", "1/a/1/a/xc", "1/a/yb", "2a"]
    assert len([event for event in run.events if event.kind == "graph"][-1].detail.nodes) == 5


@pytest.mark.parametrize(
    ("inner", "statuses"),
    [
        ([], ("Success", "Success")),
        ([node("x", fail_on("b"))], ("Success", "Skipped")),
        ([node("x", after=["x"])], ("Failed", "Skipped")),
    ],
)
def test_a_fragment_that_is_empty_fails_or_is_invalid(inner, statuses):
    run = Run(expanding(*inner), node("2", hosts=[B], after=["1"]))
    assert (run["1"], run["2"]) == statuses


def test_a_dry_run_validates_and_calls_nothing():
    step = Scripted()
    assert Run(node("1", step), dry_run=True)["1"] == "Pending Pending Pending"
    assert step.calls == []
    with pytest.raises(k.GraphError):
        Run(node("1", after=["1"]), dry_run=True)


def test_a_check_runs_only_what_changes_nothing():
    step, looked = Scripted(), []
    run = Run(
        node("1", step, [A]),
        node("2", k.Call("look", looked.append, changes=False), [A]),
        node("3", k.Call("early", id, unless=fail_on("a")), [A]),
        check=True,
    )
    assert (step.calls, run.jobs("1")[0].message, len(looked)) == (["precheck"], "would run", 1)
    assert (run["3"], run.jobs("3")[0].skipped) == ("Success", False)


def test_a_check_does_not_take_a_lost_host_for_work_to_do():
    step = k.Call("look", id, unless=fail_on("a", error=k.Unreachable))
    assert Run(node("1", step, [A]), check=True)["1"] == "Failed"


def test_ctrl_c_returns_the_result_so_far():
    def interrupt(c):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert c.stopping.wait(PATIENCE)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run = Run(node("1", interrupt, [A]), node("2", hosts=[A], after=["1"]))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert run.result.interrupted and (run["1"], run["2"]) == ("Success", "Skipped")


def test_result_json():
    result = json.loads(json.dumps(Run(node("1", hosts=[A])).result.to_json()))
    common = {"status", "startTime", "endTime"}
    one = result["nodeResults"]["1"]
    job = one["hostResults"]["a"]
    assert set(result) == common | {"graphName", "nodeResults"}
    assert set(one) == common | {"nodeName", "stepName", "message", "hostResults"}
    assert set(job) == common | {"hostName", "message", "stdout", "stderr", "skipped"}
    for each in (result, one, job):
        assert each["status"] == "Success" and each["startTime"] <= each["endTime"]
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", each["endTime"])


def test_a_chain_of_ten_thousand_nodes_runs():
    run = Run(*(node(str(n), hosts=[A], follows=[str(n - 1)] if n else []) for n in range(10_000)))
    assert run.started == [f"{n}a" for n in range(10_000)]


def test_a_failure_skips_ten_thousand_nodes():
    run = Run(
        node("0", fail_on("a"), [A]),
        *(node(str(n + 1), hosts=[A], after=[str(n)]) for n in range(10_000)),
    )
    assert run.jobs("10000")[0].message == "0 failed on a"


def random_nodes(rng, action):
    nodes = []
    for number in range(rng.randint(1, 14)):
        earlier = [each.id for each in nodes]
        shared = {name: rng.randint(1, 3) for name in "xy" if rng.random() < 0.3}
        limits = k.ResourceConstraints(rng.randint(1, 3), rng.randint(0, 2), shared)
        nodes.append(
            node(
                str(number),
                action,
                rng.sample(HOSTS, rng.randint(1, 3)),
                [name for name in earlier if rng.random() < 0.1],
                [name for name in earlier if rng.random() < 0.25],
                limits=limits,
            )
        )
    return nodes


def prerequisites(nodes):
    """The jobs that each job waits for, worked out the slow and obvious way."""
    by_id = {each.id: each for each in nodes}

    def nearest(name, host):
        if host in by_id[name].hosts:
            return {(name, host.name)}
        return {job for parent in by_id[name].parents for job in nearest(parent, host)}

    return {
        (each.id, host.name): {
            (name, other.name) for name in each.dependencies for other in by_id[name].hosts
        }
        | {job for name in each.host_dependencies for job in nearest(name, host)}
        for each in nodes
        for host in each.hosts
    }


@pytest.mark.parametrize("workers", [1, 3, 16])
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed, workers):
    rng = random.Random(seed)
    nodes = random_nodes(rng, None)
    needs = prerequisites(nodes)
    broken = {job for job in needs if rng.random() < 0.08}
    for each in nodes:

        def action(c, name=each.id):
            time.sleep(0.001)
            assert (name, c.host.name) not in broken

        each.step = k.Call(each.id, action)
    limits = {each.id: each.limits for each in nodes}
    run = Run(*rng.sample(nodes, len(nodes)), workers=workers)

    running, finished = set(), set()
    for event in run.events:
        job = (event.node, event.host)
        if event.kind == "finish":
            running.discard(job)
            finished.add(job)
        elif event.kind == "start":
            assert needs[job] <= finished and job not in running | finished
            running.add(job)
            assert len(running) <= workers
            for name, host in running:
                own = limits[name]
                assert sum(other == host for _, other in running) <= own.jobs_per_host
                assert sum(other == name for other, _ in running) <= (own.hosts_at_once or 3)
                for key, cap in own.shared.items():
                    assert sum(key in limits[other].shared for other, _ in running) <= cap

    expected = {}
    for job, parents in needs.items():
        blocked = any(expected[parent] != "Success" for parent in parents)
        expected[job] = "Skipped" if blocked else "Failed" if job in broken else "Success"
    assert {
        (each.id, job.host_name): job.status.value for each in nodes for job in run.jobs(each.id)
    } == expected


@pytest.mark.parametrize("workers", [1, 16])
@pytest.mark.parametrize("seed", range(40))
def test_random_rolling_chains_finish_within_their_slots(seed, workers):
    rng = random.Random(seed)
    rolling, left = k.Rolling(rng.randint(1, 2)), Counter()

    def wait_once(c):
        if not c.memory:
            c.memory["waited"] = True
            raise k.NotYet("once")

    nodes = random_nodes(rng, wait_once)
    for each in nodes:
        each.dependencies, each.rolling = [], rolling
        left.update(host.name for host in each.hosts)
    run = Run(*nodes, workers=workers)
    assert run.result.status is k.Status.SUCCESS
    begun = set()
    for event in run.events:
        if event.kind == "start":
            begun.add(event.host)
            assert sum(left[host] > 0 for host in begun) <= rolling.slots
        left[event.host] -= event.kind == "finish"


def test_a_wait_that_is_all_but_over_does_not_hang_the_run(monkeypatch):
    monkeypatch.setattr(k, "POLL_SECONDS", 1e-6)
    step = Scripted(*(k.NotYet("again", pause=1e-4) for _ in range(5000)))
    runs = []
    thread = threading.Thread(target=lambda: runs.append(Run(node("1", step, [A]))), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert [run["1"] for run in runs] == ["Success"]


def test_a_call_that_never_returns_fails_and_frees_its_worker(monkeypatch):
    monkeypatch.setattr(k, "OVERRUN_SECONDS", 0)
    release = threading.Event()
    stuck = k.Call("stuck", lambda c: release.wait(PATIENCE), timeout=0.02, cost=9)
    try:
        run = Run(
            node("stuck", stuck, [A]),
            node("next", hosts=[A], follows=["stuck"]),
            node("other"),
            workers=1,
        )
        assert not release.is_set()
    finally:
        release.set()
    assert (run["stuck"], run["next"], run["other"]) == (
        "Failed",
        "Skipped",
        "Success Success Success",
    )
    assert run.jobs("stuck")[0].message == "timed out"
    assert run.started[0] == "stucka"


def test_a_call_that_returns_late_fails_and_is_retried_like_any_failure():
    step = k.Call("late", lambda c: time.sleep(0.05), timeout=0.01, retry=k.RetryPolicy(2, 0))
    run = Run(node("1", step, [A]))
    assert (run["1"], run.jobs("1")[0].message) == ("Failed", "timed out")
    assert [event.text for event in run.events if event.kind == "retry"] == ["timed out"]


def test_a_step_that_is_not_a_call_may_outlast_its_timeout():
    class Download(k.Step):
        def run(self, c):
            time.sleep(0.05)

    assert Run(node("1", Download("slow", timeout=0.01), [A]))["1"] == "Success"


def test_an_error_that_asks_for_a_pause_gets_it_and_holds_no_worker_meanwhile():
    asks = Scripted(k.KubexmError("busy", pause=PATIENCE), retry=k.RetryPolicy(2, 0), cost=9)
    stop = fail_on("a")
    run = Run(node("asks", asks, [A]), node("other", stop, [A]), workers=1, fail_fast=True)
    assert (run["asks"], run["other"], asks.calls.count("run")) == ("Skipped", "Failed", 1)


@pytest.mark.parametrize(
    "answer, calls, skipped", [(True, 0, True), (False, 0, False), (None, 2, False)]
)
def test_an_ensure_of_ones_own_answers_or_leaves_it_to_precheck_and_run(answer, calls, skipped):
    class Own(Scripted):
        def ensure(self, c):
            return answer

    class Further(Own):
        def run(self, c):
            super().run(c)

    for step in (Own(), Further()):
        (job,) = Run(node("1", step, [A])).jobs("1")
        assert (job.status.value, job.skipped, len(step.calls)) == ("Success", skipped, calls)


def test_calls_that_ended_in_time_succeed_though_a_listener_held_up_the_run(monkeypatch):
    monkeypatch.setattr(k, "OVERRUN_SECONDS", 0)
    pauses = [1.2]

    def listener(event):
        if event.kind == "finish" and pauses:
            time.sleep(pauses.pop())

    assert Run(node("1", timeout=1), listener=listener)["1"] == "Success Success Success"


def test_a_call_that_was_given_up_on_neither_gives_nor_rolls_back(monkeypatch):
    monkeypatch.setattr(k, "OVERRUN_SECONDS", 0)
    handle, release, threads, seen = k.Handle("value"), threading.Event(), [], []

    class Undoing(k.Call):
        def rollback(self, c):
            seen.append("rollback")

    def give(c):
        threads.append(threading.current_thread())
        return "fresh" if threads[1:] else release.wait(PATIENCE) and "stale"

    def use(c):
        release.set()
        threads[0].join(0.2)  # it goes back to the pool, so this is only time for it to act
        seen.append(c.get(handle))

    step = Undoing("give", give, gives=handle, timeout=1, retry=k.RetryPolicy(2, 0))
    assert Run(node("1", step, [A]), node("2", use, [A], after=["1"]))["2"] == "Success"
    assert seen == ["fresh"]


def test_a_step_that_another_host_blocks_is_skipped_and_fails_the_run():
    first = node("a", fail_on("b", error=k.Blocked), retry=k.RetryPolicy(3, 0))
    run = Run(first, node("b", follows=["a"]))
    assert (run["a"], run["b"]) == ("Success Skipped Success",) * 2
    assert (run.jobs("b")[1].message, run.result.status) == ("broken", k.Status.FAILED)
    assert not [event for event in run.events if event.kind == "retry"]
