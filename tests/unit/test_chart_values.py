"""Our reading of helm's --set syntax, with the real helm as the judge."""

import json
import subprocess

import pytest

import kubexm
from lab import stock

VALUES_FILE = "users: [{name: a, password: old}, {name: b}]\ndeep: {list: [[1, 2]], kept: yes}\n"
CASES = [
    (
        ["a.b=text", "a.c=2", "a.d=007", "e=True"],
        {"a": {"b": "text", "c": 2, "d": "007"}, "e": True},
    ),
    (["a=1,b=x=y", "c="], {"a": 1, "b": "x=y", "c": ""}),
    ([r"a=x\,y", r"b\.c=it's $(x) \\"], {"a": "x,y", "b.c": "it's $(x) \\"}),
    ([r"a={x,2,y\,z},b=1", "c={}"], {"a": ["x", 2, "y,z"], "b": 1, "c": [""]}),
    (["users[0].password=new"], {"users": [{"name": "a", "password": "new"}, {"name": "b"}]}),
    (["new[1]=x", "new[0].a=y"], {"new": [{"a": "y"}, "x"]}),
    (["deep.list[0][1]=9"], {"deep": {"list": [[1, 9]]}}),
    (["users={x}", "users[1]=y"], {"users": ["x", "y"]}),
]


def values_for(values):
    chart = kubexm.Chart(path="chart", values=values)
    addon = kubexm.Addon(name="app", sources=[kubexm.AddonSource(chart)])
    return kubexm.chart_values(addon, lambda: VALUES_FILE)


@pytest.mark.parametrize(("values", "meant"), CASES)
def test_assignments_become_a_values_file(values, meant):
    assert json.loads(values_for(values)) == meant


@pytest.mark.parametrize(
    "text",
    [
        "planted",
        "a=x,planted",
        "=planted",
        "a.=planted",
        "a[x]=planted",
        "a[70000]=planted",
        "a={planted",
    ],
)
def test_a_mistake_is_named_by_its_place_and_never_quoted(text):
    with pytest.raises(kubexm.InputError, match="the addon app: entry 2 ") as refusal:
        values_for(["a=1", text])
    assert "planted" not in str(refusal.value)


@pytest.mark.lab
@pytest.mark.parametrize("values", [values for values, _ in CASES])
def test_helm_sees_what_set_would_have_given_it(tmp_path, values):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("apiVersion: v2\nname: a\nversion: 1.0.0\n")
    (tmp_path / "templates/all.yaml").write_text("values: {{ toJson .Values }}\n")
    (tmp_path / "first.yaml").write_text(VALUES_FILE)
    (tmp_path / "set.json").write_text(values_for(values))

    def rendered(*options):
        helm = [stock.conda_program("kubernetes-helm", "helm"), "template", ".", "-f", "first.yaml"]
        return subprocess.check_output(["unshare", "-n", *helm, *options], cwd=tmp_path)

    assert rendered("-f", "set.json") == rendered(*(f"--set={text}" for text in values))
    assert rendered("-f", "set.json") != rendered()
