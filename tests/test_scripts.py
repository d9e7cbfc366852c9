"""The module's shell scripts: their golden copies, their quoting, and shellcheck's verdict."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import kubexm
from kubexm import Script, sh

GOLDEN = Path(__file__).parent / "golden"
COPIES = GOLDEN / "scripts"
HOSTILE = "a b'$(x)$leaked"
# Hosts hold these, so not even a quote or a comment may be added.
FROZEN = {"POD_OF_LOOP", "SIGNAL_POD", "SNAPSHOT_ETCD", "WITH_POD_FUNCTIONS"}
WRITTEN = ("sync-hosts", "routes", "snapshot-etcd", "renew-certificates")
UNQUOTED = {2013, 2086}  # in the frozen ones: paths and names of ours, which hold no space
EVERYWHERE = {
    2164,  # cd may fail: scripts run under `sh -e`
    *(2026, 2043, 2140, 2170, 2194),  # a placeholder is filled with one constant word here
}
WAIVED = {
    "FACT_PROBES.os": {1091},  # it reads the host's file
    **{name: {2012} for name in ("CONTROL_PLANE_LOGS", "LOGS_OF_STOPPED_PODS")},  # ls sorts by time
    "LIST_SUPPORT_FILES": {2012},  # likewise
    "RUN_WORDS": {3028},  # its placeholder, in capitals, reads as the SECONDS of bash
    **{name: {2016, 2154} for name in ("ECHO_EACH_SIZE", "RESOLVE_IN_POD")},  # for an inner shell
    # These set or read a variable for the script that they become a part of.
    **{name: {2034} for name in ("JOB_PROGRAM", "SERVICE_DIGEST", "WITH_STATE")},
    **{name: {2034} for name in ("PATCH_IF_ETCD_HAS_DATA", "REPAIR_ETCD_POD", "STOP_ETCD_POD")},
    **{name: {2154} for name in ("POD_OF_LOOP", "REMOVE_THE_FILE", "START_ECHO", "WRITE_TO_LOG")},
    **{name: {2154} for name in ("DISABLE_UNIT", "ENABLE_UNIT")},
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
assert len(SCRIPTS) == len(list(constants())), "two constants would share a golden copy"


def filled(template, value=None):
    """Each placeholder gets `value`, or else its own name in capitals."""
    names = re.findall(r"@([a-z_]+)@", template)
    return sh(template, **{name: value or name.upper() for name in names}).rstrip("\n") + "\n"


def shellcheck(paths):
    done = subprocess.run(["shellcheck", "-s", "sh", "-f", "json", *paths], capture_output=True)
    return json.loads(done.stdout)


def test_the_golden_copies_are_current(request):
    wanted = {f"{name}.sh": filled(template) for name, template in SCRIPTS.items()}
    if request.config.getoption("--update-golden"):
        COPIES.mkdir(exist_ok=True)
        for path in COPIES.iterdir():
            path.unlink()
        for name, text in wanted.items():
            (COPIES / name).write_text(text)
    found = {path.name: path.read_text() for path in COPIES.iterdir()}
    assert found == wanted, "if the change is meant: tests/run --update-golden -k golden_copies"


def test_shellcheck_passes_every_golden_script():
    written = [path for name in WRITTEN for path in GOLDEN.glob(f"*/*/etc/kubexm/{name}")]
    assert {path.name for path in written} == set(WRITTEN)
    findings = []
    for each in shellcheck([*COPIES.iterdir(), *written]):
        path = Path(each["file"])
        waived = EVERYWHERE | WAIVED.get(path.stem, set())
        if path.stem in FROZEN or path in written:
            waived |= UNQUOTED
        if each["code"] not in waived:
            findings.append(f"{path.name}:{each['line']}: SC{each['code']} {each['message']}")
    assert findings == []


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
