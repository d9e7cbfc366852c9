"""The scheduler alone: chains of empty steps, on hosts that are never contacted."""

from __future__ import annotations

import statistics
from functools import partial
from typing import Iterator

from .measure import Bench, Row, expect, program, ratio

FEW, MANY = 20_000, 200_000


def compare(bench: Bench) -> Iterator[Row]:
    def run(jobs: int) -> dict[str, float]:
        succeeded, seconds = bench.timed(*program("empty_jobs"), str(jobs)).output.split()
        expect("jobs that ran and succeeded", int(succeeded), jobs)
        return {str(jobs): float(seconds)}

    times = bench.take_turns(partial(run, FEW), partial(run, MANY))
    few, many = times[str(FEW)], times[str(MANY)]
    growth = f"; {ratio(many, few):.1f} x for {MANY // FEW} x the jobs"
    for jobs, samples, more in ((FEW, few, ""), (MANY, many, growth)):
        yield Row(
            f"{jobs:,} empty jobs",
            samples,
            f"{jobs / statistics.median(samples):,.0f} a second{more}",
        )
