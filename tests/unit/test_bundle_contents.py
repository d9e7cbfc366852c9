"""`bundle list`, as a table, as JSON and as CycloneDX."""

import json
from pathlib import Path

import pytest
import test_signatures
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from test_bundle import write_folder
from test_downloads import NGINX, VERSION, add_image, fake_image, sha256

import kubexm
from support.planning import write_cluster

run = test_signatures.run

API_SERVER = f"registry.k8s.io/kube-apiserver:{VERSION}"
PINNED = "quay.io/a/b@" + fake_image("b", "amd64")[0]["digest"]
FILES = {
    "amd64/bin/kubelet": b"kubelet for amd64",
    "arm64/bin/kubelet": b"kubelet for arm64",
    "amd64/bin/etcdctl": b"etcdctl",
    "amd64/bin/own": b"own",
    "amd64/cni/bridge": b"bridge",
    "manifests/flannel.yaml": b"flannel",
    "addons/web/0.yaml": b"web",
}
VERSIONS = {"etcd": "3.5.30", "cni": "1.9.1", "flannel": "0.28.9"}
GITHUB = "https://github.com/{}/releases/download/{}"
KUBELET = f"https://dl.k8s.io/release/{VERSION}/bin/linux/{{}}/kubelet"
ETCD = GITHUB.format("etcd-io/etcd", "v3.5.30/etcd-v3.5.30-linux-amd64.tar.gz")
CNI = GITHUB.format("containernetworking/plugins", "v1.9.1/cni-plugins-linux-amd64-v1.9.1.tgz")
FLANNEL = GITHUB.format("flannel-io/flannel", "v0.28.9/kube-flannel.yml")
WEB = "https://files.example/web.yaml"


def digest(name):
    return (
        f"sha256:{sha256(FILES[name])}" if name in FILES else fake_image(name, "amd64")[0]["digest"]
    )


@pytest.fixture(autouse=True)
def bundle(run):
    folder = write_folder(Path("folder"), FILES)
    for name in (API_SERVER, NGINX):
        add_image(folder, name, "amd64")
    cluster = write_cluster(
        Path(),
        network={"plugin": "flannel"},
        artifacts={"versions": VERSIONS},
        addons=[{"name": "web", "sources": {"yaml": {"path": [f"{WEB}?token=hidden"]}}}],
    )
    order = kubexm.BundleSpec(cluster, VERSION, ["amd64", "arm64"], Path("cache"))
    kubexm.Bundle(folder).pack(Path("b.tar"), order.versions, order.origins)


def test_each_part_has_its_version_origin_and_digest(run):
    rows = [
        ("program", "bridge", "amd64", "1.9.1", CNI, "amd64/cni/bridge"),
        ("program", "etcdctl", "amd64", "3.5.30", ETCD, "amd64/bin/etcdctl"),
        ("program", "kubelet", "amd64", VERSION, KUBELET.format("amd64"), "amd64/bin/kubelet"),
        ("program", "kubelet", "arm64", VERSION, KUBELET.format("arm64"), "arm64/bin/kubelet"),
        ("program", "own", "amd64", None, None, "amd64/bin/own"),
        ("image", "docker.io/library/nginx", "amd64", "1", "docker.io", NGINX),
        ("image", API_SERVER.split(":")[0], "amd64", VERSION, "registry.k8s.io", API_SERVER),
        ("file", "addons/web/0.yaml", None, None, WEB, "addons/web/0.yaml"),
        ("file", "manifests/flannel.yaml", None, "0.28.9", FLANNEL, "manifests/flannel.yaml"),
    ]
    rows = [[*row[:-1], digest(row[-1])] for row in rows]
    keys = ("kind", "name", "architecture", "version", "origin", "digest")
    assert json.loads(run("bundle list b.tar --json")) == [dict(zip(keys, row)) for row in rows]
    heading, *lines = map(str.split, run("bundle list b.tar").splitlines())
    assert heading == ["KIND", "NAME", "ARCH", "VERSION", "ORIGIN", "DIGEST"]
    assert lines == [[each or "-" for each in row] for row in rows]


def test_packing_again_keeps_the_origins(run):
    run("bundle pack b.tar -o again.tar")
    assert run("bundle list again.tar") == run("bundle list b.tar")


def test_a_corrupt_bundle_is_not_listed(run):
    Path("b.tar").write_bytes(Path("b.tar").read_bytes().replace(b"let for arm", b"let for ARM"))
    assert "arm64/bin/kubelet is corrupt" in run("bundle list b.tar", 2)


def test_the_bill_of_materials_is_valid_cyclonedx(run):
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    add_image(Path("folder"), PINNED, "amd64")
    for name in ("b.tar", "folder"):  # the second has no index, and so no versions or origins
        text = run(f"bundle list {name} --sbom")
        assert validator.validate_str(text) is None
    assert validator.validate_str(text.replace("SHA-256", "SHA256")) is not None


def test_what_the_bill_of_materials_says(run):
    text = run("bundle list b.tar --sbom")
    assert text == run("bundle list b.tar --sbom")
    bill = json.loads(text)
    assert (bill["metadata"]["component"]["version"], len(bill["components"])) == (VERSION, 9)
    components = {each["name"]: each for each in bill["components"]}
    assert components["etcdctl"] == {
        "type": "application",
        "name": "etcdctl",
        "version": "3.5.30",
        "hashes": [{"alg": "SHA-256", "content": sha256(b"etcdctl")}],
        "properties": [{"name": "kubexm:architecture", "value": "amd64"}],
        "externalReferences": [{"type": "distribution", "url": ETCD}],
    }
    assert components["docker.io/library/nginx"]["purl"] == (
        f"pkg:oci/nginx@{digest(NGINX).replace(':', '%3A')}"
        "?arch=amd64&repository_url=docker.io/library/nginx&tag=1"
    )
