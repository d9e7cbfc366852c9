"""Which addons are applied, in which namespaces, and which charts cannot be had."""

import json
import shlex
from pathlib import Path

import pytest
import test_cli
import yaml
from test_converging import Sandbox

import kubexm
from support.planning import write_cluster

cli, scratch = test_cli.cli, test_cli.scratch

FILE = {"yaml": {"path": ["a.yaml"]}}
CHART = {"name": "web", "repo": "https://charts.example.com"}


def cluster_with(*addons, **spec):
    return write_cluster(Path.cwd(), {"a": "master"}, addons=list(addons), **spec)


# It notes its arguments, with the namespace of the context that it was given.
KUBECTL = """\
#!/bin/sh
for word; do
  case ${last-} in --kubeconfig) config=$word ;; --namespace) echo "$word" >"$config" ;; esac
  last=$word
done
echo "$* --context-namespace $(cat "$config") $(cat)" >>"$ROOT/calls"
"""


@pytest.fixture
def host(tmp_path):
    host = Sandbox(tmp_path / "host")
    for name in ("kubectl", "helm"):
        host.write(f"/stand-ins/{name}", KUBECTL, 0o755)
    host.write(kubexm.ADMIN_CONF, "default")
    host.write("/var/lib/kubexm/ledger", "")
    return host


def applied(host, addon):
    """The calls with which a control plane applies the addon."""
    cluster = cluster_with(addon)
    addons = kubexm.Installation(kubexm.make_model(cluster, {})).addons
    host.runner.run(addons.script(cluster.addons[0]))
    return "\n".join(host.calls())


def option(script, flag, of):
    """The flag's last value in the one command that has `of`."""
    (line,) = [line for line in script.splitlines() if of in line]
    words = shlex.split(line)
    return dict(zip(words, words[1:])).get(flag)


def test_a_disabled_addon_is_neither_checked_nor_planned(cli):
    cluster = cluster_with(
        {"name": "retired", "enabled": False, "sources": FILE},
        {"name": "unfinished", "enabled": "no"},
        {"name": "fresh", "enabled": True, "sources": FILE},
    )
    assert cluster.warnings == []
    for command in ("create", "bundle build"):
        ids = " ".join(test_cli.plan(cli, command))
        assert "-fresh" in ids and "-retired" not in ids


def test_a_source_names_its_own_namespace(host):
    sources = [{"namespace": "one", "chart": CHART}, {"namespace": "two", **FILE}, FILE]
    calls = applied(host, {"name": "web", "namespace": "usual", "sources": sources})
    places = [option(calls, "--context-namespace", of) for of in ("0.yaml", "1.yaml")]
    assert [option(calls, "-n", "chart.tgz"), *places] == ["one", "two", "usual"]
    for name in ("one", "two", "usual"):
        assert json.dumps({"name": name}) in calls


def test_a_manifests_namespace_is_only_a_default(host):
    """With -n, kubectl would refuse an object that names another."""
    calls = applied(host, {"name": "wide", "namespace": "shop", "sources": FILE})
    assert option(calls, "-n", "0.yaml") is None
    assert option(calls, "--context-namespace", "0.yaml") == "shop"
    assert " apply --server-side --force-conflicts --field-manager kubexm -f " in calls
    # Applied by the manifests' own manager, it would lose the labels that one of them gave it.
    assert option(calls, "--field-manager", '"Namespace"') == "kubexm-namespaces"
    assert host.files("/etc") == {"/kubernetes/admin.conf": "default"}
    assert list(host.files("/var/lib/kubexm")) == ["/ledger"], "a copy of admin.conf is left"


@pytest.mark.parametrize(
    ("chart", "said"),
    [
        ({"name": "stable/web"}, "the chart stable/web has no repo"),
        ({**CHART, "version": "4.x"}, "4.x is a range"),
    ],
)
def test_a_chart_that_cannot_be_fetched_is_refused_early(cli, chart, said):
    cluster_with({"name": "web", "sources": {"chart": chart}})
    for command in ("validate", "bundle build -o b.tar"):
        status, _, err = cli(f"{command} -f c.json")
        assert status == 2 and f"spec.addons[0].sources: {said}" in err
    assert cli("delete --dry-run -f c.json")[0] == 0


@pytest.mark.parametrize("version", ["^4.1", "~4.1.0", ">=4 <5", "4.*"])
def test_a_range_of_versions_is_named_as_one(cli, version):
    cluster_with({"name": "web", "sources": {"chart": {**CHART, "version": version}}})
    status, _, err = cli("validate -f c.json")
    assert status == 2 and "has 1 mistake" in err and "version ranges are not supported" in err


