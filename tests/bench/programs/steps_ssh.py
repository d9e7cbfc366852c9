"""The small steps as one script, sent to all hosts at once: the least that SSH can cost.

Arguments: KEY KNOWN_HOSTS ADDRESS...
"""

from __future__ import annotations

import subprocess
import sys
from shlex import quote

from . import work


def script() -> str:
    files = [
        f"printf %s {quote(text)} | cmp -s - {path} || printf %s {quote(text)} >{path}"
        for path, text in work.FILES.items()
    ]
    commands = [f"{guard} || {command}" for guard, command in work.COMMANDS.items()]
    return "\n".join(["set -e", *files, *commands])


def main(key: str, known_hosts: str, *addresses: str) -> int:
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
    logins = [subprocess.Popen([*ssh, f"root@{address}", script()]) for address in addresses]
    return max(abs(login.wait()) for login in logins)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
