"""The module's shell scripts: their quoting, and shellcheck's verdict."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from test_snapshots import SNAPSHOTS, WRITTEN_SCRIPTS

import kubexm
from kubexm import Script, sh
from support.planning import prepare, running, write_cluster

KUBE_VIP = {"internalLoadbalancer": "kube-vip", "address": "192.0.2.10"}
HOSTILE = "a b'$(x)$leaked"
# These leave paths and names of ours unquoted, which hold no space.
WITH_PLAIN_WORDS = {
    "EACH_DROPPED_SYSCTL",
    "IMPORT_IMAGES",
    "IN_NAMESPACE",
    "LABEL_FOR_SELINUX",
    "LIST_DAEMONS",
    "OPEN_IN_FIREWALLD",
    "OPEN_IN_UFW",
    "REPEAT_UFW",
    "SET_QUOTA",
    "FENCE_MEMBER",
    "ERASE_SNAPSHOTS",
    "MAKE_BACKUP",
    "MEND_KUBECONFIGS",
    "POINT_CONTROLLER_MANAGER",
    "POD_OF_LOOP",
    "SIGNAL_POD",
    "SNAPSHOT_ETCD",
    "WITH_POD_FUNCTIONS",
}
# These use the $record and $before of WITH_RECORD, and are also checked as wholes.
OF_A_RECORD = {
    "AWAIT_CHANGED_PODS",
    "BEGIN_CHANGE",
    "FORGET_DAEMON",
    "FORGET_OTHER_POLICIES",
    "RECORD_DAEMON",
    "REMOVE_DROPPED_FILES",
    "TAKE_BACK",
}
WITH_PLAIN_WORDS |= OF_A_RECORD
UNQUOTED = {2013, 2086}
EVERYWHERE = {
    2164,  # cd may fail: scripts run under `sh -e`
    *(2026, 2043, 2140, 2170, 2194),  # a placeholder is filled with one constant word here
}
WAIVED = {
    "FACT_PROBES.os": {1091},  # it reads the host's file
    **{name: {2012} for name in ("CONTROL_PLANE_LOGS", "LOGS_OF_STOPPED_PODS")},  # ls sorts by time
    **{name: {2012} for name in ("LIST_RESTARTS", "LIST_SUPPORT_FILES")},  # likewise
    "RUN_WORDS": {3028},  # its placeholder, in capitals, reads as the SECONDS of bash
    **{name: {2016, 2154} for name in ("ECHO_EACH_SIZE", "RESOLVE_IN_POD")},  # for an inner shell
    # These set or read a variable for the script that they become a part of.
    **{name: {2034} for name in ("JOB_PROGRAM", "SERVICE_DIGEST", "WITH_STATE")},
    **{name: {2034} for name in ("PATCH_IF_ETCD_HAS_DATA", "REPAIR_ETCD_POD", "STOP_ETCD_POD")},
    **{name: {2154} for name in ("POD_OF_LOOP", "START_ECHO", "WRITE_TO_LOG")},
    **{name: {2154} for name in ("DISABLE_UNIT", "ENABLE_UNIT", "URL_OF_LOOP")},
    **{name: {2154} for name in ("FORGET_RESET", "RESET_SYSCTL")},
    "SET_QUOTA": {2154},  # its placeholder, in capitals, reads as a part of a variable's name
    "UNDO.ufw-rule": {2086},  # a rule is several words
    "BEGIN_CHANGE": {2015},  # `A && B || continue` is meant
    **{name: {2157} for name in ("LACKS_ZONE", "RECORD_DAEMON")},  # its placeholder may be empty
    "MAKE_CAS": {2157},  # likewise
    "MAKE_BACKUP": {2012},  # ls lists names that the script itself has made
    "SEND_BY_COMMAND": {2154},  # $name is that of MAKE_BACKUP
    # The units' names are plain, and echo is to join systemd's lines into one.
    **{name: {2012, 2046} for name in ("TIMERS_PROBE", "STATUS_PROBES.timers")},
    "REMOVE_DROPPED_FILES": {2044},  # paths of ours, which hold no space
    "TAKE_BACK": {2030, 2031},  # the restart alone is to see another $before
    "WITH_RECORD": {2034},
    "END_POD": {2034},
    "END_CONTAINERS": {2016, 2154},  # it has code for an inner shell too
    "FENCE_MEMBER": {2016, 2034},  # and backticks in its message
}


def constants():
    for name, value in vars(kubexm).items():
        if isinstance(value, Script) and value:
            yield name.lstrip("_"), value
        elif isinstance(value, dict) and not name.startswith("__"):
            for key, each in value.items():
                if isinstance(each, Script):
                    yield f"{name.lstrip('_')}.{key}", each


SCRIPTS = dict(constants())
assert len(SCRIPTS) == len(list(constants())), "two constants would share a name"


def filled(template, value=None):
    """Each placeholder gets `value`, or else its own name in capitals."""
    names = re.findall(r"@([a-z_]+)@", template)
    return sh(template, **{name: value or name.upper() for name in names}).rstrip("\n") + "\n"


def shellcheck(paths):
    done = subprocess.run(["shellcheck", "-s", "sh", "-f", "json", *paths], capture_output=True)
    return json.loads(done.stdout)


def findings_in(scripts, folder, waived):
    for name, text in scripts.items():
        (folder / f"{name}.sh").write_text(text)
    return [
        f"{name}:{each['line']}: SC{each['code']} {each['message']}"
        for each in shellcheck(folder.iterdir())
        if each["code"] not in EVERYWHERE | waived(name := Path(each["file"]).stem)
    ]


def test_shellcheck_passes_every_constant(tmp_path):
    def waived(name):
        unquoted = UNQUOTED if name in WITH_PLAIN_WORDS else set()
        return WAIVED.get(name, set()) | unquoted | ({2154} if name in OF_A_RECORD else set())

    scripts = {name: filled(template) for name, template in SCRIPTS.items()}
    assert len(scripts) > 200 and findings_in(scripts, tmp_path, waived) == []


def test_no_waiver_outlives_its_script():
    assert {*WAIVED, *WITH_PLAIN_WORDS} - set(SCRIPTS) == set()


@pytest.mark.parametrize(
    "spec",
    [{}, {"etcd": {"type": "kubeadm"}, "controlPlaneEndpoint": KUBE_VIP}],
    ids=["usual", "stacked"],
)
def test_shellcheck_passes_the_whole_scripts_of_every_daemon(tmp_path, spec):
    """Here each variable must be set, which the parts cannot show."""
    cluster = write_cluster(tmp_path, **spec)
    install = prepare("create", cluster, running(cluster))
    scripts = {"migration": kubexm.migration_script(install.etcd)}
    for host in cluster.hosts[-2:]:
        for daemon in (each for part in install.components for each in part.daemons(host)):
            change = kubexm.with_record(daemon, daemon.generate, daemon.restart, daemon.health)
            scripts[f"{daemon.name} {host.name} change"] = change
            for make in (kubexm.begin_script, kubexm.record_script, kubexm.take_back_script):
                if kubexm.paths_of(daemon):
                    scripts[f"{daemon.name} {host.name} {make.__name__}"] = make(daemon)
    assert {"containerd", "kubelet", "etcd", "control-plane"} < {n.split()[0] for n in scripts}
    # Few scripts use all of the functions and variables that each is given.
    waived = {2034, 2317, *UNQUOTED}.union(*(WAIVED.get(name, ()) for name in OF_A_RECORD))
    (tmp_path / "scripts").mkdir()
    whole = {name: f"STATE=/state\n{script}\n" for name, script in scripts.items()}
    assert findings_in(whole, tmp_path / "scripts", lambda _: waived) == []


def test_shellcheck_passes_every_script_that_hosts_keep(tmp_path):
    """test_snapshots.py holds that the snapshots are current."""
    kept = {}
    for path in SNAPSHOTS.iterdir():
        for number, part in enumerate(re.split(r"^==> ", path.read_text(), flags=re.M)):
            if found := re.match(rf"/etc/kubexm/({'|'.join(WRITTEN_SCRIPTS)}) .*\n", part):
                text = part[found.end() :].replace("(no newline at the end)", "")
                kept[f"{found[1]} {path.stem} {number}"] = text
    assert {name.split()[0] for name in kept} == set(WRITTEN_SCRIPTS)

    def waived(name):
        # The fence has backticks in its message, and calls only one of the functions for pods.
        own = {"fence-member": {2016, 2317}, "make-backup": WAIVED["MAKE_BACKUP"]}
        return UNQUOTED | own.get(name.split()[0], set())

    assert findings_in(kept, tmp_path, waived) == []


def leaks(templates, folder):
    """Those in which a hostile value is expanded, or upsets the syntax."""
    for name, template in templates.items():
        (folder / f"{name}.sh").write_text(filled(template, HOSTILE))
    found = shellcheck(folder.iterdir())
    unparsed = (1009, 1072, 1073)
    return {
        Path(each["file"]).stem
        for each in found
        if each["code"] in unparsed or (each["code"] == 2154 and "leaked" in each["message"])
    }


def test_no_placeholder_stands_inside_quotes(tmp_path):
    assert leaks(SCRIPTS, tmp_path) == set()


def test_one_that_does_is_noticed(tmp_path):
    templates = {"double": 'echo "is @x@"', "single": "echo 'is @x@'", "none": 'echo "$(cat @x@)"'}
    assert leaks(templates, tmp_path) == {"double", "single"}


@pytest.mark.parametrize("text", ["", "a b", "it's", '"$(exit 9)"', "@other@", "\\n\n*", "-n"])
def test_text_stays_one_word_and_a_list_several(text):
    template = Script("printf '<%s>' @one@ @several@ @other@ ${x:-%s}")
    script = sh(template, one=text, several=[text, text], other=7)
    printed = subprocess.check_output(["sh", "-c", script], text=True)
    assert printed == f"<{text}>" * 3 + "<7><%s>"


def test_only_a_script_goes_in_as_code():
    code, template = Script("a; b"), Script("@x@")
    assert sh(template, x=code) == "a; b"
    assert sh(template, x=str(code)) == sh(template, x=f"{code}") == "'a; b'"
    assert kubexm.print_script(code) == "printf %s 'a; b'"
