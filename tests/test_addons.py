"""Which addons are applied, in which namespaces, and which charts cannot be had."""

import json
import shlex
from pathlib import Path

import pytest

import kubexm
import test_cli
from golden.fleet import Fleet
from golden.history import write_bundle
from planning import write_cluster

cli, scratch = test_cli.cli, test_cli.scratch

FILE = {"yaml": {"path": ["a.yaml"]}}
CHART = {"name": "web", "repo": "https://charts.example.com"}


def cluster_with(*addons, **spec):
    return write_cluster(Path.cwd(), {"a": "master"}, addons=list(addons), **spec)


def objects(*namespaces):
    return [{"kind": "Secret", "metadata": {"name": "s", "namespace": n}} for n in namespaces]


def option(script, flag, of):
    """The flag's last value in the one command that has `of`."""
    (line,) = [line for line in script.splitlines() if of in line]
    words = shlex.split(line)
    return dict(zip(words, words[1:])).get(flag)


def test_a_disabled_addon_is_neither_checked_nor_planned(cli):
    cluster = cluster_with(
        {"name": "old", "enabled": False, "sources": FILE},
        {"name": "unfinished", "enabled": "no"},
        {"name": "new", "enabled": True, "sources": FILE},
    )
    assert cluster.warnings == []
    for command in ("create", "bundle build"):
        ids = " ".join(test_cli.plan(cli, command))
        assert "-new" in ids and "-old" not in ids


def test_a_source_names_its_own_namespace():
    sources = [{"namespace": "one", "chart": CHART}, {"namespace": "two", **FILE}, FILE]
    cluster = cluster_with({"name": "web", "namespace": "usual", "sources": sources})
    script = kubexm.Installation(kubexm.make_model(cluster, {})).addons.script(cluster.addons[0])
    places = [option(script, "-n", of) for of in ("chart.tgz", "0.yaml", "1.yaml")]
    assert places == ["one", "two", "usual"]
    for name in places:
        assert json.dumps({"name": name}) in script


@pytest.mark.parametrize(
    ("documents", "verdict"),
    [
        (objects("shop", "", None), False),
        ([{"kind": "Node"}], False),
        (objects("shop", "other"), True),
        ([{"kind": "List", "items": objects("other")}], True),
    ],
)
def test_objects_of_another_namespace_are_noticed(documents, verdict):
    assert kubexm.names_other_namespace(documents, "shop") is verdict


def test_only_a_manifest_of_two_namespaces_is_applied_without_n(tmp_path, monkeypatch):
    for name, documents in (("a.yaml", objects("shop", None)), ("b.yaml", objects("shop", "mall"))):
        Path(name).write_text("\n---\n".join(map(json.dumps, documents)))
    cluster = cluster_with(
        {"name": "plain", "namespace": "shop", "sources": FILE},
        {"name": "wide", "namespace": "shop", "sources": {"yaml": {"path": ["b.yaml", "a.yaml"]}}},
        **{"global": {"skipPreflight": True}},
    )
    fleet, jobs = Fleet(kubexm, cluster, "v1.34.3"), []
    monkeypatch.setattr(fleet, "start_job", lambda runner, name, script, _: jobs.append(script))
    assert fleet.run("create", "--bundle", write_bundle(kubexm, tmp_path / "b", "v1.34.3")) == 0
    (plain,), (wide,) = ([s for s in jobs if f"{name}/0.yaml" in s] for name in ("plain", "wide"))

    usual = kubexm.Installation(kubexm.make_model(cluster, {})).addons.script(cluster.addons[0])
    assert usual.splitlines()[-1] in plain and "addon.conf" not in plain
    # Applied by the manifests' own manager, it would lose the labels that one of them gave it.
    assert option(plain, "--field-manager", '"Namespace"') == "kubexm-namespaces"
    assert usual.endswith(
        " apply --server-side --force-conflicts -n shop --field-manager kubexm "
        "-f /var/lib/kubexm/addons/plain/0.yaml"
    )
    assert option(wide, "-n", "0.yaml") is None
    assert option(wide, "--namespace", "set-context") == "shop"
    for of in ("set-context", "0.yaml"):
        assert option(wide, "--kubeconfig", of) == "/var/lib/kubexm/addon.conf"
    assert option(wide, "-n", "1.yaml") == "shop"
    assert option(wide, "--kubeconfig", "1.yaml") == "/etc/kubernetes/admin.conf"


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
def test_a_range_of_versions_is_named_as_one(version):
    with pytest.raises(kubexm.InputError, match="version ranges are not supported"):
        cluster_with({"name": "web", "sources": {"chart": {**CHART, "version": version}}})


@pytest.mark.parametrize(
    "chart", [{**CHART, "version": "4.1.0-x1"}, {"name": "oci://hub.test/web"}, {"path": "web"}]
)
def test_a_chart_that_can_be_fetched_passes(chart):
    cluster = cluster_with({"name": "web", "sources": {"chart": chart}})
    assert list(kubexm.unfetchable_charts(cluster)) == []


def test_paths_typed_as_one_text_are_noticed(cli):
    cluster_with({"name": "web", "sources": {"yaml": {"path": "a.yaml, b.yaml"}}})
    assert "b.yaml: there is no such file; make each an item" in cli("validate -f c.json")[2]
