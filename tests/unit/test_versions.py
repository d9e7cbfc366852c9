"""Which versions go together, which have ended, and what a file's version means."""

import itertools
import json
import re
from dataclasses import replace
from datetime import date
from functools import partial

import pytest
from test_bundle import FILES, write_folder

import kubexm as k
from support.planning import prepare, running, write_cluster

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


STACKED = {"etcd": {"type": "kubeadm"}}
MINORS = list(k.KUBEADM_IMAGE_TAGS)


@pytest.mark.parametrize("minor", MINORS[1:])
def test_the_default_path_obeys_etcds_rule_for_upgrades(tmp_path, minor):
    """etcd leaves 3.5 only from 3.5.32, and 3.6 only from 3.6.11."""
    cluster = write_cluster(tmp_path, **STACKED)
    tags = [cluster.version_of("etcd-image", f"v1.{each}.0") for each in (minor - 1, minor)]
    old, new = map(k.version_tuple, tags)
    assert old <= new and new[1] - old[1] <= 1
    assert old[1] == new[1] or old >= {5: (3, 5, 32), 6: (3, 6, 11)}[old[1]]
    assert k.etcd_step_problem(old, new) == k.etcd_image_problem(tags[1], f"v1.{minor}.0") == ""


@pytest.mark.parametrize(
    ("version", "tag", "kind", "is_refused"),
    [
        ("v1.36", "3.5.32-0", "kubeadm", True),
        ("v1.37.0", "3.5.32-0", "kubeadm", True),
        ("v1.35.2", "3.5.32-0", "kubeadm", False),
        ("v1.36.4", "3.6.5-0", "kubeadm", False),
        ("v1.36.4", "3.5.32-0", "kubexm", False),
    ],
)
def test_kubeadm_1_36_starts_no_etcd_3_5(tmp_path, version, tag, kind, is_refused):
    spec = {"kubernetes": {"version": version}, "artifacts": {"versions": {"etcd-image": tag}}}
    mistakes = write_cluster(tmp_path, etcd={"type": kind}, **spec).at().reading.deferred
    assert [f"etcd image {tag} does not start" in m.text for m in mistakes] == [True] * is_refused


def test_nor_one_that_only_the_bundle_names(tmp_path):
    model = k.make_model(write_cluster(tmp_path, **STACKED), {}, None, "v1.36.4")
    assert k.Installation(model).etcd.problems() == []
    model = replace(model, images={**model.images, "etcd": "registry.k8s.io/etcd:3.5.32-0"})
    [problem] = k.Installation(model).etcd.problems()
    assert "3.5.32-0 does not start under v1.36.4" in problem


def bundled_versions(cluster, version):
    return k.BundleSpec(cluster, version, ["amd64"], cluster.path.parent).versions


@pytest.mark.parametrize("minor", MINORS)
def test_a_stacked_etcd_gets_the_tools_of_its_own_minor(tmp_path, minor):
    cluster, version = write_cluster(tmp_path, **STACKED), f"v1.{minor}.0"
    tools, image = (
        bundled_versions(cluster, version)["etcd"],
        cluster.version_of("etcd-image", version),
    )
    assert k.version_tuple(tools)[:2] == k.version_tuple(image)[:2]
    own = bundled_versions(write_cluster(tmp_path), version)
    assert own["etcd"] == k.DEFAULT_VERSIONS["etcd"]


@pytest.mark.parametrize(
    ("named", "tools"), [({"etcd-image": "3.5.32-0"}, "3.5.33"), ({"etcd": "3.6.1"}, "3.6.1")]
)
def test_the_tools_follow_a_named_image_unless_they_are_named(tmp_path, named, tools):
    cluster = write_cluster(tmp_path, artifacts={"versions": named}, **STACKED)
    assert bundled_versions(cluster, "v1.34.3")["etcd"] == tools


def test_the_1_37_kubelet_has_none_of_cadvisors_18_flags(tmp_path):
    flags = """application-metrics-count-limit boot-id-file container-hints containerd
        containerd-namespace enable-load-reader global-housekeeping-interval log-cadvisor-usage
        machine-id-file event-storage-age-limit event-storage-event-limit"""
    drivers = ("buffer-duration", "db", "host", "password", "secure", "table", "user")
    flags = [*flags.split(), *(f"storage-driver-{each}" for each in drivers)]

    def mistakes(version):
        arguments = dict.fromkeys([*flags, "housekeeping-interval"], "1")
        cluster = write_cluster(tmp_path, kubernetes={"version": version, "kubeletArgs": arguments})
        return " ".join(each.text for each in cluster.at().reading.deferred)

    assert (len(flags), mistakes("v1.36.4")) == (18, "")
    assert sorted(re.findall(r"no --(\S+) from v1.37", mistakes("v1.37.0"))) == sorted(flags)


@pytest.mark.parametrize(
    ("spec", "kernel", "version", "is_waived"),
    [
        ({}, (6, 1), "v1.34.3", False),
        (
            {"kubernetes": {"kubeletConfiguration": {"failCgroupV1": False}}},
            (6, 1),
            "v1.34.3",
            True,
        ),
        ({"preflight": {"skip": ["cgroups"]}}, (6, 1), "v1.34.3", True),
        ({}, (4, 18), "v1.33.5", True),
        ({}, (4, 18), "v1.34.3", False),
    ],
)
def test_a_workers_upgrade_waives_what_a_control_planes_does(
    tmp_path, spec, kernel, version, is_waived
):
    cluster = write_cluster(tmp_path, **spec)
    install = prepare("upgrade", cluster, running(cluster, w={"kernel": kernel}), version)
    plane, worker = cluster.hosts[0], cluster.hosts[-1]
    (kubelet,) = install.kubelet.daemons(worker)
    options = re.findall(r"kubeadm upgrade node (.*?) ?\|\|", kubelet.generate)
    assert options == ["--ignore-preflight-errors=SystemVerification" if is_waived else ""]
    script = install.control_plane.upgrade_script(plane, "/scratch", first=True)
    assert ("SystemVerification" in script) == is_waived


def test_every_default_download_has_a_pin_and_every_pin_is_of_one(tmp_path):
    """Of Kubernetes, only one patch is a default."""
    clusters = [write_cluster(tmp_path), write_cluster(tmp_path, **STACKED)]
    downloads = set()
    for cluster, minor in itertools.product(clusters, MINORS):
        versions = partial(cluster.version_of, kubernetes=f"v1.{minor}.0")
        downloads.update(f"{name} {versions(name)}" for name in ("calico", "flannel"))
        for (name, release), arch in itertools.product(k.RELEASES.items(), k.ARCHITECTURES):
            downloads.add(f"{name} {versions(release.component).lstrip('v')} {arch}")
    # These two, for 1.37, rely on the checksums that are published beside them.
    lacking = {f"{each} {a}" for each in ("crictl 1.37.0", "etcd 3.7.1") for a in k.ARCHITECTURES}
    assert set(k.PINNED_SHA256) == downloads - lacking
    digests = list(k.PINNED_SHA256.values())
    assert len(set(digests)) == len(digests) == len(k._PINS.strip().splitlines())
    assert all(re.fullmatch("[0-9a-f]{64}", each) for each in digests)
