"""Building a bundle and pushing it, against servers on the loopback address."""

from __future__ import annotations

import base64
import contextlib
import gzip
import hashlib
import io
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from test_manifests import SKETCHES

import kubexm
from kubexm import Bundle, Source, Status
from lab import stock
from lab.upstream import PASSWORD, USER, Upstream
from support.hosts_keys import RECIPIENT

VERSION = "v1.34.3"
KUBELET = f"https://dl.k8s.io/release/{VERSION}/bin/linux/amd64/kubelet"
PROGRAMS = [
    "kubeadm",
    "kubelet",
    "kubectl",
    "containerd",
    "containerd-shim-runc-v2",
    "ctr",
    "runc",
    "etcd",
    "etcdctl",
    "etcdutl",
]
PLUGINS = ["bridge", "host-local", "loopback", "portmap", "vlan"]
PAUSE, HAPROXY = "registry.k8s.io/pause:3.10.1", "docker.io/library/haproxy:lab"
KUBE_ROUTER = "docker.io/cloudnativelabs/kube-router:v2.11.1"
CORE = [
    KUBE_ROUTER,
    *(
        f"registry.k8s.io/kube-{name}:{VERSION}"
        for name in ("apiserver", "controller-manager", "scheduler", "proxy")
    ),
    PAUSE,
    "registry.k8s.io/coredns/coredns:v1.12.1",
]
ETCD, KUBE_VIP = "registry.k8s.io/etcd:3.6.5-0", "ghcr.io/kube-vip/kube-vip:v1.2.3"
FLANNEL, NGINX = "ghcr.io/flannel-io/flannel:v1", "docker.io/library/nginx:1"
POD = "kind: Pod\nspec: {containers: [{image: 'nginx:1'}]}\n"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def fake_image(name, arch, layer=None, docker=False):
    """A manifest's descriptor, and the blobs by digest."""
    blobs = {}

    def blob(oci_type, docker_type, content):
        big = isinstance(content, Source)
        digest = "sha256:" + (content.sha256 if big else sha256(content))
        blobs[digest] = content
        return {
            "mediaType": "application/vnd." + (docker_type if docker else oci_type),
            "digest": digest,
            "size": content.size if big else len(content),
        }

    layer = blob(
        "oci.image.layer.v1.tar",
        "docker.image.rootfs.diff.tar.gzip",
        layer or f"{name} for {arch}".encode(),
    )
    config = blob(
        "oci.image.config.v1+json",
        "docker.container.image.v1+json",
        json.dumps(
            {
                "architecture": arch,
                "os": "linux",
                "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
            }
        ).encode(),
    )
    kinds = ("oci.image.manifest.v1+json", "docker.distribution.manifest.v2+json")
    return blob(
        *kinds,
        json.dumps(
            {
                "schemaVersion": 2,
                "mediaType": f"application/vnd.{kinds[docker]}",
                "config": config,
                "layers": [layer],
            }
        ).encode(),
    ), blobs


def add_image(folder, name, arch, **options):
    entry, blobs = fake_image(name, arch, **options)
    index = {"manifests": [{**entry, "annotations": {kubexm.IMAGE_NAME: name}}]}
    with open(write(folder / arch / "images" / f"{kubexm.slug(name)}.tar", ""), "wb") as out:
        kubexm.write_tar(
            out,
            [
                ("index.json", json.dumps(index).encode()),
                *(("blobs/" + digest.replace(":", "/"), data) for digest, data in blobs.items()),
            ],
        )


