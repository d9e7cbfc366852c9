"""Faults at a step drawn from a command's own plan: the bastion dies, or a host loses its power."""

from __future__ import annotations

import random
import re
import subprocess
import threading
import time
from dataclasses import dataclass
from typing import Sequence

from .bastion import Operator
from .machine import LabError

LONGEST_DELAY = 6
# Steps that leave most half done are drawn more often than the many that write one file.
DELICATE = re.compile(
    r"\.(kubeadm-|apply-|update-|renew-|stop-|replace-|drain-|defragment|add-as-|promote-"
    r"|start-etcd)"
)


@dataclass(frozen=True)
class Fault:
    node: str
    host: str
    cuts_power: bool
    delay: float  # after the step began, unless it ends sooner

    def __str__(self) -> str:
        what = f"a power cut on {self.host}" if self.cuts_power else "the bastion's death"
        return f"{what}, up to {self.delay:.1f} s into {self.node} on {self.host}"


def planned_jobs(op: Operator, command: Sequence[str]) -> list[tuple[str, str]]:
    """Each node and host that has work to do. Only a check knows which; a dry run assumes."""
    if command[0] in ("backup", "etcd"):  # these have no check
        plan = op.run_json(*command, "--dry-run")
        return [(id, host) for id, node in plan["nodes"].items() for host in node["hosts"]]
    op.run(*command, "--check", status=3)
    return [
        (id, host)
        for id, node in op.result().items()
        for host, result in node["hostResults"].items()
        if not result["skipped"]
    ]


def draw(chance: random.Random, jobs: Sequence[tuple[str, str]]) -> Fault:
    weights = [10 if DELICATE.search(node) else 1 for node, _ in jobs]
    [(node, host)] = chance.choices(jobs, weights)
    cuts_power = chance.random() < 0.5 and host != "control-node"
    return Fault(node, host, cuts_power, LONGEST_DELAY * chance.random() ** 2)


def run_into(op: Operator, command: Sequence[str], fault: Fault) -> None:
    """After a power cut the host boots again, and the run ends in whichever way it can."""
    earlier = set(op.work_dir.glob("runs/*.log"))
    job = f"{re.escape(fault.node)} {fault.host}"

    def has_logged(event: str) -> bool:
        logs = set(op.work_dir.glob("runs/*.log")) - earlier
        return any(re.search(f"^\\S+ {event} {job}$", log.read_text(), re.M) for log in logs)

    with op.start(*command) as process:
        printed = _collect(process)
        try:
            while process.poll() is None and not has_logged("start"):
                time.sleep(0.02)
            if not has_logged("start"):
                raise LabError(f"the run never came to {fault.node}:\n" + "".join(printed[-40:]))
            deadline = time.monotonic() + fault.delay
            while time.monotonic() < deadline and not has_logged("finish"):
                time.sleep(0.02)
            if fault.cuts_power:
                op.reboot(fault.host)
                process.wait(timeout=900)
        finally:
            process.kill()
    print(f"kubexm {' '.join(command)}: exit {process.returncode} after {fault}", flush=True)


def _collect(process: subprocess.Popen[str]) -> list[str]:
    """A full pipe would hold the run up."""
    lines: list[str] = []
    threading.Thread(target=lines.extend, args=[process.stdout], daemon=True).start()
    return lines
