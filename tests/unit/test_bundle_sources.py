"""Where a command takes its parts and secrets from, on make-believe hosts."""

import io
import json
import sys
from pathlib import Path

import pytest
from test_signatures import make_key

import kubexm
from support.fleet import Fleet
from support.history import write_bundle
from support.planning import write_cluster

VERSION = "v1.34.3"
UNSET = {"env": "KUBEXM_TEST_UNSET"}
ADDONS = [{"name": "app", "sources": {"yaml": {"path": ["app.yaml"]}}}]
NAMESPACE = "apiVersion: v1\nkind: Namespace\nmetadata: {name: %s}\n"


class Downloading(BaseException):
    """In place of the first request."""


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    def download(*_):
        raise Downloading

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(kubexm, "Web", download)
    write_bundle(kubexm, Path("bundle"), VERSION)
    fleet = Fleet(kubexm, None, VERSION)
    configure(fleet)
    return fleet


def configure(fleet, signers=None, **spec):
    spec["global"] = {"skipPreflight": True, **({"signers": signers} if signers else {})}
    spec.setdefault("security", {"profile": "none"})
    fleet.cluster = write_cluster(Path.cwd(), {"a": "master"}, **spec)


# With no bundle.


@pytest.fixture(params=["create", "upgrade"])
def command(request, fleet):
    if request.param == "upgrade":
        assert fleet.run("create", "--bundle", "bundle") == 0
    configure(fleet, kubernetes={"version": "v1.34.4"})
    return request.param


@pytest.mark.parametrize("typed", ["", "\n", "y\n", "demo\n"])
def test_nothing_is_downloaded_or_changed_without_consent(
    fleet, command, typed, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    assert fleet.run(command) == 2
    err = capsys.readouterr().err
    assert "so this downloads Kubernetes v1.34.4" in err and "Type download to go on" in err
    assert fleet.graph is None


@pytest.mark.parametrize(("typed", "flags"), [("download\n", []), ("", ["--yes"])])
def test_the_word_or_yes_consents(fleet, command, typed, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    with pytest.raises(Downloading):
        fleet.run(command, *flags)
    assert "so this downloads Kubernetes v1.34.4" in capsys.readouterr().err


# Secrets.


@pytest.mark.parametrize(
    "spec",
    [
        {"artifacts": {"proxy": UNSET}},
        {"registry": {"auths": {"hub.test": {"username": "me", "password": UNSET}}}},
    ],
    ids=["proxy", "registry password"],
)
@pytest.mark.parametrize("words", ["backup -o b.tar", "kubeconfig", "status", "delete --yes"])
def test_a_secret_that_is_not_used_is_not_read(fleet, capsys, spec, words):
    assert fleet.run("create", "--bundle", "bundle") == 0
    status = fleet.run("status") if words == "status" else 0  # these hosts run no pods
    configure(fleet, **spec)
    assert fleet.run(*words.split()) == status != 2
    assert UNSET["env"] not in "".join(capsys.readouterr())


def test_create_from_a_bundle_needs_no_proxy(fleet):
    configure(fleet, artifacts={"proxy": UNSET})
    assert fleet.run("create", "--bundle", "bundle") == 0


def test_a_secret_that_the_nodes_get_is_missed_before_any_change(fleet, capsys):
    configure(fleet, registry={"auths": {"hub.test": {"username": "me", "password": UNSET}}})
    assert fleet.run("create", "--bundle", "bundle") == 2
    assert UNSET["env"] in capsys.readouterr().err
    assert fleet.graph is None


# Addons.


@pytest.fixture
def signed(fleet):
    """The digest of the addon's manifest in signed.tar."""
    Path("bundle/addons/app").mkdir(parents=True)
    Path("bundle/addons/app/0.yaml").write_text(NAMESPACE % "signed")
    make_key("maker")
    kubexm.Bundle(Path("bundle")).pack(Path("signed.tar"))
    kubexm.Bundle(Path("signed.tar")).sign(Path("maker"))
    return kubexm.Source.of("bundle/addons/app/0.yaml").sha256[:16]


def uploaded_addon(fleet):
    return [fact.split()[-1] for fact in fleet.facts if "/addons/app/0.yaml 600 " in fact]


def test_with_signers_a_local_file_may_not_replace_the_signed_copy(fleet, signed, capsys):
    Path("app.yaml").write_text(NAMESPACE % "local")
    configure(fleet, "maker.signers", addons=ADDONS)
    assert fleet.run("create", "--bundle", "signed.tar") == 2
    assert "app.yaml differs from the signed copy in signed.tar" in capsys.readouterr().err
    assert fleet.graph is None  # though the preflight is skipped


@pytest.mark.parametrize("is_there", [False, True])
def test_the_signed_copy_is_used_where_the_local_one_is_equal_or_gone(fleet, signed, is_there):
    if is_there:
        Path("app.yaml").write_text(NAMESPACE % "signed")
    configure(fleet, "maker.signers", addons=ADDONS)
    assert fleet.run("create", "--bundle", "signed.tar") == 0
    assert uploaded_addon(fleet) == [signed]


@pytest.mark.usefixtures("signed")
def test_without_signers_the_local_file_comes_first(fleet):
    Path("app.yaml").write_text(NAMESPACE % "local")
    configure(fleet, addons=ADDONS)
    assert fleet.run("create", "--bundle", "signed.tar") == 0
    assert uploaded_addon(fleet) == [kubexm.Source.of("app.yaml").sha256[:16]]


def test_an_image_that_is_always_pulled_fails_the_preflights_check_of_the_bundle(fleet):
    container = {"image": "docker.io/library/haproxy:3.2", "imagePullPolicy": "Always"}
    Path("app.yaml").write_text(json.dumps({"kind": "Pod", "spec": {"containers": [container]}}))
    configure(fleet, addons=ADDONS)
    model = kubexm.make_model(fleet.cluster, {}, kubexm.Bundle(Path("bundle")), VERSION)
    (finding,) = kubexm.check_addons(kubexm.Installation(model))
    assert finding.fatal and "would always pull docker.io/library/haproxy:3.2" in finding.problem


DEPLOYMENT = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "web", "namespace": "shop", "generation": 1},
    "spec": {"replicas": 1},
}


