"""What per-host edges gain over a barrier after every step, when one link is slow.

The work has the shape of a create. Each of five hosts gets 8 MB and thirty small steps. The first
then runs init (a 4 s sleep), and the others join it (1 s). The last host's link carries
16 Mbit/s, so its upload takes about as long as the init.

Edges can hide the shorter of those two behind the longer, and no more: were the slow link the
first host's own, they would gain nothing. The runs on even links show how much is not due to the
link.
"""

from __future__ import annotations

import hashlib
import os
from functools import partial
from typing import Iterator

from lab.hosts import BASTION
from lab.machine import call, remove

from .measure import Bench, Row, expect, program, ratio
from .programs import work

SIZE = 8_000_000
RATE = "16mbit"


def compare(bench: Bench) -> Iterator[Row]:
    lab, hosts, payload = bench.lab, bench.boot(5), os.urandom(SIZE)
    (bench.folder / "payload").write_bytes(payload)
    digest = hashlib.sha256(payload).hexdigest()

    def run(order: str, link: str) -> dict[str, float]:
        remove(bench.folder / "work")
        for host in hosts:
            lab.sh(host, work.RESET)
        shaping = ["tbf", "rate", RATE, "burst", "64k", "latency", "200ms"]
        if link == "slow":  # the bridge's port has the host's name
            call(*lab.command("tc", "qdisc", "add", "dev", hosts[-1], "root", *shaping))
        seconds = bench.timed_in_lab(
            *program("staged"), lab.key, lab.known_hosts, *map(lab.address, hosts), f"--{order}"
        ).seconds
        if link == "slow":
            call(*lab.command("tc", "qdisc", "del", "dev", hosts[-1], "root"))
        for host in hosts:
            found = lab.sh(host, f"cd {work.FOLDER}; sha256sum <payload; cat role; rm payload role")
            expect(
                host, found.split(), [digest, "-", "initialized" if host == hosts[0] else "joined"]
            )
            expect(host, sorted(lab.sh(host, work.LOOK).splitlines()), work.outcome(BASTION))
        return {f"{order}, {link}": seconds}

    times = bench.take_turns(
        *(partial(run, order, link) for link in ("slow", "even") for order in ("edges", "barriers"))
    )
    for link, words in (("slow", f"1 of {len(hosts)} links at {RATE}"), ("even", "even links")):
        edges, barriers = times[f"edges, {link}"], times[f"barriers, {link}"]
        yield Row(f"barriers, {words}", barriers)
        yield Row(f"per-host edges, {words}", edges, f"{ratio(edges, barriers):.2f} x barriers")
