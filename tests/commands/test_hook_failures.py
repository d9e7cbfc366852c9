"""A hook stops at the first line that fails."""

import shutil
import subprocess

import pytest

import kubexm


@pytest.fixture(params=["bash", "sh"])
def run_hook(request, tmp_path):
    """Runs a hook on a host with or without bash. Gives its status and the files that it made."""
    programs, folder = tmp_path / "bin", tmp_path / "hook"
    programs.mkdir()
    for name in {"mkdir", "sh", request.param}:
        if not shutil.which(name):
            pytest.skip(f"needs {name}")
        (programs / name).symlink_to(shutil.which(name))

    def run_hook(text):
        script = kubexm.sh(kubexm._RUN_HOOK, folder=str(folder), text=text)
        command = [programs / "sh", "-ec", script]
        done = subprocess.run(command, cwd=tmp_path, env={"PATH": str(programs)})
        return done.returncode, sorted(path.name for path in folder.glob("[a-z]*"))

    return run_hook


@pytest.mark.parametrize("first", ["", "#!/bin/bash\n"])
def test_no_line_runs_after_one_that_fails(run_hook, first):
    assert run_hook(f"{first}: >before\n(exit 7)\n: >after\n") == (7, ["before"])


@pytest.mark.parametrize("line", ["false || true", "if false; then :; fi", "set +e\nfalse"])
def test_a_failure_that_the_hook_allows_for_does_not_stop_it(run_hook, line):
    assert run_hook(f"{line}\n: >after\n") == (0, ["after"])
