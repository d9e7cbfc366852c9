"""The ways in which kubexm reaches a bastion: the .pyz, a wheel, a git URL."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import kubexm
from lab import stock

ROOT = Path(__file__).resolve().parents[2]
VERSION_LINE = f"kubexm {kubexm.__version__}\n"
CLUSTER = {
    "apiVersion": "kubexm.io/v1alpha1",
    "kind": "Cluster",
    "metadata": {"name": "demo"},
    "spec": {
        "global": {
            "user": "root",
            "privateKeyPath": "~/.ssh/id_ed25519",
            "knownHostsFile": "known_hosts",
        },
        "hosts": [
            {"name": "node1", "address": "192.0.2.11", "roles": ["control-plane", "etcd"]},
            {"name": "node2", "address": "192.0.2.12", "roles": ["worker"]},
        ],
        "kubernetes": {
            "version": "v1.34.3",
            "kubeletConfiguration": {},
            "kubeProxyConfiguration": {},
        },
        "network": {"plugin": "bridge"},
    },
}


def run(*argv: str | Path, cwd: Path) -> subprocess.CompletedProcess[str]:
    # Neither this checkout nor the repository of a calling git hook may leak in.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    return subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)


def output(*argv: str | Path, cwd: Path) -> str:
    done = run(*argv, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path: Path) -> Path:
    """A copy of the project, so that builds leave nothing in the real one."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.tar", "build", "dist")
    return Path(shutil.copytree(ROOT, tmp_path / "source", ignore=litter))


def version_after_install(requirement: str | Path, folder: Path) -> str:
    output(sys.executable, "-m", "venv", "venv", cwd=folder)
    output(folder / "venv/bin/pip", "install", requirement, cwd=folder)
    return output(folder / "venv/bin/kubexm", "--version", cwd=folder)


def test_the_archive_holds_the_module_and_a_launcher(pyz: Path) -> None:
    with zipfile.ZipFile(pyz) as archive:
        assert archive.namelist() == ["__main__.py", "kubexm.py"]
        assert archive.read("kubexm.py") == (ROOT / "kubexm.py").read_bytes()


def test_the_archive_is_a_program(pyz: Path, tmp_path: Path) -> None:
    assert re.fullmatch(r"kubexm \d+\.\d+\.\d+\n", output(pyz, "--version", cwd=tmp_path))


def test_the_archive_passes_on_the_exit_status(pyz: Path, tmp_path: Path) -> None:
    assert run(pyz, "create", "-f", "absent.json", "--dry-run", cwd=tmp_path).returncode == 2


def test_the_bytes_do_not_depend_on_the_checkout(pyz: Path, source: Path) -> None:
    module = source / "kubexm.py"
    module.write_bytes(module.read_bytes().replace(b"\n", b"\r\n"))
    module.chmod(0o600)
    os.utime(module, (1e9, 1e9))
    output("sh", "-c", 'umask 077; TZ=UTC-9 "$0" build_zipapp.py', sys.executable, cwd=source)
    assert (source / "dist/kubexm.pyz").read_bytes() == pyz.read_bytes()


@pytest.mark.lab
@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_the_bytes_do_not_depend_on_the_python(version: str, pyz: Path, tmp_path: Path) -> None:
    output(stock.python(version), ROOT / "build_zipapp.py", "-o", "again.pyz", cwd=tmp_path)
    assert (tmp_path / "again.pyz").read_bytes() == pyz.read_bytes()


@pytest.mark.lab
@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_the_archive_runs_alone(version: str, pyz: Path, tmp_path: Path) -> None:
    shutil.copy(pyz, tmp_path)
    alone = (stock.python(version), "-I", "-S", "kubexm.pyz")
    assert output(*alone, "--version", cwd=tmp_path) == VERSION_LINE
    (tmp_path / "cluster.json").write_text(json.dumps(CLUSTER))
    assert output(*alone, "create", "-f", "cluster.json", "--dry-run", cwd=tmp_path).strip()
    assert sorted(os.listdir(tmp_path)) == ["cluster.json", "kubexm.pyz"]


@pytest.mark.lab
@pytest.mark.parametrize("version", ["2.7", "3.6"])
def test_an_old_python_gets_one_clear_line(version: str, pyz: Path, tmp_path: Path) -> None:
    done = run(stock.python(version), pyz, "--version", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"kubexm needs Python 3.8 or later; this is {version}\n"


def test_pip_installs_a_wheel(source: Path, tmp_path: Path) -> None:
    output(sys.executable, "-m", "build", "--wheel", cwd=source)
    wheel = source / f"dist/kubexm-{kubexm.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if ".dist-info/" not in name] == ["kubexm.py"]
    assert version_after_install(wheel, tmp_path) == VERSION_LINE


def test_pip_installs_from_a_git_url(source: Path, tmp_path: Path) -> None:
    git = (
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    )
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        output(*git, *arguments, cwd=source)
    assert version_after_install(f"git+{source.as_uri()}", tmp_path) == VERSION_LINE
