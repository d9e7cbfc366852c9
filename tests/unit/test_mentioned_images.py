"""Images that a bundle would lack, or that the kubelet would not take from it."""

import json
from pathlib import Path

import pytest
import test_cli
import yaml

import kubexm
from support.planning import write_cluster

cli, scratch = test_cli.cli, test_cli.scratch

DIGEST = "@sha256:" + "ab" * 32


def pod(**container):
    return {"kind": "Pod", "spec": {"containers": [{"image": "hub.test/main:1", **container}]}}


def problems(document, **spec):
    return list(kubexm.manifest_problems([document], write_cluster(Path(), **spec)))


@pytest.mark.parametrize(
    ("text", "image"),
    [
        ("args: [--sidecar=hub.test/csi/side:v2.1]", "hub.test/csi/side:v2.1"),
        ("args: [--helper-image, 'busybox:1.36']", "busybox:1.36"),
        ("command: [sh, -c, 'run hub.test:5000/job:latest now']", "hub.test:5000/job:latest"),
        ("env: [{name: IMAGE_OF_AGENT, value: 'team/agent:stable'}]", "team/agent:stable"),
        ('data: {c.json: \'{"image": "busybox", "a": 1}\'}', "busybox"),
        ('data: {c.yaml: "a: 1\\nproxyImage: team/proxy:3\\n"}', "team/proxy:3"),
        ("spec: {images: ['redis:7']}", "redis:7"),
        ("spec: {db: {registry: hub.test, repository: a/db, tag: 16}}", "hub.test/a/db:16"),
        ("spec: {image: team/db, tag: v1}", "team/db:v1"),
        (f"spec: {{from: hub.test/base{DIGEST}}}", f"hub.test/base{DIGEST}"),
    ],
)
def test_an_image_is_found_anywhere(text, image):
    assert set(kubexm.mentioned_images(yaml.safe_load(text))) == {image}


@pytest.mark.parametrize(
    "text",
    [
        "apiVersion: storage.k8s.io/v1",
        "labels: {app.kubernetes.io/version: 1.2.3}",
        "args: ['--taint=node.kubernetes.io/unreachable:NoSchedule']",
        "args: ['--server=https://api.example.com:6443/v1:2', '--listen=0.0.0.0:8080']",
        "args: ['--peer=db.shop.svc:5432/orders']",
        "imagePullPolicy: IfNotPresent",
        "imagePullSecrets: [{name: login}]",
        "env: [{name: IMAGE_PULL_POLICY, value: Always}, {name: IMAGE_DIR, value: /var/images}]",
        "args: [--pull-image=false]",
        "spec: {image: logo.png, diskImage: base.qcow2}",
        "spec: {image: 'https://example.com/disk'}",
        "spec: {image: '{{ .Values.image }}', otherImage: $(IMAGE)}",
        "properties: {image: {type: string, description: 'such as hub.test/app:1.0'}}",
    ],
)
def test_other_text_is_no_image(text):
    assert list(kubexm.mentioned_images(yaml.safe_load(text))) == []


def test_only_what_the_bundle_lacks_is_named():
    document = pod(args=["--self=hub.test/main:1", "--a-image=redis:7", "--b=hub.test/b:2"])
    cluster = write_cluster(Path())
    warning = kubexm.unbundled_images([document], cluster, ["redis:7"])
    assert "names hub.test/b:2, outside any container" in warning and "artifacts.images" in warning
    bundled = ["docker.io/library/redis:7", "hub.test/b:2"]
    assert kubexm.unbundled_images([document], cluster, bundled) == ""
    waiving = write_cluster(Path(), artifacts={"skipImages": ["hub.test/b"]})
    assert kubexm.unbundled_images([document], waiving, ["redis:7"]) == ""


@pytest.mark.parametrize(
    ("container", "is_pulled"),
    [
        ({"imagePullPolicy": "Always"}, True),
        ({"image": "hub.test/a:latest"}, True),
        ({"image": "hub.test:5000/a"}, True),
        ({}, False),
        ({"image": "hub.test/a:latest", "imagePullPolicy": "IfNotPresent"}, False),
        ({"image": f"hub.test/a{DIGEST}"}, False),
    ],
)
def test_an_image_that_is_always_pulled_needs_a_registry(container, is_pulled):
    found = problems(pod(**container))
    assert ["would always pull hub.test" in each for each in found] == [True] * is_pulled
    assert problems(pod(**container), registry={"privateRegistry": "r.test"}) == []


@pytest.mark.parametrize(
    ("image", "spec", "can_start"),
    [
        ("hub.test/a", {"registry": {"insecureRegistries": ["hub.test"]}}, True),
        ("hub.test/a", {"registry": {"auths": {"hub.test": {"plainHTTP": True}}}}, True),
        ("hub.test/a", {"registry": {"auths": {"other.test": {"plainHTTP": True}}}}, False),
        ("hub.test/a", {"registry": {"registryMirrors": ["https://mirror.test"]}}, False),
        ("nginx", {"registry": {"registryMirrors": ["https://mirror.test"]}}, True),
        ("hub.test/a", {"artifacts": {"skipImages": ["hub.test/a"]}}, True),
        ("hub.test/a", {"artifacts": {"images": ["hub.test/a"]}}, False),
    ],
)
def test_the_registry_must_be_one_for_that_image(image, spec, can_start):
    assert (problems(pod(image=image), **spec) == []) == can_start


def test_validate_objects_until_the_file_provides_for_them(cli, tmp_path):
    Path("a.yaml").write_text(json.dumps(pod(args=["hub.test/b:2"], imagePullPolicy="Always")))
    addons = [{"name": "app", "sources": {"yaml": {"path": ["a.yaml"]}}}]
    write_cluster(tmp_path, addons=addons)
    status, _, err = cli("validate -f c.json")
    assert status == 2 and "a.yaml: it also names hub.test/b:2" in err
    assert "a.yaml: the kubelet would always pull hub.test/main:1" in err
    write_cluster(tmp_path, addons=addons, registry={"privateRegistry": "r.test"})
    status, _, err = cli("validate -f c.json")
    assert status == 0 and "a.yaml: it also names hub.test/b:2" in err
    provided = {
        "artifacts": {"images": ["hub.test/b:2"]},
        "registry": {"privateRegistry": "r.test"},
    }
    write_cluster(tmp_path, addons=addons, **provided)
    assert cli("validate --strict -f c.json")[0] == 0


def test_no_secret_is_taken_for_an_image():
    secret = {"kind": "Secret", "stringData": {"users": "corp.example/admin:hunter22"}}
    variable = {"name": "IMAGE_PULL_CREDS", "value": "robot:hunter22"}
    assert list(kubexm.mentioned_images([secret, variable])) == []


def test_odd_manifests_are_left_to_kubectl():
    pod = {"kind": "Pod", "items": 3, "containers": [{"image": "app:1\n"}]}
    assert kubexm.manifest_images([pod]) == ["docker.io/library/app:1\n"]
