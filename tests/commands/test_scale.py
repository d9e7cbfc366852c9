"""Planning stays linear in the number of hosts. It is counted in calls, and not timed."""

import contextlib
import cProfile
import io
import json
import pstats

import pytest

import kubexm
from bench.dry_run import cluster_file

FEW = 60
OPERANDS = {
    "remove-node": ["node9"],
    "backup": ["-o", "backup.tar"],
    "support": ["-o", "support.tar.gz"],
    "restore": ["backup.tar"],
    "images load": ["images.tar"],
    "exec": ["--", "true"],
}
LIMITS = [[], ["--limit", "node9"], ["--limit", "worker"]]
CASES = [
    pytest.param(kind.name, limit, id=" ".join([kind.name, *limit]))
    for kind in kubexm.OPERATIONS
    for limit in (LIMITS if kubexm.LIMIT_FLAG in kind.arguments else LIMITS[:1])
]


def calls_of_a_dry_run(path, command, limit, hosts):
    document = cluster_file(hosts)
    document["spec"]["security"] = {"profile": "cis"}
    if command == "change-address":  # it is for a control plane that is alone
        del document["spec"]["hosts"][1:3]
    path.write_text(json.dumps(document))
    words = [*command.split(), "-f", str(path), "--dry-run", *limit, *OPERANDS.get(command, ())]
    with contextlib.redirect_stdout(io.StringIO()), cProfile.Profile() as profile:
        assert kubexm.main(words) == 0
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(("command", "limit"), CASES)
def test_each_further_host_costs_the_same(tmp_path, command, limit):
    _, one, two, three = (
        calls_of_a_dry_run(tmp_path / "c.json", command, limit, hosts)
        for hosts in (10, FEW, 2 * FEW, 3 * FEW)  # the first only fills Python's caches
    )
    # One call for each pair of hosts would make the difference 2 * FEW**2.
    assert (three - two) - (two - one) < FEW**2 / 2
