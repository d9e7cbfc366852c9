"""The addons that a file gets by name. Their manifests here are sketches, and not upstream's."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import test_cli
import test_downloads
import yaml
from test_downloads import NGINX, add_image, images, sha256

import kubexm as k
from support.history import HERE
from support.planning import prepare, write_cluster

cli, scratch = test_cli.cli, test_cli.scratch
only_loopback, servers = test_downloads.only_loopback, test_downloads.servers
upstream, site = test_downloads.upstream, test_downloads.site

ROLES = {"a": "master", "w": "worker"}
METALLB = {"name": "metallb", "addresses": ["192.0.2.240-192.0.2.250"]}
BUSYBOX, EVICT = "docker.io/library/busybox:1.37.0", {k.SAFE_TO_EVICT: "true"}
SKETCHES = {
    name: (HERE / "inputs" / Path(k.NAMED_ADDONS[name].url).name).read_text()
    for name in ("local-path", "metrics-server", "metallb")
}


def cluster_with(*addons, roles=ROLES, **spec):
    return write_cluster(Path.cwd(), roles, addons=list(addons), **spec)


# In the file.


def test_a_name_alone_is_an_addon_with_its_hidden_images(cli):
    cluster = cluster_with("local-path", "metrics-server", "traefik", METALLB)
    sources = [(len(each.manifests), len(each.charts)) for each in cluster.addons]
    assert sources == [(1, 0), (1, 0), (0, 1), (1, 0)]
    assert cluster.artifacts.images == [BUSYBOX, "docker.io/library/traefik:v3.7.6"]
    assert cli("validate --strict -f c.json")[0] == 0


def test_init_writes_two_and_shows_two_that_would_pass(cli):
    assert cli("init 192.0.2.1 192.0.2.2 -o init.yaml")[0] == 0
    path, names = Path("init.yaml"), ["local-path", "metrics-server", "metallb", "traefik"]
    assert [each.name for each in k.load_cluster(path).addons] == names[:2]
    before, _, addons = path.read_text().partition("  addons:\n")
    path.write_text(f"{before}  addons:\n{addons.replace('# - ', '- ')}")
    assert [each.name for each in k.load_cluster(path).addons] == names


def test_an_addon_with_sources_is_the_sites_whatever_its_name():
    own = {"name": "metallb", "sources": {"yaml": {"path": ["own.yaml"]}}}
    cluster = cluster_with(own, {**own, "name": "local-path"})
    assert [(each.named, Path(*each.manifests).name) for each in cluster.addons] == [
        (None, "own.yaml")
    ] * 2
    assert cluster.artifacts.images == []
    assert k.Installation(k.make_model(cluster, {})).find(k.MetalLB) is None


def metallb(*addresses):
    return [{"name": "metallb", "addresses": list(addresses)}]


@pytest.mark.parametrize(
    ("addons", "said"),
    [
        (["localpath"], "did you mean local-path"),
        (["traefik", "traefik"], "each addon needs a name of its own"),
        ([{"name": "traefik", "path": "/srv/x"}], "it is only for local-path"),
        ([{"name": "local-path", "replicas": 2}], "only for metrics-server and traefik"),
        ([{"name": "traefik", "namespace": "x"}], "kubexm decides that for traefik"),
        ([{"name": "metrics-server", "replicas": 0}], "replicas: "),
        ([{"name": "local-path", "path": "volumes"}], "path: "),
        (["metallb"], "addresses: is required"),
        (metallb("192.0.2.240-250"), "is not a range such as"),
        (metallb("192.0.2.250-192.0.2.240"), "write 192.0.2.240-192.0.2.250"),
        (metallb("192.0.2.2-192.0.2.9"), "holds an address of w;"),
        (metallb("192.0.2.0/24"), "holds an address of a, w;"),
        (metallb("10.244.255.255"), "holds an address of the pods"),
        (metallb("10.95.0.1-10.96.0.0"), "holds an address of the Services"),
        ([METALLB, {"name": "traefik", "address": "192.0.2.251"}], "is not among the addresses"),
    ],
)
def test_a_mistake_in_a_named_addon_stops_create_and_no_chore(cli, addons, said):
    cluster_with(*addons)
    status, _, err = cli("create --dry-run -f c.json")
    assert status == 2 and "has 1 mistake" in err and said in err, err
    assert cli("backup -o b.tar --dry-run -f c.json")[0] == 0


def test_metallb_may_not_hand_out_the_endpoints_address(cli):
    endpoint = {"internalLoadbalancer": "kube-vip", "address": "192.0.2.245"}
    cluster_with(METALLB, controlPlaneEndpoint=endpoint)
    assert "holds an address of the endpoint" in cli("validate -f c.json")[2]


def test_metrics_server_needs_kubelets_that_it_can_verify():
    plain = {"profile": "none"}
    with pytest.raises(k.InputError, match="kubeletServingCertificates to true"):
        prepare("create", cluster_with("metrics-server", security=plain), {})
    for security in ({}, {**plain, "kubeletServingCertificates": True}):
        install = prepare("create", cluster_with("metrics-server", security=security), {})
        assert install.addons.problems() == []


def test_with_metallb_no_node_answers_for_all_addresses_of_ipvs():
    def ipvs(*addons):
        cluster = cluster_with(*addons, kubernetes={"proxyMode": "ipvs"})
        return k.Installation(k.make_model(cluster, {})).kube_proxy.configuration().get("ipvs")

    assert (ipvs(), ipvs(METALLB)) == (None, {"strictARP": True})


# Their settings.


def edited(addon, published=None, **spec):
    """Return the objects that would be applied, by their kinds."""
    cluster = cluster_with(addon, **spec)
    Path("published.yaml").write_text(published or SKETCHES[cluster.addons[0].name])
    text = k.named_manifest(cluster.addons[0], cluster, k.Source.of(Path("published.yaml")))
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def container_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("keys", "path", "is_default"),
    [
        ({}, "/opt/local-path-provisioner", "true"),
        ({"path": "/srv/volumes", "defaultClass": False}, "/srv/volumes", "false"),
    ],
)
def test_local_path(keys, path, is_default):
    objects = edited({"name": "local-path", **keys})
    settings = objects["ConfigMap"]["data"]
    assert [each["paths"] for each in json.loads(settings["config.json"])["nodePathMap"]] == [
        [path]
    ]
    assert json.loads(settings["helperPod.yaml"])["spec"]["containers"][0]["image"] == BUSYBOX
    assert settings["setup"] == "mkdir"
    assert objects["StorageClass"]["metadata"]["annotations"] == {
        "storageclass.kubernetes.io/is-default-class": is_default
    }
    labels = objects["Namespace"]["metadata"]["labels"]
    assert labels == {"pod-security.kubernetes.io/enforce": "privileged"}


def test_metrics_server():
    spec = edited({"name": "metrics-server", "replicas": 2})["Deployment"]["spec"]
    assert (spec["replicas"], spec["template"]["metadata"]["annotations"]) == (2, EVICT)


def test_metallb_gets_each_form_of_address_as_a_range():
    objects = edited(*metallb("192.0.2.9", "192.0.2.16/28", "192.0.2.240-192.0.2.250"))
    pool, ranges = objects["IPAddressPool"], [(9, 9), (16, 31), (240, 250)]
    assert pool["spec"]["addresses"] == [f"192.0.2.{a}-192.0.2.{b}" for a, b in ranges]
    assert objects["L2Advertisement"]["spec"] == {"ipAddressPools": [pool["metadata"]["name"]]}


@pytest.mark.parametrize(
    ("roles", "args"), [(ROLES, []), ({"a": ["master", "worker"]}, ["--ignore-exclude-lb"])]
)
def test_control_planes_announce_addresses_only_where_there_is_nothing_else(roles, args):
    assert container_of(edited(METALLB, roles=roles)["DaemonSet"])["args"] == args


def test_a_manifest_that_lacks_what_is_edited_is_refused():
    with pytest.raises(k.InputError, match="not the one that this kubexm knows"):
        edited("local-path", SKETCHES["local-path"].replace("config.json", "other.json"))


def traefik_values(keys, **spec):
    cluster = cluster_with({"name": "traefik", **keys}, **spec)
    addons = k.Installation(k.make_model(cluster, {})).addons
    _, set_values, _ = addons.steps_of(cluster.addons[0])
    return json.loads(set_values.content(SimpleNamespace(cache=lambda _: k.Cache())))


def test_the_files_values_for_traefik_lie_over_kubexms():
    keys = {"replicas": 2, "address": "192.0.2.241", "values": ["global.checkNewVersion=true"]}
    values = traefik_values(keys)
    assert values["global"] == {"checkNewVersion": True}
    assert values["deployment"] == {"replicas": 2, "podAnnotations": EVICT}
    assert values["service"]["annotations"] == {"metallb.io/loadBalancerIPs": "192.0.2.241"}
    assert traefik_values({})["global"] == {"checkNewVersion": False}


@pytest.mark.parametrize(
    ("more", "folder"), [({}, "k8s/library"), ({"namespaceOverride": "flat"}, "k8s/flat")]
)
def test_every_image_has_its_name_in_the_private_registry(more, folder):
    registry = {"privateRegistry": "hub.test:5000/k8s", **more}
    objects = edited("local-path", registry=registry)
    helper = json.loads(objects["ConfigMap"]["data"]["helperPod.yaml"])
    assert helper["spec"]["containers"][0]["image"] == f"hub.test:5000/{folder}/busybox:1.37.0"
    assert container_of(objects["Deployment"])["image"] == f"hub.test:5000/{folder}/nginx:1"
    assert traefik_values({}, registry=registry)["image"] == {
        "registry": "hub.test:5000",
        "repository": f"{folder}/traefik",
        "tag": "v3.7.6",
    }


# In a bundle.


@pytest.mark.parametrize("name", k.NAMED_ADDONS)
def test_a_download_that_is_not_the_pinned_one_is_refused(site, upstream, name):
    url = k.NAMED_ADDONS[name].url
    upstream.publish(url, SKETCHES.get(name, "a chart").encode())
    site.spec["addons"] = [METALLB if name == "metallb" else name]
    site.artifacts["images"] = [NGINX]
    assert k.NAMED_ADDONS[name].sha256 in site.refusal()


def test_a_bundle_has_the_manifest_as_published_and_all_its_images(site, upstream, monkeypatch):
    named, published = k.NAMED_ADDONS["local-path"], SKETCHES["local-path"].encode()
    monkeypatch.setitem(k.NAMED_ADDONS, "local-path", replace(named, sha256=sha256(published)))
    upstream.publish(named.url, published)
    add_image(site.folder / "more", BUSYBOX, "amd64")
    upstream.publish_images(site.folder / "more")
    site.spec["addons"] = ["local-path"]
    bundle = site.build()
    assert bundle.files["addons/local-path/0.yaml"].read() == published
    assert set(images(bundle)) == {*test_downloads.CORE, test_downloads.HAPROXY, NGINX, BUSYBOX}
