"""The archive starts from its user's cache of bytecode, and only from a sound one."""

import marshal
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import CodeType

import pytest

import kubexm
from support.planning import write_cluster

# It tells a start that compiled the module, or else that went without.
SPY = """\
import runpy, sys
def spy(event, arguments):
    if event == "compile" and str(arguments[1]).endswith("kubexm.py"):
        print("[compiled]")
sys.addaudithook(spy)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
REAL_RUN = "create -f c.json"  # it makes its work directory, and then finds no bundle


@pytest.fixture
def start(pyz, tmp_path):
    write_cluster(tmp_path, **{"global": {"bundle": "absent.tar"}})

    def start(words="--version", archive=pyz, **variables):
        env = {"HOME": str(tmp_path), **variables}
        argv = [sys.executable, "-c", SPY, archive, *words.split()]
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == (2 if words == REAL_RUN else 0), done.stderr
        return re.sub(r"(\[compiled\]\n)+", r"\1", done.stdout)  # one for each section

    return start


@pytest.fixture
def cache(start, tmp_path):
    assert start(REAL_RUN).count("[compiled]") == 1
    [path] = (tmp_path / ".cache/kubexm").iterdir()
    return path


def test_the_sections_compile_to_the_modules_own_functions_and_lines(cache):
    def functions(*codes):
        inner = [each for code in codes for each in code.co_consts if isinstance(each, CodeType)]
        return [(each.co_name, each.co_firstlineno, each.co_flags, each.co_names) for each in inner]

    sections = marshal.loads(cache.read_bytes()[32:])
    whole = compile(Path(kubexm.__file__).read_bytes(), "kubexm.py", "exec")
    assert len(sections) > 50
    assert functions(*sections) == functions(whole)


def test_a_run_that_writes_spares_the_next_its_compiling(start, cache):
    assert cache.stat().st_mode & 0o777 == 0o600
    assert start().startswith("kubexm ")


def test_a_dry_run_and_a_python_that_keeps_no_bytecode_write_none(start, tmp_path):
    start("create -f c.json --dry-run")
    start(REAL_RUN, PYTHONDONTWRITEBYTECODE="1")
    assert not (tmp_path / ".cache").exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o620),
        pytest.param(lambda path: os.chown(path, 65534, 0), marks=pytest.mark.lab),
    ],
    ids=["cut short", "empty", "writable by others", "another's"],
)
def test_a_cache_that_is_not_sound_is_replaced(start, cache, spoil):
    spoil(cache)
    assert "[compiled]" in start(REAL_RUN)
    assert "[compiled]" not in start()


def test_a_changed_archive_runs_its_own_source(start, pyz, tmp_path):
    def write(version):
        with zipfile.ZipFile(pyz) as old, zipfile.ZipFile(tmp_path / "k.pyz", "w") as new:
            new.writestr("__main__.py", old.read("__main__.py"))
            new.writestr("kubexm.py", old.read("kubexm.py") + b"__version__ = '%s'" % version)

    write(b"7.0.0")
    start(REAL_RUN, "k.pyz")
    assert start(archive="k.pyz") == "kubexm 7.0.0\n"
    write(b"8.0.0")
    assert start(archive="k.pyz") == "[compiled]\nkubexm 8.0.0\n"


def test_a_cache_that_cannot_be_written_stops_nothing(start, tmp_path):
    start(REAL_RUN, XDG_CACHE_HOME=str(tmp_path / "c.json"))
    assert not (tmp_path / ".cache").exists()


@pytest.mark.lab
def test_root_leaves_nothing_in_the_home_of_another(start, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    os.chown(home, 65534, 65534)
    start(REAL_RUN, HOME=str(home))
    assert list(home.iterdir()) == []
