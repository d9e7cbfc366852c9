"""Folders that are filled once and kept between runs."""

from __future__ import annotations

import fcntl
import sys
from pathlib import Path
from typing import Callable

from .machine import HOME, remove

STOCK = HOME / "stock"


def stocked(name: str, fill: Callable[[Path], object]) -> Path:
    """The folder `name`, after `fill` has once run to its end on it.

    A marker says so, not a rename: conda environments cannot be moved. What an interrupted run
    left behind has no marker and is thrown away. The lock lets several labs share one stock.
    """
    folder, marker = STOCK / name, STOCK / f"{name}.ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(STOCK / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker.exists() and folder.exists()):
            print(f"lab: stocking {name}", file=sys.stderr, flush=True)
            marker.unlink(missing_ok=True)
            remove(folder)
            folder.mkdir()
            fill(folder)
            marker.touch()
    return folder
