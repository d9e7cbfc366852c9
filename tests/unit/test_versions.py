"""Which versions go together, which have ended, and what a file's version means."""

import json
from dataclasses import replace
from datetime import date

import pytest
from test_bundle import FILES, write_folder

import kubexm as k
from support.planning import running, write_cluster

TODAY = date(2026, 12, 26)


@pytest.mark.parametrize(
    ("versions", "today", "said"),
    [
        ({"kubernetes": "v1.34.3"}, date(2026, 10, 27), []),
        ({"kubernetes": "v1.34"}, date(2026, 10, 28), ["Kubernetes 1.34 reached its end of life"]),
        ({"containerd": "2.1.5", "kubernetes": ""}, TODAY, ["containerd 2.1 reached"]),
        ({"kubernetes": "v1.36.4"}, TODAY, ["Kubernetes 1.36 is newer than any"]),
        ({"kubernetes": "v1.40.0"}, date(2040, 1, 1), ["Kubernetes 1.40 is newer than any"]),
    ],
)
def test_ended_and_untried_versions_are_told_by_the_date(versions, today, said):
    notes = k.version_notes(versions, today)
    assert len(notes) == len(said) and all(map(str.startswith, notes, said))


def test_the_defaults_had_not_ended_when_they_were_chosen():
    assert not [note for note in k.version_notes(k.DEFAULT_VERSIONS, TODAY) if "end of" in note]
    assert [(1, minor) for minor in k.KUBEADM_IMAGE_TAGS] == list(k.END_OF_LIFE["kubernetes"])


@pytest.mark.parametrize("minor", k.KUBEADM_IMAGE_TAGS)
def test_each_minors_defaults_go_with_it(tmp_path, minor):
    cluster, version = write_cluster(tmp_path), f"v1.{minor}.0"
    assert k.calico_problem(cluster.version_of("calico", version), version) == ""
    before = cluster.version_of("containerd", f"v1.{max(minor - 1, 29)}.0")
    assert k.containerd_problem(before, cluster.version_of("containerd", version), version) == ""
    install = k.Installation(k.make_model(cluster, {}, None, version))
    config = install.control_plane.kubeadm_config(cluster.hosts[0], k.Facts())
    assert ("v1beta3" in config, "v1beta4" in config) == (minor < 31, minor >= 31)
    (kubelet,) = install.kubelet.daemons(cluster.hosts[0])
    assert ("--pod-infra-container-image" in kubelet.generate) == (minor >= 35)


@pytest.mark.parametrize(
    ("old", "new", "kubernetes", "is_supported"),
    [
        ("containerd example.com/containerd/v2 v2.1.5 abc", "2.2.7", "v1.34.3", True),
        ("v1.7.28", "2.3.4", "v1.34.3", True),
        ("v1.7.28", "2.0.5", "v1.33.4", True),
        ("v2.1.5", "2.3.4", "v1.34.3", False),
        ("v1.7.28", "2.1.5", "v1.34.3", False),
        ("", "2.1.9", "v1.36.4", False),
        ("v2.1.5", "", "v1.36.4", True),
    ],
)
def test_containerds_supported_steps(old, new, kubernetes, is_supported):
    assert (k.containerd_problem(old, new, kubernetes) == "") == is_supported


def test_what_a_version_lacks_is_a_mistake_and_what_it_deprecates_a_warning(tmp_path):
    kubernetes = {"version": "v1.37", "proxyMode": "ipvs", "kubeletArgs": ["containerd=/a"]}
    cluster = write_cluster(tmp_path, kubernetes=kubernetes)
    [flag], [ipvs] = cluster.at().reading.deferred, cluster.warnings
    assert "no --containerd from v1.37" in flag.text and "ipvs is deprecated" in ipvs
    cluster = write_cluster(
        tmp_path,
        kubernetes={"version": "v1.30.3"},
        network={"plugin": "calico"},
        artifacts={"versions": {"calico": "3.32.1"}},
    )
    [calico] = cluster.at().reading.deferred
    assert "Calico 3.32.1 needs Kubernetes v1.31" in calico.text


@pytest.mark.parametrize("version", ["", "v1.34", "v1.34.3"])
def test_the_bundle_decides_what_the_file_leaves_open(tmp_path, version):
    cluster = write_cluster(tmp_path, kubernetes={"version": version})
    bundle = k.find_bundle(cluster, write_folder(tmp_path / "b", FILES))
    assert k.make_model(cluster, {}, bundle).version == "v1.34.3"


@pytest.mark.parametrize("version", ["", "v1.33"])
def test_with_no_bundle_the_cluster_decides(tmp_path, version):
    cluster = write_cluster(tmp_path, kubernetes={"version": version})
    model = k.make_model(cluster, running(cluster))
    k.require_known_patch(model)
    assert model.version == "v1.33.4"


def test_a_minor_fits_no_other_and_is_never_guessed(tmp_path):
    cluster = write_cluster(tmp_path, kubernetes={"version": "v1.35"})
    with pytest.raises(k.InputError, match=r"holds Kubernetes v1.34.3, and .* asks for v1.35"):
        k.find_bundle(cluster, write_folder(tmp_path / "b", FILES))
    for states in ({}, running(cluster)):
        with pytest.raises(k.InputError, match=r"names only the minor v1\.35"):
            k.require_known_patch(k.make_model(cluster, states))


@pytest.mark.parametrize(("typed", "read"), [("1.30", "v1.30"), ("v1.36.4", "v1.36.4")])
@pytest.mark.parametrize("name", ["c.yaml", "c.json"])
def test_init_writes_the_version(tmp_path, name, typed, read):
    assert k.main(["init", "192.0.2.1", "--version", typed, "-o", str(tmp_path / name)]) == 0
    assert k.load_cluster(tmp_path / name).kubernetes.version == read


def test_an_unquoted_minor_keeps_its_zero(tmp_path):
    host = json.dumps({"name": "a", "address": "192.0.2.1", "roles": "master"})
    text = f"metadata: {{name: a}}\nspec:\n  hosts: [{host}]\n  kubernetes: {{version: 1.30}}\n"
    (tmp_path / "c.yaml").write_text(text)
    assert k.load_cluster(tmp_path / "c.yaml").kubernetes.version == "v1.30"


@pytest.mark.parametrize("typed", ["latest", "v1.28", "1.36\nx: y"])
def test_init_refuses_what_is_no_version(capsys, typed):
    assert k.main(["init", "192.0.2.1", "--version", typed]) == 2
    assert "kubernetes.version" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("named", "containerd"), [({}, "2.1.5"), ({"containerd": "2.2.7"}, "2.2.7")]
)
def test_a_download_for_a_running_cluster_keeps_its_versions(tmp_path, named, containerd):
    cluster = write_cluster(tmp_path, artifacts={"versions": named}, etcd={"type": "kubeadm"})
    installed = k.Installed("v1.37.0", {"etcd": "registry.k8s.io/etcd:3.6.8-0"})
    states = {
        name: replace(state, record=replace(state.record, installed=installed))
        for name, state in running(cluster).items()
    }
    facts = k.Facts(
        probes={"containerd": "containerd github.com/containerd/containerd/v2 v2.1.5 f"}
    )
    wanted = k.with_running_versions(k.make_model(cluster, states), facts)
    assert wanted.version_of("containerd", "v1.37.0") == containerd
    assert wanted.version_of("etcd-image", "v1.37.0") == "3.6.8-0"
    assert k.with_running_versions(k.make_model(cluster, {}), facts).artifacts.versions == named