def create_with_a_deployment(fleet, monkeypatch, available, **addon):
    """Gives each wait for the addon's pods: its complaint, or an empty text."""
    status = {"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1}
    live = {**DEPLOYMENT, "status": {**status, "availableReplicas": available}}
    answer, take, waits = fleet.answer, fleet.take, []

    def answering(connector, script, *arguments, **options):
        if "-n shop" in script and " get " in script:
            items = [live] if "Deployment/web" in script else []
            return kubexm.Reply(0, json.dumps({"items": items}), "")
        return answer(connector, script, *arguments, **options)

    def taking(step, context):
        if step.name != "wait for the addons' pods":
            return take(step, context)
        try:
            if not step.precheck(context):
                step.run(context)
            waits.append("")
        except kubexm.KubexmError as error:
            waits.append(f"{type(error).__name__}: {error}")

    fleet.answer, fleet.take = answering, taking
    monkeypatch.setattr(kubexm, "ROLLOUT_PATIENCE", -1)
    Path("app.yaml").write_text(json.dumps(DEPLOYMENT))
    configure(fleet, addons=[{**ADDONS[0], **addon}])
    assert fleet.run("create", "--bundle", "bundle") == 0
    return waits


def test_create_fails_on_an_addon_that_cannot_start(fleet, monkeypatch):
    (outcome,) = create_with_a_deployment(fleet, monkeypatch, available=0)
    assert "web: 0 of 1 pods are available" in outcome and not outcome.startswith("NotYet")


def test_create_is_content_with_an_addon_that_runs(fleet, monkeypatch):
    assert create_with_a_deployment(fleet, monkeypatch, available=1) == [""]


def test_an_addon_may_opt_out_of_the_wait(fleet, monkeypatch):
    assert create_with_a_deployment(fleet, monkeypatch, available=0, wait=False) == []