@pytest.mark.parametrize(
    "chart", [{**CHART, "version": "4.1.0-x1"}, {"name": "oci://hub.test/web"}, {"path": "web"}]
)
def test_a_chart_that_can_be_fetched_passes(chart):
    cluster = cluster_with({"name": "web", "sources": {"chart": chart}})
    assert list(kubexm.unfetchable_charts(cluster)) == []


def test_paths_typed_as_one_text_are_noticed(cli):
    cluster_with({"name": "web", "sources": {"yaml": {"path": "a.yaml, b.yaml"}}})
    assert "b.yaml: there is no such file; make each an item" in cli("validate -f c.json")[2]


@pytest.mark.parametrize(("more", "namespace"), [({}, "default"), ({"namespace": "shop"}, "shop")])
def test_a_revision_that_was_left_pending_goes_before_helm_runs(host, more, namespace):
    calls = applied(host, {"name": "web", "sources": {"chart": CHART}, **more})
    *_, delete, install = calls.splitlines()
    pending = "status in (pending-install,pending-upgrade,pending-rollback)"
    assert f" delete secrets -n {namespace} -l owner=helm,name=web,{pending} " in delete
    assert install.startswith("upgrade --install web ")


def config_map(name):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}


def joined(files):
    """The one manifest that an addon gets from a folder with these files."""
    Path("folder").mkdir()
    for name, text in files.items():
        Path("folder", name).write_text(text)
    cluster = cluster_with({"name": "web", "sources": {"yaml": {"path": ["folder"]}}})
    (source,) = kubexm.local_addon_files(cluster.addons[0], cluster.work_dir).values()
    return Path(source.path)


def test_a_folder_gives_its_manifests_in_the_order_of_their_names():
    one, two, three, four = map(config_map, ("one", "two", "three", "four"))
    path = joined(
        {
            "30.json": json.dumps(four, indent=2),
            "10.yaml": f"---\n{yaml.safe_dump(one)}---\n{yaml.safe_dump(two)}# no newline",
            "20.yml": yaml.safe_dump(three).rstrip(),
            **dict.fromkeys((".hidden.yaml", "README.md", "10.yaml.orig"), "no: [manifest"),
        }
    )
    assert list(filter(None, yaml.safe_load_all(path.read_text()))) == [one, two, three, four]
    assert path.stat().st_mode & 0o077 == 0, "it may hold Secrets"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"README.md": "text"}, "folder holds no .yaml, .yml or .json file"),
        ({"a.yaml": "kind: A\n", "b.yaml": "kind: B\nx: [\n"}, r"folder/b\.yaml: line"),
        ({"values.yaml": "replicas: 2\n"}, r"values\.yaml is not a Kubernetes manifest"),
    ],
)
def test_a_mistake_in_a_folder_is_named_by_its_file(files, said):
    with pytest.raises(kubexm.InputError, match=said):
        joined(files)


# Each call fails until `sleep` has moved the clock past the time in the file "ready".
CLOCK = {
    "date": 'cat "$ROOT/now"',
    "sleep": 'echo $(($(cat "$ROOT/now") + 20)) >"$ROOT/now"',
    "kubectl": '[ "$(date)" -ge "$(cat "$ROOT/ready")" ] || { cat "$ROOT/error" >&2; exit 1; }',
}


@pytest.mark.parametrize(
    ("error", "ready", "status", "waited"),
    [
        ("failed calling webhook", 100, 0, 100),
        ("failed calling webhook", 900, 1, 160),
        ("no matches for kind", 5, 0, 20),
        ("no matches for kind", 100, 1, 20),
        ("unknown field", 5, 1, 0),
    ],
)
def test_only_a_webhook_or_a_new_kind_is_waited_for(host, error, ready, status, waited):
    for name, text in CLOCK.items():
        host.write(f"/stand-ins/{name}", f"#!/bin/sh\n{text}\n", 0o755)
    for name, text in {"now": 0, "ready": ready, "error": error}.items():
        host.write(name, f"{text}\n")
    cluster = cluster_with({"name": "web", "sources": FILE})
    addons = kubexm.Installation(kubexm.make_model(cluster, {})).addons
    reply = host.runner.attempt(addons.script(cluster.addons[0]))
    assert (reply.status, int(host.path("now").read_text())) == (status, waited)
    assert reply.stderr.strip() == (error if status else "")
