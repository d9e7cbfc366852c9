"""-o never destroys, and what kubexm writes on this machine is as private as it needs to be."""

import contextlib
import io
import json
import os
import stat
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from test_bundle import FILES, tar_of, write_folder

import kubexm
from support.fleet import Fleet
from support.history import write_bundle
from support.planning import write_cluster

# Each command, and how to tell its product.
PRODUCTS = {
    "backup": lambda data: "backup.json" in names_in(data),
    "support": lambda data: "support/kubexm.txt" in names_in(data),
    "kubeconfig": lambda data: "clusters" in yaml.safe_load(data),
    "kubeconfig --user ann": lambda data: "clusters" in yaml.safe_load(data),
    "bundle pack folder": lambda data: "bundle.json" in names_in(data),
    "init 192.0.2.1": lambda data: yaml.safe_load(data)["kind"] == "Cluster",
}
each_command = pytest.mark.parametrize("command", PRODUCTS)


def names_in(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return tar.getnames()


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


class Hosts(Fleet):
    def answer(self, connector, script, *arguments, **options):
        if "kubeconfig user" in script:
            script = "cat /etc/kubernetes/admin.conf"
        return super().answer(connector, script, *arguments, **options)


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    """Those of a make-believe cluster of one host."""
    folder = tmp_path_factory.mktemp("made")
    fleet = one_host(folder)
    assert fleet.run("create", "--bundle", write_bundle(kubexm, folder / "b", "v1.34.3")) == 0
    return fleet.disks


def one_host(folder):
    cluster = write_cluster(folder, {"a": "master"}, **{"global": {"skipPreflight": True}})
    return Hosts(kubexm, cluster, "v1.34.3")


@pytest.fixture
def run(tmp_path, monkeypatch, capfdbinary, disks):
    """Gives a command's standard output, or its complaint."""
    monkeypatch.chdir(tmp_path)
    write_folder(Path("folder"), FILES)
    fleet = one_host(tmp_path)
    fleet.disks.update({name: dict(disk) for name, disk in disks.items()})

    def run(words, status=0):
        capfdbinary.readouterr()
        argv = words.split()
        found = kubexm.main(argv) if argv[0] in ("bundle", "init") else fleet.run(*argv)
        out, err = capfdbinary.readouterr()
        assert found == status, err.decode()
        return err.decode() if status else out

    return run


# Streams.


@each_command
def test_a_dash_is_standard_output_and_nothing_else_goes_there(run, command):
    out = run(f"{command} -o -")
    assert PRODUCTS[command](out)
    assert not Path("-").exists()
    assert b"Log: " not in out and b"export KUBECONFIG" not in out


@each_command
def test_a_named_pipe_is_written_into(run, command):
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as threads:
        holder = os.open("pipe", os.O_RDWR)  # so that the reader ends, whatever the command does
        with open("pipe", "rb") as pipe:
            reading = threads.submit(pipe.read)
            try:
                run(f"{command} -o pipe")
            finally:
                os.close(holder)
            assert PRODUCTS[command](reading.result())
    assert Path("pipe").is_fifo()


def test_a_link_to_standard_output_stays_and_the_pipe_gets_only_the_bundle(run):
    Path("stdout").symlink_to("/proc/self/fd/1")
    argv = [sys.executable, kubexm.__file__, "bundle", "pack", "folder", "-o", "stdout"]
    done = subprocess.run(argv, capture_output=True, check=True)
    run("bundle pack folder -o b.tar")
    assert done.stdout == Path("b.tar").read_bytes()
    assert b"Kubernetes v1.34.3" in done.stderr
    assert os.readlink("stdout") == "/proc/self/fd/1"


@pytest.mark.parametrize("output", ["-", "stdout"])
def test_a_file_that_the_shell_opened_for_keys_becomes_private(run, output):
    Path("stdout").symlink_to("/proc/self/fd/1")
    captured = os.dup(1)
    try:
        with umask(0o022), open("redirected", "wb") as file:
            os.dup2(file.fileno(), 1)
            run(f"backup -o {output}")
    finally:
        os.dup2(captured, 1)
        os.close(captured)
    assert PRODUCTS["backup"](Path("redirected").read_bytes())
    assert (mode_of("redirected"), Path("stdout").is_symlink()) == (0o600, True)


def test_standard_output_carries_one_thing(run):
    assert "--json needs standard output" in run("backup -o - --json", 2)


@pytest.mark.parametrize("command", ["backup", "support", "bundle pack folder"])
def test_no_archive_goes_to_a_terminal(run, monkeypatch, command):
    monkeypatch.setattr(os, "isatty", lambda descriptor: descriptor == 1)
    assert "standard output is a terminal" in run(f"{command} -o -", 2)


# Files that are there.


@each_command
def test_a_foreign_file_is_replaced_only_with_force(run, command):
    Path("out").write_text("contexts: [of another cluster]")
    assert "out exists; name another file, or add --force" in run(f"{command} -o out", 2)
    assert Path("out").read_text() == "contexts: [of another cluster]"
    run(f"{command} -o out --force")
    assert PRODUCTS[command](Path("out").read_bytes())


@pytest.mark.parametrize("command", ["bundle build -f c.json", "bundle merge base.tar part.tar"])
def test_the_other_writers_of_bundles_refuse_before_their_work(run, monkeypatch, command):
    monkeypatch.setattr(kubexm, "Web", None)
    Path("out").write_bytes(tar_of({"notes/a.txt": b"mine"}))
    assert "add --force" in run(f"{command} -o out", 2)


@pytest.mark.parametrize("second", ["backup", "support", "kubeconfig", "bundle pack folder"])
@pytest.mark.parametrize("first", ["backup", "support", "kubeconfig", "bundle pack folder"])
def test_only_a_bundle_or_a_support_archive_gives_way_and_only_to_its_like(run, first, second):
    run(f"{first} -o out")
    before, inode = Path("out").read_bytes(), os.stat("out").st_ino
    if first == second and first in ("support", "bundle pack folder"):
        run(f"{second} -o out")
        assert os.stat("out").st_ino != inode
    else:
        assert "add --force" in run(f"{second} -o out", 2)
        assert Path("out").read_bytes() == before


@each_command
def test_an_empty_file_as_mktemp_makes_needs_no_force(run, command):
    Path("out").touch()
    run(f"{command} -o out")
    assert PRODUCTS[command](Path("out").read_bytes())


@each_command
def test_a_link_stays_a_link(run, command):
    Path("real").write_text("mine")
    Path("link").symlink_to("real")
    assert "add --force" in run(f"{command} -o link", 2)
    run(f"{command} -o link --force")
    assert os.readlink("link") == "real"
    assert PRODUCTS[command](Path("real").read_bytes())


@pytest.mark.parametrize(("output", "said"), [("c.json", "the cluster file"), ("folder", "cannot")])
def test_force_replaces_neither_the_cluster_file_nor_a_folder(run, output, said):
    assert said in run(f"backup -o {output} --force", 2)
    assert json.loads(Path("c.json").read_text()) and Path("folder/amd64").is_dir()


def test_a_failed_write_leaves_the_old_file_and_no_litter(run):
    run("bundle pack folder -o out")
    before = Path("out").read_bytes(), sorted(os.listdir())
    Path("folder/amd64/images/api.tar").write_text("no image")
    run("bundle pack folder -o out", 2)
    assert (Path("out").read_bytes(), sorted(os.listdir())) == before


# Who may read it.


@pytest.mark.parametrize(("mask", "mode"), [(0o077, 0o600), (0o027, 0o640), (0o022, 0o644)])
def test_a_bundle_follows_the_umask(run, mask, mode):
    with umask(mask):
        run("bundle pack folder -o whole.tar")
        whole = kubexm.Bundle(Path("whole.tar"))
        whole.verify()
        kubexm.write_partial(Path("part.tar"), whole, whole.listing, whole)
        run("bundle merge whole.tar part.tar -o merged.tar")
    assert [mode_of(name) for name in ("whole.tar", "part.tar", "merged.tar")] == [mode] * 3


@pytest.mark.parametrize("command", ["backup", "support", "kubeconfig", "kubeconfig --user ann"])
def test_keys_and_logs_are_private_under_any_umask(run, command):
    with umask(0):
        Path("old").write_text("readable by all")
        run(f"{command} -o new")
        run(f"{command} -o old --force")
    assert (mode_of("new"), mode_of("old")) == (0o600, 0o600)


def test_git_leaves_the_work_directory_out(run, tmp_path):
    def git(*words):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        return subprocess.check_output(["git", *words], text=True, env=environment)

    Path(".kubexm/demo").mkdir(parents=True)  # as an older release left it
    run("kubeconfig")
    assert Path(".kubexm/demo/kubeconfig").is_file()
    git("init", "-q", "-b", "main")
    assert git("status", "--porcelain").splitlines() == ["?? c.json", "?? folder/"]


def test_git_is_told_nothing_about_a_folder_of_the_users_own(tmp_path):
    (tmp_path / "own").mkdir()
    for name in ("own", "new"):
        kubexm.make_work_dir(tmp_path / name)
    assert list(tmp_path.rglob(".gitignore")) == [tmp_path / "new/.gitignore"]
