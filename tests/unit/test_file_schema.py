"""`kubexm schema`, with jsonschema as the judge."""

import contextlib
import io
import json

import jsonschema
import pytest
import yaml
from test_cluster_file import EXAMPLES, GO_KUBEXM, HEAD, ROOT

import kubexm

FILES = [*EXAMPLES, *sorted(ROOT.glob("tests/support/clusters/*/cluster.yaml"))]


@pytest.fixture(scope="module")
def schema():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert kubexm.main(["schema"]) == 0
    return json.loads(out.getvalue())


def complaints(schema, document):
    return [error.message for error in jsonschema.Draft7Validator(schema).iter_errors(document)]


def test_it_fits_its_metaschema(schema):
    assert jsonschema.validators.validator_for(schema) is jsonschema.Draft7Validator
    jsonschema.Draft7Validator.check_schema(schema)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_accepts_our_files(schema, path):
    (document,) = kubexm.read_documents(path.read_text(), path.suffix == ".json")
    assert complaints(schema, document.plain()) == []


def test_it_accepts_go_kubexms_spellings(schema):
    assert complaints(schema, yaml.safe_load(GO_KUBEXM)) == []


@pytest.mark.parametrize(
    ("line", "right", "wrong"),
    [
        ("kubernetes: {%s: 9}", "maxPods", "maxPod"),
        ("kubernetes: {autoRenewCerts: %s}", "true", "maybe"),
        ("kubernetes: {featureGates: %s}", "[A=true]", "[A]"),
        ("kubernetes: {dnsDomain: %s}", "corp.local", "corp_local"),
        ("network: {plugin: %s}", "flannel", "weave"),
        ("etcd: {port: %s}", "'12379'", "70000"),
        ("etcd: {backupPeriod: %s}", "6h", "daily"),
        ("etcd: %s", "null", "[kubeadm]"),
        ("global: {password: {%s: A}}", "env", "variable"),
        ("system: {debs: %s}", "'jq, git'", "{jq: 1}"),
        ("addons: [{name: a, %s: {yaml: {path: a.yaml}}}]", "sources", "source"),
    ],
)
def test_it_tells_right_from_wrong(schema, line, right, wrong):
    assert complaints(schema, yaml.safe_load(f"{HEAD}  {line % right}")) == []
    assert complaints(schema, yaml.safe_load(f"{HEAD}  {line % wrong}"))


def test_it_wants_a_spec_with_the_sections_inside(schema):
    assert complaints(schema, {"metadata": {"name": "demo"}}) == ["'spec' is a required property"]
    assert complaints(schema, yaml.safe_load(HEAD + "etcd: {}"))


def test_it_leaves_x_keys_alone_as_kubexm_does(schema):
    assert complaints(schema, yaml.safe_load(f"x-top: 1\n{HEAD}  x-login: {{user: ops}}")) == []


def test_a_file_may_name_its_schema(schema, tmp_path):
    document = {"$schema": "./kubexm.schema.json", **yaml.safe_load(HEAD)}
    (tmp_path / "c.json").write_text(json.dumps(document))
    assert complaints(schema, document) == kubexm.load_cluster(tmp_path / "c.json").warnings == []
