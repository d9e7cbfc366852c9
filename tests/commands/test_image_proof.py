"""What `images load` makes of a kubelet's words about its test pod."""

import time
from types import SimpleNamespace

import pytest

import kubexm
from kubexm import KubexmError, NotYet
from support.planning import prepare, running, write_cluster

NAMES = ["example.com/app:1", "example.com/app@sha256:00"]
FOUND = {"reason": "CreateContainerConfigError", "message": "configmap not found"}


@pytest.fixture
def proof(tmp_path):
    def make(**spec):
        cluster = write_cluster(tmp_path, **spec)
        return kubexm.ImageProof(prepare("images load", cluster, running(cluster)))

    return make


def status(*states):
    """The kubelet's order is not the pod's."""
    each = [{"name": f"image-{n}", "state": {"waiting": state}} for n, state in enumerate(states)]
    return {"containerStatuses": each[::-1]}


def judge(proof, status, is_late=False):
    memory = {"deadline": time.monotonic() - 1} if is_late else {}
    try:
        proof.judge(SimpleNamespace(memory=memory), NAMES, status)
    except KubexmError as error:
        return "waits" if isinstance(error, NotYet) else str(error)
    return "passes"


def test_it_passes_once_every_name_resolves(proof):
    assert judge(proof(), status(FOUND, FOUND)) == "passes"


@pytest.mark.parametrize(
    ("said", "name", "cause"),
    [
        (status(FOUND, {"reason": "ErrImageNeverPull", "message": "absent"}), 1, "absent"),
        (status({"reason": "InvalidImageName"}, FOUND), 0, "InvalidImageName"),
        (status(FOUND, {"reason": "ContainerCreating"}), 1, "ContainerCreating"),
        (status(FOUND), 1, "no word yet"),
        ({"message": "Pod was rejected"}, 0, "Pod was rejected"),
        ({"containerStatuses": [{"name": "image-0", "state": {"running": {}}}]}, 0, "no word yet"),
    ],
)
def test_anything_else_is_borne_for_a_while_and_then_named(proof, said, name, cause):
    assert judge(proof(), said) == "waits"
    assert judge(proof(), said, is_late=True) == f"its kubelet does not find {NAMES[name]}: {cause}"


def test_a_pull_may_take_long_but_not_fail(proof):
    pulling = proof(registry={"privateRegistry": "hub.example"})
    assert judge(pulling, status(FOUND, {"reason": "ContainerCreating"}), is_late=True) == "waits"
    failed = status(FOUND, {"reason": "ImagePullBackOff"})
    assert judge(pulling, failed, is_late=True).endswith("ImagePullBackOff")


@pytest.mark.parametrize(
    ("spec", "policy"),
    [({}, "Never"), ({"registry": {"privateRegistry": "hub.example"}}, "Always")],
)
def test_its_pod_asks_for_each_name_and_cannot_start(proof, spec, policy):
    proof = proof(**spec)
    pod = proof.pod("uid", proof.install.spec.hosts[-1], NAMES)["spec"]
    assert pod["nodeName"] == "w"
    assert [
        (each["name"], each["image"], each["imagePullPolicy"]) for each in pod["containers"]
    ] == [
        ("image-0", NAMES[0], policy),
        ("image-1", NAMES[1], policy),
    ]
    for each in pod["containers"]:
        assert each["envFrom"] == [{"configMapRef": {"name": proof.objects.name}}]
