"""The command line, as far as it goes without a host."""

from __future__ import annotations

import ast
import io
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from test_bundle import FILES, write_folder

import kubexm
from support.history import History

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted([*ROOT.glob("examples/*.json"), *ROOT.glob("examples/*.yaml")])
CHART = {"name": "app", "repo": "https://charts.example.com", "version": "1.0.0"}
CIS = {"security": {"profile": "cis"}}
# Each shape: its control planes, workers and dedicated etcd hosts, and the rest of its spec.
SHAPES = {
    "single": (1, 0, 0, {}),
    "small": (1, 2, 0, CIS),
    "plain": (1, 2, 0, {"security": {"profile": "none"}}),
    "ha": (3, 2, 0, {"kubernetes": {"version": "v1.29.4", "autoRenewCerts": True}}),
    "stacked": (3, 2, 0, {"etcd": {"type": "kubeadm"}, **CIS}),
    "external": (
        2,
        2,
        0,
        {"etcd": {"type": "external", "external": {"endpoints": "https://e"}}, **CIS},
    ),
    "dedicated": (2, 2, 3, CIS),
    "kube-vip": (
        *(3, 2, 0),
        {"controlPlaneEndpoint": {"internalLoadbalancer": "kube-vip", "address": "192.0.2.10"}},
    ),
    "balancer": (3, 2, 0, {"controlPlaneEndpoint": {"address": "192.0.2.10", "port": 443}}),
    "calico": (1, 2, 0, {"network": {"plugin": "calico"}}),
    "flannel": (1, 2, 0, {"network": {"plugin": "flannel"}, "system": {"skipConfigureOS": True}}),
    "addons": (
        *(1, 2, 0),
        {"addons": [{"name": "app", "sources": {"chart": CHART, "yaml": {"path": ["a.yaml"]}}}]},
    ),
    "hooks": (
        *(1, 2, 0),
        {
            "system": {
                "preInstall": [{"name": 'say "a\\b" <é>', "bash": "true", "materials": ["m"]}],
                "postClusterInstall": ["true", "true"],
                "postInstall": [{"bash": "true", "role": "worker"}],
            },
            **CIS,
        },
    ),
    "registry": (1, 2, 0, {"registry": {"privateRegistry": "hub.example.com"}}),
}
DRY_RUNS = {
    "create": "",
    "add-nodes": "",
    "kubeconfig": "",
    "remove-node": "n2",
    "delete": "",
    "upgrade": "",
    "certs renew": "",
    "certs rotate-ca": "",
    "change-address": "",
    "backup": "-o backup.tar",
    "restore": "backup.tar",
    "etcd defrag": "",
    "secrets rotate-key": "",
    "reboot": "",
    "stop": "",
    "start": "",
    "images load": "app.tar",
    "exec": "uptime",
    "support": "-o support.tar.gz",
    "bundle build": "-o bundle.tar",
}


def can_move(shape):
    return SHAPES[shape][0] == 1


