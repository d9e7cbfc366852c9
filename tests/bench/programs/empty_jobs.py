"""Plan and run JOBS empty jobs, twenty to a host. Print how many succeeded, and the seconds."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import kubexm as k

STEPS = 20


def main(jobs: int) -> None:
    hosts = [k.Host(f"node{number}") for number in range(jobs // STEPS)]
    ran: list[None] = []

    def declare(c: k.TaskContext[None], plan: k.FragmentBuilder) -> None:
        steps = [k.Call("nothing", lambda _: ran.append(None)) for _ in range(STEPS)]
        plan.each_host(hosts, *steps)

    pipeline = k.Pipeline("bench", k.Module("bench", k.Task("work", declare)))
    runtime = k.RuntimeBuilder(None, hosts, Path("work")).offline()
    began = time.monotonic()
    result = k.Engine().execute(runtime, pipeline.plan(runtime.task_context()))
    seconds = time.monotonic() - began
    print(len(ran) if result.status is k.Status.SUCCESS else 0, seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