def fake_folder(folder, architectures=("amd64", "arm64")):
    for arch in architectures:
        for name in [
            *(f"bin/{each}" for each in [*PROGRAMS, "helm"]),
            *(f"cni/{each}" for each in PLUGINS),
        ]:
            write(folder / arch / name, f"{name} for {arch}\n" * 1000)
        for name in (*CORE, HAPROXY, ETCD, KUBE_VIP, FLANNEL, NGINX):
            add_image(folder, name, arch, docker=name == PAUSE)
    write(folder / "manifests/flannel.yaml", SKETCHES["flannel"])
    return folder


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Whatever goes wrong, no name is looked up and no other machine is asked."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host == "127.0.0.1", f"a request for {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr(socket, "getfqdn", lambda name: name)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(kubexm, "TRANSFER_RETRY", kubexm.RetryPolicy(attempts=4, delay=0.01))
    # Reading the system's CAs takes longer than all else in a small download.
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = fake_folder(tmp_path_factory.mktemp("stock"))
    add_image(folder, "quay.io/only/amd64:1", "amd64")
    with Upstream(folder) as upstream:
        yield upstream


@pytest.fixture
def upstream(servers):
    servers.forget_requests()
    return servers


class Site:
    """A cluster file and a cache."""

    def __init__(self, folder, upstream):
        self.folder, self.events = folder, []
        self.spec = {
            "hosts": [{"name": "a", "address": "192.0.2.11", "roles": ["control-plane"]}],
            **upstream.settings(private=True),
        }
        self.spec["registry"]["privateRegistry"] += "/" + sha256(bytes(folder))[:8]
        self.artifacts, self.registry = self.spec["artifacts"], self.spec["registry"]

    def cluster(self):
        document = {"metadata": {"name": "test"}, "spec": self.spec}
        return kubexm.load_cluster(write(self.folder / "cluster.json", json.dumps(document)))

    def allow_plain(self, *servers):
        self.registry["auths"].update({each.host: {"plainHTTP": True} for each in servers})

    def order(self, *architectures):
        return kubexm.BundleSpec(
            self.cluster(), VERSION, architectures or ["amd64"], self.folder / "cache"
        )

    def run(self, pipeline, config):
        builder = kubexm.RuntimeBuilder(
            config, [], self.folder / "work", recorder=kubexm.Recorder(self.events.append)
        )
        with builder.build() as runtime:
            return kubexm.Engine().execute(runtime, pipeline.plan(runtime.task_context()))

    def build(self, *architectures):
        order = self.order(*architectures)
        assert failures(self.run(kubexm.BUILD_BUNDLE, order)) == ""
        return Bundle(order.folder)

    def refusal(self, *architectures):
        """What a build fails with, without a second attempt."""
        message = failures(self.run(kubexm.BUILD_BUNDLE, self.order(*architectures)))
        assert not [event for event in self.events if event.kind == "retry"]
        return message

    def push(self, bundle):
        """For each image, whether it was there already."""
        result = self.run(kubexm.PUSH_BUNDLE, (self.cluster(), bundle))
        assert failures(result) == ""
        return [each.host_results["control-node"].skipped for each in result.node_results.values()]

    def store(self):
        cluster = self.cluster()
        context = SimpleNamespace(stopping=threading.Event(), emit=lambda *_, **__: None)
        return kubexm.Store(
            self.folder / "cache", kubexm.Web(context, cluster.registry, cluster.artifacts)
        )

    def pull(self, image):
        store = self.store()
        return kubexm.Repository(store.web, image).pull(store, "amd64")


@pytest.fixture
def site(tmp_path, upstream):
    return Site(tmp_path, upstream)


def failures(result):
    return "\n".join(
        each.message for each in result.node_results.values() if each.status is Status.FAILED
    )


def images(bundle, arch="amd64"):
    return sorted(image.name for image in bundle.images[arch])


def asked(upstream, url):
    return [
        (each.status, each.range)
        for each in upstream.requests()
        if each.path == url[len("https:/") :]
    ]


def fetched(upstream):
    """What was downloaded, apart from the checksums and image manifests that name the rest."""
    return [
        each.path
        for each in upstream.requests()
        if each.status < 300 and not re.search(r"sha256(sums?)?$|/manifests/", each.path, re.I)
    ]


def skopeo(*argv):
    return subprocess.run(
        ["skopeo", "--insecure-policy", *map(str, argv)], check=True, stdout=subprocess.PIPE
    ).stdout


@contextlib.contextmanager
def scripted(answer):
    """A plain HTTP server. `answer` takes a request, and gives a status, headers and a body."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self)
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def do_CONNECT(self):
            seen.append(self)
            host, port = self.path.split(":")
            with socket.create_connection((host, int(port))) as far, contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                other = {far: self.connection, self.connection: far}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[end].sendall(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{server.server_address[1]}"
        try:
            yield SimpleNamespace(host=host, url=f"http://{host}", seen=seen)
        finally:
            server.shutdown()


# What a bundle holds.


def test_a_bundle_holds_what_upstream_published(site, upstream, pyz):
    bundle = site.build("amd64", "arm64")
    for arch in ("amd64", "arm64"):
        assert images(bundle, arch) == sorted([*CORE, HAPROXY])
        for folder, names in (("bin", PROGRAMS), ("cni", PLUGINS)):
            paths = {f"{arch}/{folder}/{name}" for name in names}
            published = {name: (upstream.folder / name).read_bytes() for name in paths}
            if folder == "bin":
                published[f"{arch}/bin/crictl"] = (upstream.root / "crictl").read_bytes()
            assert {
                name: each.read() for name, each in bundle.folder(f"{arch}/{folder}").items()
            } == published
    assert bundle.files["kubexm.pyz"].read() == pyz.read_bytes()
    assert sum(event.detail for event in site.events if event.kind == "transfer") > 500_000
    bundle.pack(site.folder / "bundle.tar", site.order().versions)
    packed = Bundle(site.folder / "bundle.tar")
    packed.verify()
    assert (packed.version, packed.index["versions"]["etcd"]) == (VERSION, "3.5.30")


def test_a_minor_is_built_as_its_newest_patch(site, upstream, capsys):
    url, output = "https://dl.k8s.io/release/stable-1.34.txt", site.folder / "b.tar"
    site.spec["kubernetes"] = {"version": "1.34"}
    build = ["bundle", "build", "-f", str(site.cluster().path), "-o", str(output)]
    upstream.publish(url, b"<html>Log in to the proxy</html>")
    assert kubexm.main(build) == 1
    assert "names no release of v1.34" in capsys.readouterr().err
    upstream.publish(url, b"v1.34.3\n")
    assert kubexm.main(build) == 0
    assert Bundle(output).version == "v1.34.3"


def test_an_image_for_another_platform_is_found_by_its_own_config(tmp_path):
    add_image(tmp_path, PAUSE, "arm64")
    Bundle(tmp_path).verify()
    (tmp_path / "arm64").rename(tmp_path / "amd64")
    with pytest.raises(
        kubexm.InputError, match=r"pause:3.10.1 in amd64/.* is for arm64, not amd64"
    ):
        Bundle(tmp_path).verify()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b'{"errors": [{"code": "DENIED", "message": "no project"}]}', "(DENIED: no project);"),
        (b'{"errors": 7}', "403 Forbidden;"),
        (b"<html>", "403 Forbidden;"),
    ],
)
def test_a_registrys_own_words_are_shown(site, body, said):
    with scripted(lambda _: (403, {}, body)) as server, pytest.raises(kubexm.Refused) as refusal:
        site.allow_plain(server)
        site.store().web.open(f"{server.url}/v2/a/manifests/b")
    assert said in str(refusal.value)


@pytest.mark.lab
def test_python_3_13_takes_a_plain_private_ca(site, pyz):
    site.spec["kubernetes"] = {"version": VERSION}
    build = ["bundle", "build", "-f", site.cluster().path, "-o", site.folder / "b.tar"]
    authority = subprocess.check_output(
        ["openssl", "x509", "-text", "-in", site.artifacts["caFile"]]
    )
    assert b"X509v3 Key Usage" not in authority
    subprocess.run([stock.python("3.13"), pyz, *build], check=True, capture_output=True)


def test_a_running_zipapp_copies_itself(pyz, tmp_path):
    mine = tmp_path / "mine.pyz"
    mine.write_bytes(b"#!/opt/python\n" + pyz.read_bytes())
    script = (
        "import io, sys; sys.path.insert(0, sys.argv[1]); import kubexm; out = io.BytesIO(); "
        "kubexm.write_zipapp(out); sys.stdout.buffer.write(out.getvalue())"
    )
    assert subprocess.check_output([sys.executable, "-I", "-c", script, mine]) == mine.read_bytes()


@pytest.mark.parametrize(
    ("spec", "extra"),
    [
        ({"etcd": {"type": "kubeadm"}}, [ETCD, HAPROXY]),
        ({"controlPlaneEndpoint": {"address": "192.0.2.9"}}, []),
        (
            {"controlPlaneEndpoint": {"address": "192.0.2.9", "internalLoadbalancer": "kube-vip"}},
            [KUBE_VIP],
        ),
    ],
)
def test_the_cluster_decides_the_images(site, spec, extra):
    site.spec.update(spec)
    assert sorted(site.order().images) == sorted([*CORE, *extra])


@pytest.mark.parametrize(
    ("network", "is_pulled"),
    [
        ({"plugin": "flannel"}, True),
        *(({"policy": each}, False) for each in ("none", "ignore", "external")),
        *(({"plugin": each}, False) for each in ("calico", "none")),
    ],
)
def test_kube_router_is_pulled_only_where_it_would_run(site, network, is_pulled):
    site.spec["network"] = network
    assert (KUBE_ROUTER in site.order().images) == is_pulled


def test_a_dry_run_touches_nothing(site, upstream):
    site.spec.update(
        network={"plugin": "calico"},
        addons=[{"name": "a", "sources": {"yaml": {"path": ["absent.yaml"]}}}],
    )
    runtime = kubexm.RuntimeBuilder(site.order(), [], site.folder / "work").offline()
    graph = kubexm.BUILD_BUNDLE.plan(runtime.task_context())
    kubexm.Engine().execute(runtime, graph, dry_run=True)
    assert sum(node.step.expands for node in graph.nodes) == 2
    assert [bool(node.parents) for node in graph.nodes].count(True) == 1  # all else is parallel
    assert (upstream.requests(), os.listdir(site.folder)) == ([], ["cluster.json"])


def test_extras_arrive_and_leave_nothing_stale(site, upstream):
    manifest = write(site.folder / "pod.yaml", POD)
    old = write(site.folder / "debs/old.deb", "old")
    write(site.folder / "charts/web/Chart.yaml", "name: web")
    values = upstream.publish("https://files.example/values.yaml", b"a: 1")
    site.artifacts.update(images=[ETCD], packages={"amd64/debian-12": "debs", "arm64/a-1": "no"})
    site.spec.update(
        network={"plugin": "flannel"},
        addons=[
            {
                "name": "web",
                "findImages": False,
                "sources": {
                    "chart": {"name": "web", "path": "charts", "valuesFile": values},
                    "yaml": {"path": ["pod.yaml"]},
                },
            }
        ],
    )
    bundle = site.build()
    assert images(bundle) == sorted([*CORE, HAPROXY, ETCD, FLANNEL, NGINX])
    assert bundle.text("manifests/flannel.yaml") == SKETCHES["flannel"]
    assert {"amd64/bin/helm", "amd64/packages/debian-12/old.deb"} <= bundle.files.keys()
    names = ["addons/web/chart.tgz", "addons/web/values.yaml", "addons/web/0.yaml"]
    assert list(kubexm.addon_locations(site.cluster().addons[0])) == names
    assert bundle.folder("addons").keys() == set(names)

    manifest.write_text("kind: Namespace")
    old.rename(old.with_name("new.deb"))
    upstream.forget_requests()
    bundle = site.build()
    assert NGINX not in images(bundle)
    assert list(bundle.folder("amd64/packages")) == ["amd64/packages/debian-12/new.deb"]
    assert bundle.text("addons/web/0.yaml") == "kind: Namespace"
    # These two have no published checksum by which the cache could know them.
    assert sorted(Path(each).name for each in fetched(upstream)) == [
        "kube-flannel.yml",
        "values.yaml",
    ]


def test_what_is_missing_is_named(site):
    site.artifacts.update(
        images=["quay.io/only/amd64:1", "nginx:404"], packages={"arm64/debian-12": "nowhere"}
    )
    site.spec["addons"] = [{"name": "a", "sources": {"yaml": {"path": ["absent.yaml"]}}}]
    message = site.refusal("arm64")
    for part in (
        "amd64:1 is not published for linux/arm64",
        "nginx/manifests/404 answered 404",
        "no .deb or .rpm file in",
        "absent.yaml",
    ):
        assert part in message


def test_skopeo_reads_our_archives(site):
    bundle = site.build("arm64")
    for image in bundle.images["arm64"]:
        if image.name in (PAUSE, HAPROXY):  # in Docker's format and in OCI's
            archive = f"oci-archive:{bundle.path / image.archive}"
            assert json.loads(skopeo("inspect", archive))["Architecture"] == "arm64"
            skopeo("copy", archive, f"dir:{site.folder / kubexm.short_name(image.name)}")


# Charts.


def test_a_chart_folder_packs_the_same_each_time(site):
    chart = site.folder / "web"
    for name in ("Chart.yaml", "templates/a.yaml", "templates/a.bak", "notes/b", ".git/HEAD"):
        write(chart / name, name)
    write(chart / ".helmignore", "# litter\n*.bak\nnotes/\n")
    site.spec["addons"] = [
        {
            "name": "web",
            "sources": {
                "chart": {"name": "web", "path": "web", "valuesFile": "absent.yaml"},
                "yaml": {"path": ["https://files.example/a.yaml"]},
            },
        }
    ]
    (addon,) = site.cluster().addons
    ((name, first),) = kubexm.local_addon_files(addon, site.folder / "one").items()
    os.utime(chart / "Chart.yaml", (1, 1))
    assert kubexm.local_addon_files(addon, site.folder / "two")[name].sha256 == first.sha256
    with tarfile.open(first.path) as tar:
        assert tar.getnames() == ["chart/.helmignore", "chart/Chart.yaml", "chart/templates/a.yaml"]


@pytest.mark.parametrize(("version", "expected"), [("1.9.0", "1.9.0"), ("", "1.10.0"), ("7", "")])
def test_a_chart_is_found_in_an_index_of_any_size(site, upstream, version, expected):
    def release(number):
        upstream.publish(f"https://files.example/repo/web-{number}.tgz", number.encode())
        return {
            "annotations": {"changes": "- one\n\n- web:\n"},
            "version": number,
            "digest": sha256(number.encode()),
            "urls": [f"web-{number}.tgz"],
        }

    index = yaml.safe_dump(
        {
            "apiVersion": "v1",
            "generated": "today",
            "entries": {
                "a": [{"description": "FILLER", "version": "1.9.0"}],
                "web": [release(number) for number in ("2.0.0-rc.1", "1.10.0", "1.9.0")],
                "web-2": [release("3.0.0")],
            },
        }
    )
    filler = ("\n      " + "x" * 1000) * (17_000 if version == "1.9.0" else 1)
    upstream.publish(
        "https://files.example/repo/index.yaml", index.replace("FILLER", filler).encode()
    )
    site.spec["addons"] = [
        {
            "name": "web",
            "findImages": False,
            "sources": {
                "chart": {
                    "name": "web",
                    "repo": "https://files.example/repo",
                    **({"version": version} if version else {}),
                }
            },
        }
    ]
    if expected:
        assert site.build().text("addons/web/chart.tgz") == expected
        upstream.forget_requests()
        site.build()
        assert fetched(upstream) == ["/files.example/repo/index.yaml"]
    else:
        assert "lists no chart web 7" in site.refusal()


# Faults and the cache.


@pytest.mark.parametrize(
    ("faults", "statuses"),
    [
        (["cut", "cut"], [200, 206, 206]),
        (["cut", "ignore range"], [200, 200]),
        ([429, 503], [429, 503, 200]),
    ],
)
def test_a_download_is_retried_and_resumed(site, upstream, faults, statuses):
    upstream.misbehave(KUBELET, *faults)
    content = upstream.path(KUBELET).read_bytes()
    assert site.build().files["amd64/bin/kubelet"].read() == content
    requests = asked(upstream, KUBELET)
    assert [status for status, _ in requests] == statuses
    assert requests[1][1] == (f"bytes={len(content) // 2}-" if faults[0] == "cut" else "")


def test_404_is_not_retried_and_the_next_build_fetches_only_that(site, upstream):
    upstream.misbehave(KUBELET, 404)
    assert "kubelet answered 404" in site.refusal()
    upstream.forget_requests()
    site.build()
    assert fetched(upstream) == [KUBELET[len("https:/") :]]


@contextlib.contextmanager
def altered(path, content):
    original = path.read_bytes()
    path.write_bytes(content(original))
    try:
        yield
    finally:
        path.write_bytes(original)


def test_a_wrong_checksum_is_fatal(site, upstream):
    layer = upstream.blob(sha256(f"{HAPROXY} for amd64".encode()))
    with altered(upstream.path(KUBELET + ".sha256"), lambda _: b"0" * 64), altered(
        layer, bytes.upper
    ):
        assert site.refusal().count("has the wrong checksum") == 2
    assert asked(upstream, KUBELET) == [(200, "")]
    assert not (site.order().folder / "amd64/bin/kubelet").exists()
    site.build()


def test_the_stand_ins_are_published_under_no_pinned_version(upstream):
    pinned = {tuple(name.split()[:2]) for name in kubexm.PINNED_SHA256}
    assert pinned & set(upstream.versions.items()) == set()


def test_a_mirror_cannot_supply_both_a_default_file_and_its_checksum(site, upstream):
    del site.artifacts["versions"]["runc"]
    version, forged = site.order().versions["runc"], b"not runc"
    release = f"https://github.com/opencontainers/runc/releases/download/v{version}"
    upstream.publish(f"{release}/runc.amd64", forged)
    upstream.publish(f"{release}/runc.sha256sum", f"{sha256(forged)}  runc.amd64\n".encode())
    refusal = site.refusal()
    assert "runc.amd64 has the wrong checksum" in refusal
    assert kubexm.PINNED_SHA256[f"runc {version} amd64"] in refusal
    assert not (site.order().folder / "amd64/bin/runc").exists()


def test_nor_another_manifest_for_a_default_network(site, upstream):
    del site.artifacts["versions"]["flannel"]
    site.spec["network"] = {"plugin": "flannel"}
    version = site.order().versions["flannel"]
    url = f"https://github.com/flannel-io/flannel/releases/download/v{version}/kube-flannel.yml"
    upstream.publish(url, SKETCHES["flannel"].encode())
    assert "kube-flannel.yml has the wrong checksum" in site.refusal()


def test_a_file_that_matches_its_pin_needs_no_published_checksum(site, upstream, monkeypatch):
    content = upstream.path(KUBELET).read_bytes()
    monkeypatch.setitem(kubexm.PINNED_SHA256, f"kubelet {VERSION[1:]} amd64", sha256(content))
    assert site.build().files["amd64/bin/kubelet"].read() == content
    assert asked(upstream, KUBELET + ".sha256") == []


@pytest.mark.parametrize(
    "leftover", [lambda whole: whole, lambda whole: b"rubbish", lambda whole: whole + b"more"]
)
def test_what_a_killed_build_left_does_no_harm(site, upstream, leftover):
    content = upstream.path(KUBELET).read_bytes()
    write(site.folder / f"cache/drafts/{sha256(content)}.part", leftover(content).decode())
    assert site.build().files["amd64/bin/kubelet"].read() == content


def test_a_second_build_asks_only_for_digests_unless_the_cache_is_damaged(site, upstream):
    site.build().pack(site.folder / "first.tar")
    upstream.forget_requests()
    site.build()
    assert fetched(upstream) == []
    (site.order().folder / "amd64/bin/kubelet").write_text("damaged")  # a link into the cache
    site.build().pack(site.folder / "second.tar")
    assert fetched(upstream) == [KUBELET[len("https:/") :]]
    assert (site.folder / "first.tar").read_bytes() == (site.folder / "second.tar").read_bytes()


def test_a_rebuild_follows_a_tag_that_has_moved(site, upstream):
    name = "quay.io/moving/app:1"
    site.artifacts["images"] = [name]
    for layer in (b"the first layer", b"the second layer"):
        add_image(site.folder / "pushed", name, "amd64", layer=layer)
        upstream.publish_images(site.folder / "pushed")
        bundle = site.build()
        (image,) = [each for each in bundle.images["amd64"] if each.name == name]
        assert layer in bundle.files[image.archive].read()


def test_a_rebuild_follows_a_url_whose_content_has_changed(site, upstream):
    url = "https://files.example/moving.yaml"
    site.spec["addons"] = [{"name": "a", "sources": {"yaml": {"path": [url]}}}]
    for text in (POD, "kind: Namespace\n"):
        upstream.publish(url, text.encode())
        bundle = site.build()
        assert bundle.text("addons/a/0.yaml") == text
        assert (NGINX in images(bundle)) == (text == POD)


def test_a_rebuild_follows_a_program_that_was_published_again(site, upstream):
    site.build()
    with altered(upstream.path(KUBELET), lambda _: b"patched"), altered(
        upstream.path(KUBELET + ".sha256"), lambda _: sha256(b"patched").encode()
    ):
        assert site.build().text("amd64/bin/kubelet") == "patched"


def test_a_rebuild_follows_a_chart_that_was_published_again(site, upstream):
    repo = "https://files.example/moving"
    chart = kubexm.Chart(name="web", repo=repo, version="1.0.0")
    for content in (b"first", b"second"):
        release = {"version": "1.0.0", "urls": ["web.tgz"], "digest": sha256(content)}
        upstream.publish(f"{repo}/web.tgz", content)
        upstream.publish(f"{repo}/index.yaml", json.dumps({"entries": {"web": [release]}}).encode())
        assert kubexm.download_chart(site.store(), chart).read() == content


def test_the_cache_does_not_stand_in_for_a_source_that_is_gone(site, upstream):
    url = upstream.publish("https://files.example/gone.yaml", POD.encode())
    site.spec["addons"] = [{"name": "a", "sources": {"yaml": {"path": [url]}}}]
    site.build()
    upstream.path(url).unlink()
    assert "gone.yaml answered 404" in site.refusal()


def test_builds_at_once_share_the_downloads(site, upstream):
    def build(number, order):
        assert failures(site.run(kubexm.BUILD_BUNDLE, order)) == ""
        Bundle(order.folder).pack(site.folder / f"{number}.tar")
        return list(Bundle(site.folder / f"{number}.tar").images)

    with ThreadPoolExecutor(3) as threads:
        built = threads.map(build, range(3), [site.order(), site.order(), site.order("arm64")])
        assert list(built) == [["amd64"], ["amd64"], ["arm64"]]
    assert asked(upstream, KUBELET) == [(200, "")]


def test_stopping_ends_a_download(site):
    with scripted(lambda _: (store.web.c.stopping.set(), (200, {}, b"data"))[1]) as server:
        site.allow_plain(server)
        store = site.store()
        with pytest.raises(kubexm.Interrupted):
            store.download(server.url, sha256(b"data"))
    assert not store.get(sha256(b"data"))


# TLS, logins and proxies.


def test_an_unknown_ca_and_a_wrong_login_are_fatal(site, upstream):
    del site.artifacts["caFile"]
    site.registry["auths"][upstream.registry]["password"] = "not-the-password"
    message = site.refusal()
    assert f"the certificate of {upstream.file_server} is not trusted" in message
    assert "answered 401" in message


@pytest.mark.parametrize("by_list", [False, True])
def test_verification_can_be_waived(site, upstream, by_list):
    del site.artifacts["caFile"]
    site.registry.update(
        insecureRegistries=[upstream.registry] if by_list else [],
        auths={
            upstream.registry: {
                "username": USER,
                "password": PASSWORD,
                "skipTLSVerify": not by_list,
            }
        },
    )
    assert site.pull(f"{upstream.registry}/{PAUSE}").size


@pytest.mark.parametrize("in_file", [True, False])
def test_a_proxy_is_used(site, upstream, monkeypatch, in_file):
    with scripted(None) as proxy:
        url = f"http://me:proxy-password@{proxy.host}"
        site.artifacts.update(proxy=url) if in_file else monkeypatch.setenv("https_proxy", url)
        assert site.store().fetch(KUBELET, KUBELET + ".sha256").size
    assert {(each.path, each.headers["Proxy-Authorization"]) for each in proxy.seen} == {
        (upstream.file_server, "Basic " + base64.b64encode(b"me:proxy-password").decode())
    }


@pytest.mark.parametrize("way", ["plainHTTP", "insecureRegistries"])
def test_tokens_are_renewed_and_never_follow_a_redirect(site, way):
    entry, blobs = fake_image("a", "amd64")
    blobs["1"] = json.dumps(
        {
            "manifests": [
                {"digest": "sha256:0", "platform": {"os": "unknown", "architecture": "unknown"}},
                {**entry, "platform": {"os": "linux", "architecture": "amd64"}},
            ]
        }
    ).encode()
    tokens = []

    def issue(request):
        assert request.path == "/token?service=a%2Cb&scope=repository%3Aa%3Apull"
        assert request.headers["Authorization"] == "Basic " + base64.b64encode(b"me:mine").decode()
        tokens.append(f"token-{len(issuer.seen)}")
        return 200, {}, json.dumps({"access_token": tokens[-1]}).encode()

    def guard(request):
        if tokens and request.headers["Authorization"] == f"Bearer {tokens.pop()}":  # good once
            return 308, {"Location": storage.url + request.path}, b""
        return (
            401,
            {
                "WWW-Authenticate": f'Bearer realm="{issuer.url}/token",service="a,b",'
                'scope="repository:a:pull"'
            },
            b"",
        )

    def serve(request):
        return 200, {}, blobs[request.path.rpartition("/")[2]]

    with scripted(issue) as issuer, scripted(serve) as storage, scripted(guard) as registry:
        site.registry.update(insecureRegistries=[] if way == "plainHTTP" else [registry.host])
        site.registry["auths"][registry.host] = {
            "username": "me",
            "password": "mine",
            "plainHTTP": way == "plainHTTP",
        }
        site.allow_plain(issuer, storage)
        archive = site.pull(f"{registry.host}/a:1")
        assert [each.headers["Authorization"] for each in storage.seen] == [None] * 4
        assert kubexm.DOCKER_MANIFEST in storage.seen[0].headers["Accept"]
        blobs[entry["digest"]] += b" "
        with pytest.raises(kubexm.Refused, match="wrong checksum"):
            site.pull(f"{registry.host}/a:1")
    with tarfile.open(fileobj=io.BytesIO(archive.read())) as tar:
        assert json.load(tar.extractfile("index.json"))["manifests"][0]["digest"] == entry["digest"]


@pytest.mark.parametrize("source", ["manifest", "values", "chart", "repo", "mirror"])
def test_an_http_source_needs_plain_http(site, source):
    index = {"entries": {"web": [{"version": "1.0.0", "urls": ["web.tgz"]}]}}

    def answer(request):
        return (
            200,
            {},
            json.dumps(index).encode() if "index" in request.path else b"kind: Namespace",
        )

    write(site.folder / "web/Chart.yaml", "name: web")
    with scripted(answer) as server:
        sources = {
            "manifest": {"yaml": {"path": [f"{server.url}/a.yaml"]}},
            "values": {"chart": {"path": "web", "valuesFile": f"{server.url}/values.yaml"}},
            "chart": {"chart": {"path": f"{server.url}/web.tgz"}},
            "repo": {"chart": {"name": "web", "repo": server.url}},
            "mirror": {"yaml": {"path": ["https://files.example/a.yaml"]}},
        }[source]
        site.artifacts["mirrors"]["files.example"] = server.url
        site.spec["addons"] = [{"name": "web", "sources": sources}]
        if "chart" in sources:
            site.spec["addons"][0]["findImages"] = False
        assert f"set plainHTTP: true for {server.host} in registry.auths" in site.refusal()
        assert server.seen == []
        site.allow_plain(server)
        assert b"kind: Namespace" in [
            each.read() for each in site.build().folder("addons").values()
        ]


def test_a_redirect_may_not_lead_to_a_server_without_plain_http(site):
    with scripted(None) as far, scripted(lambda _: (302, {"Location": far.url}, b"")) as near:
        site.allow_plain(near)
        with pytest.raises(kubexm.Refused, match=f"not encrypted.* {far.host} "):
            site.store().web.open(near.url)
    assert (len(near.seen), far.seen) == (1, [])


def test_a_login_goes_to_no_token_service_without_plain_http(site):
    def guard(_):
        return 401, {"WWW-Authenticate": f'Bearer realm="{issuer.url}/token"'}, b""

    with scripted(None) as issuer, scripted(guard) as registry:
        login = {"username": "me", "password": "my-password", "plainHTTP": True}
        site.registry["auths"][registry.host] = login
        with pytest.raises(kubexm.Refused, match="not encrypted"):
            site.pull(f"{registry.host}/a:1")
    assert issuer.seen == []


def test_a_redirect_may_not_drop_tls(site, upstream):
    url = "https://files.example/moved"
    with scripted(None) as plain:
        upstream.misbehave(url, plain.url)
        with pytest.raises(kubexm.Refused, match="not encrypted"):
            site.store().fetch(url)
    assert (asked(upstream, url), plain.seen) == ([(302, "")], [])


def test_an_unset_proxy_stops_a_build_before_any_request(site, upstream, capsys):
    site.artifacts["proxy"] = {"env": "KUBEXM_TEST_UNSET"}
    output = site.folder / "b.tar"
    assert kubexm.main(["bundle", "build", "-f", str(site.cluster().path), "-o", str(output)]) == 2
    assert "KUBEXM_TEST_UNSET" in capsys.readouterr().err
    assert (upstream.requests(), output.exists()) == ([], False)


def test_a_url_may_not_hold_a_login(site):
    web = site.store().web
    with scripted(None) as server, pytest.raises(kubexm.Refused) as refusal:
        web.open(f"http://me:hidden@{server.host}/a")
    assert "hidden" not in str(refusal.value)


# Pushing.


def test_push_loads_the_registry_once(site, upstream):
    site.build("amd64", "arm64").pack(site.folder / "bundle.tar")
    bundle, private = Bundle(site.folder / "bundle.tar"), site.registry["privateRegistry"]
    assert site.push(bundle) == [False] * 8
    shutil.copy(upstream.ca_file, write(site.folder / "certs/ca.crt", ""))
    for arch, name in (("amd64", "pause:3.10.1"), ("arm64", "library/haproxy:lab")):
        config = skopeo(
            "--override-arch",
            arch,
            "inspect",
            "--config",
            "--cert-dir",
            site.folder / "certs",
            f"--creds={USER}:{PASSWORD}",
            f"docker://{private}/{name}",
        )
        assert json.loads(config)["architecture"] == arch
    assert site.push(bundle) == [True] * 8
    assert site.push(site.build("amd64")) == [True] * 8  # and so keeps arm64


def test_images_pinned_by_digest(site):
    single = "docker.io/library/nginx@" + fake_image(NGINX, "amd64")[0]["digest"]
    index = kubexm.Repository(site.store().web, FLANNEL).manifest("v1").digest
    site.artifacts["images"] = [single, f"{FLANNEL}@{index}"]
    site.push(site.build())
    (notice,) = [event.text for event in site.events if event.kind == "notice"]
    assert site.pull(notice.split()[-2]).size
    assert site.pull(kubexm.private_image_name(site.cluster().registry, single)).size


def test_push_needs_a_registry_and_distinct_names(site):
    folder = fake_folder(site.folder / "bundle", ["amd64"])
    add_image(folder, "quay.io/other/nginx:1", "amd64")
    site.registry["namespaceOverride"] = "all"
    with pytest.raises(kubexm.InputError, match="would both become"):
        site.push(Bundle(folder))
    del site.registry["privateRegistry"]
    with pytest.raises(kubexm.InputError, match="privateRegistry"):
        site.push(Bundle(folder))


# At full size.

BUILD_AND_PUSH = """
import re, sys
from pathlib import Path
import kubexm as k

def run(pipeline, config):
    with k.RuntimeBuilder(config, [], here / "work").build() as runtime:
        result = k.Engine().execute(runtime, pipeline.plan(runtime.task_context()))
    assert result.status == "Success", [each.message for each in result.node_results.values()]

here = Path(sys.argv[1])
order = k.BundleSpec(k.load_cluster(here / "cluster.json"), sys.argv[2], ["amd64"], here / "cache")
run(k.BUILD_BUNDLE, order)
k.Bundle(order.folder).pack(here / "bundle.tar", order.versions)
bundle = k.Bundle(here / "bundle.tar")
bundle.verify()
run(k.PUSH_BUNDLE, (order.cluster, bundle))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def build_and_push(folder, upstream, python=sys.executable, **spec):
    """In a process of its own. Return its peak memory, in bytes."""
    site = Site(folder, upstream)
    site.spec.update(spec)
    site.cluster()
    # Or the compiler's memory would count, where Python is told to write no .pyc.
    subprocess.run([python, "-m", "py_compile", kubexm.__file__], check=True)
    argv = [*upstream.prefix, python, "-c", BUILD_AND_PUSH, folder, upstream.version]
    env = {name: value for name, value in os.environ.items() if name != "SSL_CERT_FILE"}
    peak = 1024 * int(subprocess.check_output(argv, cwd=Path(kubexm.__file__).parent, env=env))
    print(f"peak memory: {peak / 1e6:.0f} MB")
    return peak


@pytest.mark.parametrize("megabytes", [48, pytest.param(1700, marks=pytest.mark.long)])
def test_memory_does_not_grow_with_the_bundle(tmp_path, megabytes):
    """Three parts of this size: a bare program, one in an archive, and a layer."""
    folder = fake_folder(tmp_path / "stock", ["amd64"])
    for path in (
        folder / "amd64/bin/kubelet",
        folder / "amd64/bin/etcd",
        write(tmp_path / "layer", ""),
    ):
        os.truncate(path, megabytes << 20)
    add_image(folder, HAPROXY, "amd64", layer=Source.of(tmp_path / "layer"))
    try:
        with Upstream(folder) as upstream:
            assert build_and_push(tmp_path, upstream) < 100e6
        assert (tmp_path / "bundle.tar").stat().st_size > 3 * megabytes << 20
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.lab
@pytest.mark.long
def test_the_real_programs_on_the_oldest_python_in_a_closed_namespace(tmp_path):
    folder, python = stock.bundle_folder("1.34.3"), stock.python("3.8")
    closed = "ip link set lo up; ip address add 192.0.2.1/32 dev lo; echo; exec cat"
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-ec", closed], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline()
        with Upstream(
            folder, ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], "192.0.2.1"
        ) as upstream:
            assert build_and_push(tmp_path, upstream, python, network={"policy": "none"}) < 100e6
    bundle = Bundle(tmp_path / "bundle.tar")
    assert images(bundle) == sorted({*CORE, HAPROXY} - {KUBE_ROUTER})
    for name in PROGRAMS:
        assert (
            bundle.index["files"][f"amd64/bin/{name}"]["sha256"]
            == Source.of(folder / "amd64/bin" / name).sha256
        )
    shutil.rmtree(tmp_path)


def test_age_is_downloaded_only_where_backups_are_encrypted(site, upstream):
    """Its makers publish no checksums, so none are asked for."""
    archive = io.BytesIO()
    kubexm.write_tar(archive, [("age/LICENSE", b"terms"), ("age/age", b"the program")])
    release = "github.com/FiloSottile/age/releases/download/v1.2.9/age-v1.2.9-linux-amd64.tar.gz"
    upstream.publish(f"https://{release}", gzip.compress(archive.getvalue()))
    site.artifacts["versions"]["age"] = "1.2.9"
    assert "amd64/bin/age" not in site.build().files
    site.spec["backup"] = {"recipients": [RECIPIENT]}
    assert site.build().text("amd64/bin/age") == "the program"
    assert [each.path for each in upstream.requests() if "/age/" in each.path] == [f"/{release}"]
