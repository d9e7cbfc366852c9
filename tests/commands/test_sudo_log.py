"""Keys do not pass through a sudo that records what passes."""

import pytest

import kubexm as k
from support.operating import Site, in_folder, put

LISTING = """\
Matching Defaults entries for ops on a:
    env_reset, {defaults}

{more}User ops may run the following commands on a:
    (ALL) {tags}ALL
"""
# The sudoers that comes with sudo suggests these beside log_output.
FOR_COMMANDS = """\
Runas and Command-specific defaults for ops:
    Defaults!/usr/bin/sudoreplay !log_output

"""


@pytest.mark.parametrize(
    ("defaults", "more", "tags", "records"),
    [
        ("use_pty", "", "", False),
        ("logfile=/var/log/sudo.log, log_year", "", "NOPASSWD: ", False),
        ("log_input, log_output", "", "", True),
        ("log_output", FOR_COMMANDS, "", True),
        ("log_stdin", "", "", True),
        ("use_pty", "", "LOG_INPUT: ", True),
        ("use_pty", "", "NOLOG_INPUT: NOLOG_OUTPUT: ", False),
        ("!log_input, !log_output", "", "", False),
        ("log_input, log_output, !log_input", "", "", True),
        ("!log_output, log_output", "", "", True),
        # sudo lists every entry that matches, and the last one counts. This is the advised fix.
        ("log_input, log_output, !log_input, !log_output", "", "", False),
    ],
)
def test_the_probe_reads_sudos_listing(tmp_path, defaults, more, tags, records):
    put(tmp_path, "listing", LISTING.format(defaults=defaults, more=more, tags=tags))
    probe = f"SUDO_USER=ops\n{k.HOST_PROBES['sudo log']}"
    assert bool(in_folder(tmp_path, probe, sudo="cat listing").stdout.strip()) == records


def test_a_login_as_root_is_not_recorded(tmp_path):
    assert in_folder(tmp_path, k.HOST_PROBES["sudo log"], sudo="echo log_input").stdout == ""


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    site.probes["a"]["sudo log"] = "log_input"
    return site


@pytest.mark.parametrize(
    "command",
    [
        "create --bundle {0}/bundle",
        "backup -o {0}/b.tar",
        "kubeconfig",
        "support -o {0}/s.tar",
        "etcd defrag",  # it begins with a backup, as does the next
        "stop --yes",
    ],
)
def test_a_command_that_carries_keys_stops(site, command):
    said = site.refused(command.format(site.folder))
    assert "a: sudo records all input or output" in said and "sudo-log under preflight.skip" in said


def test_the_file_may_accept_it(site):
    with site.editing() as spec:
        spec["preflight"] = {"skip": ["sudo-log"]}
    site.do(f"backup -o {site.folder}/b.tar")
    assert (site.folder / "b.tar").exists()


def test_a_command_that_carries_none_goes_ahead(site):
    assert "sudo records" not in site.do("reboot --yes")
