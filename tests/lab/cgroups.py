"""A host's own cgroup in each hierarchy, which its systemd takes for the root."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from .machine import LabError, capture, wait_until

ROOT = Path("/sys/fs/cgroup")


def paths(name: str) -> list[Path]:
    if (ROOT / "cgroup.controllers").exists():
        # In v2 a group that holds processes, as ours does, cannot pass controllers to a child.
        return [ROOT / name]
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return [
        ROOT / (controller.replace("name=", "") or "unified") / own.lstrip("/") / name
        for _, controller, own in entries
    ]


def create(group: Path) -> None:
    group.mkdir(exist_ok=True)
    for setting in ("cpuset.cpus", "cpuset.mems"):  # v1 starts them empty, and admits nobody
        if (group / setting).exists() and (group.parent / setting).exists():
            (group / setting).write_text((group.parent / setting).read_text())


def thaw(group: Path) -> None:
    """In v1 not even SIGKILL ends a frozen process, and runc freezes one while it sets limits."""
    if (group / "freezer.state").exists():
        for folder, _, _ in os.walk(group):
            with contextlib.suppress(FileNotFoundError):
                Path(folder, "freezer.state").write_text("THAWED")


def delete(group: Path) -> None:
    def gone() -> bool:
        capture("find", group, "-depth", "-type", "d", "-delete")
        return not group.exists()

    if not wait_until(gone, 30):  # busy until the last killed process has left
        raise LabError(f"{group} is still in use")
