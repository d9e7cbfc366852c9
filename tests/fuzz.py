"""Fuzz one reader with atheris, which is not among the tests' own tools.

    pip install atheris
    python3 tests/fuzz.py yaml|json|cluster CORPUS_FOLDER -max_total_time=600

A refusal is fine. Any other exception is a finding, and belongs in test_fuzz_findings.py.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
with atheris.instrument_imports(include=["kubexm"]):
    import kubexm

YAML_SEED = "%YAML 1.2\n---\n? !!str a\n: &b !!map {c: [1, 'd', \"e\\n\"]}\n<<: *b\nf: |+\n g\n"


def read_yaml(data):
    text = kubexm.decode_text(data)
    kubexm.read_documents(text)
    documents = kubexm.manifest_documents(text, "fuzz")
    list(kubexm.image_warnings(documents, [], has_registry=False))
    kubexm.names_other_namespace(documents, "default")


def read_json(data):
    """What the standard library takes too must have the same value."""
    text = kubexm.decode_text(data)
    [ours] = kubexm.read_documents(text, json_syntax=True)
    with contextlib.suppress(ValueError):
        assert ours.plain() == json.loads(text)


def read_cluster(data):
    CLUSTER_FILE.write_bytes(data)
    cluster = kubexm.load_cluster(CLUSTER_FILE)
    # `validate` asks the components even when the file has mistakes.
    install = kubexm.Installation(kubexm.make_model(cluster, {}))
    install.unsafe_changes()
    install.etcd.redundancy_problems()
    cluster.at().reading.raise_errors(also_deferred=True)
    install.control_plane.cluster_configuration()
    for host in cluster.hosts:
        install.ports(host)


def seed(corpus, target):
    """With the examples, and for cluster files also with a file that has each key."""
    texts = [YAML_SEED, *(path.read_text() for path in ROOT.glob("examples/*.yaml"))]
    texts += [path.read_text() for path in ROOT.glob("tests/golden/*/cluster.yaml")]
    head = "metadata: {name: a}\nspec:\n  hosts: [{name: a, address: 192.0.2.1, roles: master}]\n"
    for key in kubexm._SPEC.spellings if target == "cluster" else ():
        parts = key.split(".")
        texts.append(f"{head}  {': {'.join(parts)}: {{a: 1}}{'}' * (len(parts) - 1)}\n")
        texts.append(f"{head}  {': {'.join(parts)}: 1{'}' * (len(parts) - 1)}\n")
    for number, text in enumerate(texts):
        written = json.dumps(kubexm.parse_yaml(text)) if target == "json" else text
        (corpus / f"seed-{number}").write_text(written)


def attempt(data):
    with contextlib.suppress(kubexm.InputError):
        READ(data)


if __name__ == "__main__":
    target, corpus = sys.argv.pop(1), Path(sys.argv[1])
    READ = {"yaml": read_yaml, "json": read_json, "cluster": read_cluster}[target]
    corpus.mkdir(exist_ok=True)
    seed(corpus, target)
    with tempfile.TemporaryDirectory() as scratch:
        CLUSTER_FILE = Path(scratch, "cluster.yaml")
        atheris.Setup(sys.argv, attempt)
        atheris.Fuzz()
