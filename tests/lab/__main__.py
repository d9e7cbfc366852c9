"""Throw-away Linux hosts on a network with no way out. Usage: python3 tests/lab VERB ...

    stock             fetch the host image and the newest bundle now, not on first use
    files V DIR       lay out Kubernetes V and all that it needs as a bundle folder
    up N              boot fresh hosts node1..nodeN at 192.0.2.11 and up
    run CMD...        run CMD on the bastion, 192.0.2.1
    exec HOST CMD...  run CMD on a host, as root
    install HOST PACKAGE...  put Debian packages on a host
    stop HOST         cut a host's power; its disk stays
    start HOST [SUITE]  boot a stopped or new host; node200 and up are behind a router, and
                      the suites vm and vm-selinux give one host a kernel of its own
    wipe HOST         boot it with a fresh disk and host key
    down              remove every host

Needs root on Debian, after tests/lab/prepare. LAB names the lab, so several can run side by side.
Everything is kept in LAB_HOME (default /var/tmp/kubexm-lab): root's key is stock/key/id_ed25519,
and the hosts' keys are in labs/NAME/known_hosts.
"""

from __future__ import annotations

import inspect
import os
import shutil
import sys
from pathlib import Path
from typing import Callable

if not __package__:  # run as a folder, not with -m
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lab import Lab, LabError, missing, stock


def verbs(lab: Lab) -> dict[str, Callable[..., object]]:
    return {
        "stock": lambda: stock.bundle_folder(stock.KUBERNETES["1.34"]),
        "files": lambda version, folder: shutil.copytree(
            stock.bundle_folder(version), folder, dirs_exist_ok=True
        ),
        "up": lambda count: lab.up(int(count)),
        "run": lambda program, *rest: become(lab.command(program, *rest)),
        "exec": lambda host, program, *rest: become(lab.host_command(host, program, *rest)),
        "install": lab.install,
        "stop": lab.stop,
        "start": lab.start,
        "wipe": lab.wipe,
        "down": lab.down,
    }


def become(argv: list[str]) -> None:
    os.execvp(argv[0], argv)


def main(verb: str = "", *arguments: str) -> str | None:
    try:
        action = verbs(Lab())[verb]
        inspect.signature(action).bind(*arguments)
    except (KeyError, TypeError):
        return __doc__
    lack = missing(micromamba=verb in ("stock", "files"))
    if not lack:
        action(*arguments)
    return lack


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (LabError, ValueError) as error:
        sys.exit(f"lab: {error}")