def write_shape(name, workers=None):
    planes, usual, members, spec = SHAPES[name]
    roles = ["control-plane"] * planes + ["worker"] * (workers or usual) + ["etcd"] * members
    hosts = [
        {"name": f"n{n}", "address": f"198.18.{n // 250}.{n % 250 + 1}", "roles": [role]}
        for n, role in enumerate(roles, 1)
    ]
    network = {"kubePodsCIDR": "10.128.0.0/14", **spec.get("network", {})}
    spec = {**spec, "hosts": hosts, "network": network}
    Path("c.json").write_text(json.dumps({"metadata": {"name": "demo"}, "spec": spec}))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command here, and fails if it starts a process or opens a socket."""

    def forbidden(*arguments, **_):
        pytest.fail(f"it reached out: {arguments}")

    def cli(words):
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", forbidden)
            patch.setattr(socket, "socket", forbidden)
            patch.setattr(socket, "getaddrinfo", forbidden)
            try:
                status = kubexm.main(words.split())
            except SystemExit as stop:
                status = stop.code
        return (status, *capsys.readouterr())

    return cli


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def plan(cli, command):
    status, out, err = cli(f"{command} {DRY_RUNS[command]} -f c.json --dry-run --json")
    assert status == 0, err
    return json.loads(out)["nodes"]


def test_help_and_version(cli):
    assert cli("--version") == (0, f"kubexm {kubexm.__version__}\n", "")
    assert "examples:" in cli("--help")[1]
    helps = {each.name: cli(f"{each.name} --help") for each in kubexm.SUBCOMMANDS}
    assert {status for status, _, _ in helps.values()} == {0}
    dry = {command for command, (_, out, _) in helps.items() if "--dry-run" in out}
    assert dry == {*DRY_RUNS, "bundle push"}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "COMMAND"),
        ("certs", "ACTION"),
        ("validate", "--file"),
        ("validate -f none.yaml", "cannot read none.yaml"),
        ("validate -f .", "Is a directory"),
        ("create -f none.yaml --dry", "unrecognized"),
        ("upgrade -f none.yaml --dry-run --max-unavailable 0", "above 0"),
        ("backup -f none.yaml --dry-run -o none/b.tar", "cannot write none/b.tar"),
        ("create -f a.yaml -f b.yaml", "-f takes one value, and is given two"),
        ("create -f none.yaml --bundle a --bundle b", "--bundle takes one value"),
        ("backup -f none.yaml -o a --output b", "--output takes one value"),
        ("reboot -f none.yaml --max-unavailable 1 --max-unavailable 2", "takes one value"),
        ("remove-node -f none.yaml -- -A", "is not a node's name"),
        ("init example.com", "not an IPv4 address"),
        ("init 192.0.2.1 192.0.2.1", "file:\n  spec.hosts[1].address: 192.0.2.1 also belongs"),
        ("init 192.0.2.1 --name a/b", "metadata.name"),
        ("init 192.0.2.1 --control-planes 3", "needs as many addresses"),
    ],
)
def test_bad_usage_exits_2(cli, words, said):
    status, out, err = cli(words)
    assert (status, out) == (2, "")
    assert said in err


@pytest.mark.parametrize("name", ["", " ", "a b", "../a"])
def test_remove_node_needs_a_name(capsys, name):
    write_shape("small")
    with pytest.raises(SystemExit) as stop:
        kubexm.main(["remove-node", name, "-f", "c.json", "--dry-run"])
    assert (stop.value.code, "is not a node's name" in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize("typed, answer", [("", ""), ("\n", ""), ("", "demo"), ("dem\n", "demo")])
def test_neither_the_end_of_input_nor_another_word_confirms(monkeypatch, typed, answer):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    with pytest.raises(kubexm.InputError, match="not confirmed"):
        kubexm.confirm(kubexm.Question("This ends it.", answer), yes=False)


@pytest.mark.parametrize("password", ["kubexm", "false", "name", "null", "Success"])
def test_no_password_garbles_our_own_words_or_the_json(tmp_path, capsys, monkeypatch, password):
    monkeypatch.setattr(kubexm, "_SECRET_VALUES", set())
    history = History(kubexm, "single", tmp_path)
    kubexm.Secret(password)
    assert history.fleet.run("kubeconfig", "--json") == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["status"] == "Success" and "***" not in out
    assert f"export KUBECONFIG={tmp_path}/single/.kubexm/golden/kubeconfig\n" in err
    assert f"Log: {tmp_path}/single/.kubexm/golden/runs/" in err


def test_an_error_is_redacted(cli, monkeypatch):
    def fail(_):
        raise kubexm.KubexmError(f"it said {kubexm.Secret('open-sesame').reveal()}")

    monkeypatch.setattr(kubexm, "load_cluster", fail)
    assert cli("validate -f c.json")[2] == "kubexm: it said ***\n"


@pytest.mark.parametrize(
    ("error", "status"), [(kubexm.KubexmError("no"), 1), (OSError(), 1), (KeyboardInterrupt(), 130)]
)
def test_other_exit_codes(cli, monkeypatch, error, status):
    def fail(_):
        raise error

    monkeypatch.setattr(kubexm, "load_cluster", fail)
    assert cli("validate -f c.json")[:2] == (status, "")


@pytest.mark.parametrize("name", ["c.yaml", "c.json"])
@pytest.mark.parametrize(
    ("count", "counted"),
    [(2, "1 control plane, 1 worker, 1 etcd member"), (5, "3 control planes, 2 workers, 3 etcd")],
)
def test_init_writes_a_valid_file_and_never_over_one(cli, name, count, counted):
    words = f"init {' '.join(f'10.244.0.{n + 1}' for n in range(count))} --name no -o {name}"
    assert cli(words)[0] == 0
    status, out, err = cli(f"validate -f {name}")
    assert (status, err) == (0, "")
    assert counted in out
    assert kubexm.load_cluster(name).name == "no"
    assert cli(words)[0] == 2


def test_validate_only_warns_of_what_another_machine_may_have(cli):
    Path("c.yaml").write_text(
        cli("init 192.0.2.1")[1].replace("# privateKeyPath: ~", "privateKeyPath: x")
    )
    status, _, err = cli("validate -f c.yaml")
    assert status == 0
    assert "spec.global.privateKeyPath: cannot read" in err


@pytest.mark.parametrize("shape", SHAPES)
def test_every_dry_run(cli, shape):
    write_shape(shape)
    for command, more in DRY_RUNS.items():
        words = f"{command} {more} -f c.json --dry-run"
        status, text, err = cli(words)
        if shape == "external" and command in ("backup", "restore", "etcd defrag"):
            assert (status, "etcd is external" in err) == (2, True)
            continue
        if command == "secrets rotate-key" and shape == "plain":
            assert (status, "asks for no encryption" in err) == (2, True)
            continue
        if command == "change-address" and not can_move(shape):
            assert (status, "a control plane that is alone" in err) == (2, True)
            continue
        assert status == 0, err
        assert "nothing was contacted or written" in err
        nodes = plan(cli, command)
        assert nodes
        for node in nodes.values():
            assert set(node) >= {"name", "stepName", "hosts", "dependencies", "hostDependencies"}
            assert {*node["dependencies"], *node["hostDependencies"]} <= nodes.keys()
            assert node["stepName"] in text
    assert os.listdir() == ["c.json"]


@pytest.mark.parametrize("command", DRY_RUNS)
def test_a_dry_run_goes_through_the_engine(cli, monkeypatch, command):
    def execute(engine, runtime, graph, dry_run=False):
        raise kubexm.KubexmError(f"dry_run={dry_run}")

    monkeypatch.setattr(kubexm.Engine, "execute", execute)
    write_shape("small")
    words = f"{command} {DRY_RUNS[command]} -f c.json --dry-run"
    assert cli(words) == (1, "", "kubexm: dry_run=True\n")


@needs("dot")
@pytest.mark.parametrize("shape", SHAPES)
def test_graphviz_reads_every_plan(cli, shape):
    write_shape(shape)
    graphs = [cli(f"{command} {more} -f c.json --dot")[1] for command, more in DRY_RUNS.items()]
    layout = "-Tsvg" if shape == "hooks" else "-Tcanon"  # laying out is slow
    done = subprocess.run(["dot", layout], input="".join(graphs).encode(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.count(b"<svg" if shape == "hooks" else b"digraph") == sum(map(bool, graphs))


@pytest.mark.parametrize("shape", ["small", "stacked", "dedicated", "hooks"])
def test_plans_do_not_grow_with_the_hosts(cli, shape):
    def sizes(hosts):
        write_shape(shape, hosts - SHAPES[shape][0] - SHAPES[shape][2])
        left_out = ["add-nodes", *([] if can_move(shape) else ["change-address"])]
        return {command: len(plan(cli, command)) for command in DRY_RUNS.keys() - left_out}

    assert sizes(10) == sizes(500)


@pytest.mark.parametrize(
    ("shape", "step", "hosts"),
    [
        ("single", "kubeadm join", ""),
        ("small", "update haproxy", ""),
        ("ha", "update haproxy", "n4 n5"),
        ("ha", "kubeadm init", "n1"),
        ("ha", "kubeadm join", "n2 n3 n4 n5"),
        ("ha", "start etcd", "n1 n2 n3"),
        ("stacked", "start etcd", ""),
        ("external", "start etcd", ""),
        ("dedicated", "start etcd", "n5 n6 n7"),
        ("dedicated", "install kubelet", "n1 n2 n3 n4"),
        ("kube-vip", "update haproxy", ""),
        ("balancer", "update haproxy", ""),
        ("calico", "configure the pod bridge", ""),
        ("flannel", "turn swap off", ""),
        ("addons", "apply the addon app", "n1"),
    ],
)
def test_who_does_what(cli, shape, step, hosts):
    write_shape(shape)
    nodes = [node for node in plan(cli, "create").values() if node["stepName"] == step]
    assert sorted(host for node in nodes for host in node["hosts"]) == hosts.split()


@pytest.mark.parametrize(
    "command", ["create", "reboot", "stop", "start", "images load", "exec", "support"]
)
def test_a_repeated_limit_means_both(cli, command):
    def limited(flags):
        status, out, err = cli(f"{command} {DRY_RUNS[command]} -f c.json --dry-run --json {flags}")
        assert status == 0, err
        return {id: node["hosts"] for id, node in json.loads(out)["nodes"].items()}

    write_shape("small", workers=3)
    both = limited("--limit n2 --limit n4")
    assert both == limited("--limit n2,n4")
    assert both not in [limited("--limit n2"), limited("--limit n4"), limited("")]


def test_every_flag_that_takes_a_value_keeps_both_or_refuses_the_second():
    def parsers(parser):
        yield parser
        for action in parser._actions:
            for child in action.choices.values() if isinstance(action.choices, dict) else ():
                yield from parsers(child)

    actions = [action for parser in parsers(kubexm.make_parser()) for action in parser._actions]
    kinds = {type(each).__name__ for each in actions if each.option_strings and each.nargs != 0}
    assert kinds == {"StoreOnce", "_AppendAction"}


def test_a_flag_may_repeat_its_own_value(cli):
    write_shape("small")
    assert cli("validate -f c.json --file c.json")[0] == 0


def test_the_last_control_plane_cannot_be_removed(cli):
    write_shape("small")
    status, _, err = cli("remove-node n1 -f c.json --dry-run")
    assert (status, "last working host with the role control-plane" in err) == (2, True)


def test_a_dry_push_lists_the_bundles_images(cli, tmp_path):
    write_shape("registry")
    write_folder(tmp_path / "b", FILES)
    for form in ("", "--json", "--dot"):
        status, out, _ = cli(f"bundle push -f c.json --bundle b --dry-run {form}")
        assert (status, "kube-apiserver" in out) == (0, True)
    assert sorted(os.listdir()) == ["b", "c.json"]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_plan(cli, path):
    shutil.copy(path, path.name)
    status, _, err = cli(f"create -f {path.name} --dry-run")
    assert (status, "unknown key" in err) == (0, False)


@pytest.mark.parametrize("shell", ["bash", pytest.param("zsh", marks=needs("zsh"))])
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("cre", "create"),
        ("bundle p", "pack push"),
        ("certs renew --dr", "--dry-run"),
        ("upgrade -f c.yaml --max", "--max-unavailable"),
        ("create -f c", ""),
    ],
)
def test_completion(cli, tmp_path, shell, typed, offered):
    """zsh calls the function as here, and narrows the words down itself."""
    call = "emulate sh -c _kubexm" if shell == "zsh" else "_kubexm"
    script = (
        f"{cli(f'completion {shell}')[1]}\nCOMP_WORDS=(kubexm {typed}); "
        f'COMP_CWORD={len(typed.split())}; {call}; echo "${{COMPREPLY[@]}}"'
    )
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    done = subprocess.run([shell, "-c", script], env=env, capture_output=True, text=True)
    assert done.stderr == ""
    found = [each for each in done.stdout.split() if each.startswith(typed.split()[-1])]
    assert found == offered.split()


def test_the_custom_pipeline_plans_with_public_names_only():
    example = ROOT / "examples/custom_pipeline.py"
    imports = [n for n in ast.parse(example.read_text()).body if isinstance(n, ast.ImportFrom)]
    assert {name.name for each in imports for name in each.names} <= set(kubexm.__all__)
    command = [sys.executable, example, ROOT / "examples/cluster.json", "--dry-run"]
    out = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, text=True)
    assert out.splitlines()[0] == "banner: write the banner: Pending on node1, node2, node3"


def test_the_custom_pipeline_runs_in_a_folder(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples/custom_pipeline.py"))
    builder = kubexm.RuntimeBuilder(
        kubexm.load_cluster(ROOT / "examples/cluster.json"),
        [kubexm.Host("here", local=True, privileged=False)],
        tmp_path / "work",
        state_dir=str(tmp_path / "state"),
    )
    banner = tmp_path / "motd"
    for skipped in (False, True):
        result = example["run"](builder, example["banner_pipeline"](str(banner)), dry_run=False)
        assert result.status is kubexm.Status.SUCCESS
        assert result.node_results["banner.write"].host_results["here"].skipped is skipped
        assert (tmp_path / "work/hosts/here/motd").read_text() == banner.read_text()
    assert banner.read_text().endswith("belongs to the cluster demo, as one of 3\n")
    assert (
        capsys.readouterr().out.count(f"here runs {os.uname().release}, as this machine does") == 2
    )
