"""The hosts.toml files for each form of registry setting, read by containerd's rules."""

import re
from urllib.parse import urlsplit

import pytest
import tomllib

import kubexm as k
from support.planning import write_cluster

HUB, PRIVATE = "https://registry-1.docker.io/v2", "hub.test:5000"
UNVERIFIED = " unverified"


def api_root(url, table):
    """containerd adds /v2 to a path that does not end in it, unless it is to override that."""
    is_whole = table.get("override_path") or urlsplit(url).path.endswith("/v2")
    return url + ("" if is_whole else "/v2") + (UNVERIFIED if table.get("skip_verify") else "")


@pytest.fixture
def asked(tmp_path):
    """List where containerd looks for a registry's images, in order: its hosts, then its server."""

    def asked(name, **registry):
        cluster = write_cluster(tmp_path, registry=registry)
        files = k.Installation(k.make_model(cluster, {})).runtime.registry_files()
        texts = {file.path.split("/")[-2]: file.text(cluster.hosts[0], k.Facts()) for file in files}
        top = tomllib.loads(texts.get(name, texts.get("_default", "")))
        server = top.get("server", "https://" + re.sub("^docker.io", "registry-1.docker.io", name))
        return k.unique(api_root(*each) for each in [*top.get("host", {}).items(), (server, top)])

    return asked


@pytest.mark.parametrize(
    ("mirror", "roots"),
    [
        ("https://m.test", ["https://m.test/v2"]),
        ("https://m.test/", ["https://m.test/v2"]),
        ("http://m.test:5001", ["http://m.test:5001/v2"]),
        ("https://m.test/v2/", ["https://m.test/v2"]),
        ("https://m.test/v2/proxy", ["https://m.test/v2/proxy"]),
        ("https://m.test/proxy", ["https://m.test/v2/proxy", "https://m.test/proxy/v2"]),
        ("https://m.test/v2x", ["https://m.test/v2/v2x", "https://m.test/v2x/v2"]),
    ],
)
def test_a_mirror_is_asked_before_docker_hub_and_for_nothing_else(asked, mirror, roots):
    assert asked("docker.io", registryMirrors=[mirror]) == [*roots, HUB]
    assert asked("quay.io", registryMirrors=[mirror]) == ["https://quay.io/v2"]


@pytest.mark.parametrize("entry", ["old.test:5000", "http://old.test:5000", "old.test:5000/team"])
def test_an_insecure_registry_is_tried_as_docker_tries_it(asked, entry):
    assert asked("old.test:5000", insecureRegistries=[entry]) == [
        f"{scheme}://old.test:5000/v2{UNVERIFIED}" for scheme in ("https", "http")
    ]


def test_an_insecure_mirror_leaves_docker_hub_verified(asked):
    found = asked("docker.io", registryMirrors=["https://m.test"], insecureRegistries=["m.test"])
    assert found == [f"https://m.test/v2{UNVERIFIED}", HUB]


@pytest.mark.parametrize("path", ["", "/k8s"])
@pytest.mark.parametrize(
    ("trust", "ways"),
    [
        ({}, ["https://{}"]),
        ({"auths": {PRIVATE: {"plainHTTP": True}}}, ["http://{}"]),
        ({"insecureRegistries": [PRIVATE]}, ["https://{} unverified", "http://{} unverified"]),
    ],
)
def test_the_private_registry_serves_upstream_names_first(asked, trust, ways, path):
    roots = [way.format(f"{PRIVATE}/v2{path}") for way in ways]
    registry = {"privateRegistry": PRIVATE + path, **trust}
    assert asked("quay.io", **registry) == [*roots, "https://quay.io/v2"]
    mirrored = asked("docker.io", registryMirrors=["https://m.test"], **registry)
    assert mirrored == [*roots, "https://m.test/v2", HUB]
    if trust:
        assert asked(PRIVATE, **registry) == [way.format(f"{PRIVATE}/v2") for way in ways]


@pytest.mark.parametrize("server", ["docker.io", "index.docker.io", "registry-1.docker.io"])
def test_a_login_for_docker_hub_does_not_hide_the_private_registry(asked, server):
    auths = {server: {"username": "me", "password": "made-up-login", "skipTLSVerify": True}}
    found = asked("docker.io", privateRegistry=PRIVATE, auths=auths)
    assert found == [f"https://{PRIVATE}/v2", HUB + UNVERIFIED]


def test_a_registry_of_renamed_images_is_no_mirror(asked):
    assert asked("docker.io", privateRegistry=PRIVATE, namespaceOverride="flat") == [HUB]
