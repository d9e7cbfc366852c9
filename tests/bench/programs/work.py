"""The small steps that every peer does: 15 files, and 15 commands with a guard each."""

from __future__ import annotations

FOLDER = "/opt/bench"
FILES = {f"{FOLDER}/file-{number}": f"setting = {number}\n" for number in range(15)}
# Each guard, and its command. That appends, so a second run shows; and it names the SSH client.
COMMANDS = {
    f"test -e {FOLDER}/ran-{number}": f'echo "${{SSH_CLIENT%% *}}" >>{FOLDER}/ran-{number}'
    for number in range(15)
}
RESET = f"rm -rf {FOLDER} /var/lib/kubexm; mkdir {FOLDER}"
LOOK = f"grep -r '' {FOLDER}; stat -c '%n %a' {FOLDER}/file-*"


def outcome(client: str) -> list[str]:
    """The sorted lines of LOOK, after a run that logged in from `client`."""
    return sorted(
        [
            *(f"{path}:{text.strip()}" for path, text in FILES.items()),
            *(f"{path} 644" for path in FILES),
            *(f"{guard.split()[-1]}:{client}" for guard in COMMANDS),
        ]
    )
