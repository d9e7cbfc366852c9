"""The small steps as one script, sent to all hosts at once: the least that SSH can cost.

Arguments: plain|careful KEY KNOWN_HOSTS ADDRESS...

The careful script does what kubexm promises: it notes each file in a ledger, syncs both, moves the
file into place, and gives each command a timeout.
"""

from __future__ import annotations

import subprocess
import sys
from shlex import quote

from . import work


def plain() -> str:
    files = [
        f"printf %s {quote(text)} | cmp -s - {path} || printf %s {quote(text)} >{path}"
        for path, text in work.FILES.items()
    ]
    commands = [f"{guard} || {command}" for guard, command in work.COMMANDS.items()]
    return "\n".join(["set -e", *files, *commands])


def careful() -> str:
    ledger, lines = "/var/lib/kubexm/ledger", ["set -e; umask 077; mkdir /var/lib/kubexm"]
    for path, text in work.FILES.items():
        lines += [
            f"if [ ! -f {path} ] || ! printf %s {quote(text)} | cmp -s - {path}; then",
            f"grep -qsxF {path} {ledger} || echo {path} >>{ledger}",
            f"printf %s {quote(text)} >{path}.new; chmod 644 {path}.new",
            f"sync {ledger} {path}.new; mv {path}.new {path}; fi",
        ]
    for guard, command in work.COMMANDS.items():
        lines.append(f"timeout 600 sh -ec {quote(f'{guard} || {command}')}")
    return "\n".join(lines)


def main(kind: str, key: str, known_hosts: str, *addresses: str) -> int:
    ssh = [
        "ssh",
        "-nF",
        "none",
        "-i",
        key,
        "-oIdentitiesOnly=yes",
        "-oBatchMode=yes",
        f"-oUserKnownHostsFile={known_hosts}",
    ]
    script = {"plain": plain, "careful": careful}[kind]()
    logins = [subprocess.Popen([*ssh, f"root@{address}", script]) for address in addresses]
    return max(abs(login.wait()) for login in logins)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
