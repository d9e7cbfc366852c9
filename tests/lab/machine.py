"""The machine that carries the lab: what it must offer, and running things on it."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any, Callable, Union

HOME = Path(os.environ.get("LAB_HOME", "/var/tmp/kubexm-lab")).resolve()

Word = Union[str, Path]


class LabError(Exception):
    """The lab could not do what was asked."""


def missing(micromamba: bool = True) -> str | None:
    """Say what this machine lacks for the lab, if anything."""
    lacks = []
    if os.geteuid() != 0:
        lacks.append("root (its hosts live in namespaces)")
    if micromamba and not shutil.which("micromamba"):
        lacks.append("micromamba on PATH (it fetches Kubernetes from conda-forge)")
    return "the lab needs " + " and ".join(lacks) if lacks else None


def capture(*argv: Word, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, keeping its output as text."""
    defaults: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    if "input" not in options:
        defaults["stdin"] = subprocess.DEVNULL
    if options.pop("capture_output", None) is False:
        del defaults["stdout"], defaults["stderr"]
    return subprocess.run([str(word) for word in argv], **{**defaults, **options})


def checked(done: subprocess.CompletedProcess[str]) -> str:
    """The output of a program that had to succeed."""
    if done.returncode:
        command = " ".join(done.args)
        raise LabError(f"exit {done.returncode} from: {command}\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def call(*argv: Word, **options: Any) -> str:
    return checked(capture(*argv, **options))


def remove(folder: Path) -> None:
    """Delete a tree without following a mount that something left inside it."""
    call("rm", "-rf", "--one-file-system", folder)


def wait_until(condition: Callable[[], bool], seconds: float, pause: float = 0.1) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True
