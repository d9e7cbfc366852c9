"""`bundle build` finds the images of addons, against servers on the loopback address."""

import json
import shutil

import pytest

import kubexm
import test_downloads
from lab import stock
from test_downloads import CORE, FLANNEL, HAPROXY, NGINX, images, write

only_loopback, servers = test_downloads.only_loopback, test_downloads.servers
upstream, site = test_downloads.upstream, test_downloads.site

TEMPLATE = """\
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
    - name: web
      image: {{ .Values.name }}:{{ .Values.tag }}
      args: [--side=hub.test/{{ .Release.Namespace }}:{{ .Capabilities.KubeVersion.Version }}]
"""


@pytest.fixture
def put_helm(site, tmp_path, monkeypatch):
    """The site has a chart. The bundle's helm cannot run, and the PATH has only what is put."""
    write(tmp_path / "web/Chart.yaml", "apiVersion: v2\nname: web\nversion: 1.0.0\n")
    write(tmp_path / "web/values.yaml", "name: absent\ntag: none\n")
    write(tmp_path / "web/templates/pod.yaml", TEMPLATE)
    write(tmp_path / "values.yaml", "name: nginx\ntag: overruled\n")
    chart = {"path": "web", "valuesFile": "values.yaml", "values": ["tag=1"]}
    site.spec["addons"] = [{"name": "web", "namespace": "shop", "sources": {"chart": chart}}]
    helm, which = tmp_path / "bin/helm", shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: which(str(helm) if name == "helm" else name))
    return lambda script: write(helm, f"#!/bin/sh\n{script}\n").chmod(0o755)


def further_images(site):
    return [image for image in images(site.build()) if image not in (*CORE, HAPROXY)]


def notices(site):
    return [event.text for event in site.events if event.kind == "notice"]


def test_without_helm_the_build_says_what_it_cannot_know(site, put_helm):
    assert further_images(site) == []
    assert notices(site) == [
        "the addon web: its chart's images are not known (no helm runs on this machine); "
        "list them in artifacts.images"
    ]


def test_a_chart_that_does_not_render_is_bundled_with_helms_reason(site, put_helm):
    put_helm('[ "$1" = version ] || { echo "a value is required" >&2; exit 1; }')
    assert "addons/web/chart.tgz" in site.build().files
    (notice,) = notices(site)
    assert "helm cannot render it: a value is required" in notice


def test_a_rendered_image_is_pulled_and_a_missing_one_is_named(site, put_helm):
    containers = [{"image": FLANNEL}, {"image": "quay.io/absent/app:1"}]
    put_helm(f"echo '{json.dumps({'kind': 'Pod', 'spec': {'containers': containers}})}'")
    assert further_images(site) == [FLANNEL]
    (notice,) = notices(site)
    assert "the bundle lacks an image of a chart: cannot pull quay.io/absent/app:1" in notice


@pytest.mark.lab
def test_helm_renders_with_the_values_namespace_and_version_of_the_install(site, put_helm):
    helm = stock.conda_program("kubernetes-helm", "helm")
    put_helm(f'exec unshare -n {helm} "$@"')
    assert further_images(site) == [NGINX]
    (notice,) = notices(site)
    assert "the addon web: it also names hub.test/shop:v1.34.3" in notice


def test_a_manifest_gets_its_warnings_in_the_build(site):
    container = {"image": NGINX, "args": ["hub.test/b:2"], "imagePullPolicy": "Always"}
    write(site.folder / "a.yaml", json.dumps({"kind": "Pod", "spec": {"containers": [container]}}))
    site.spec["addons"] = [{"name": "app", "sources": {"yaml": {"path": ["a.yaml"]}}}]
    del site.registry["privateRegistry"]
    assert further_images(site) == [NGINX]
    mentioned, pulled = notices(site)
    assert mentioned.startswith("the addon app: it also names hub.test/b:2")
    assert pulled.startswith(f"the addon app: the kubelet will always pull {NGINX}")


def test_an_index_may_be_json(site, upstream):
    repo, versions = "https://files.example/json", ["3.0.0-rc.1", "2.9.0", "2.10.0"]
    for version in versions:
        upstream.publish(f"{repo}/{version}.tgz", version.encode())
    releases = [{"version": version, "urls": [f"{version}.tgz"]} for version in versions]
    upstream.publish(f"{repo}/index.yaml", json.dumps({"entries": {"db": releases}}).encode())

    def download(name, version=""):
        chart = kubexm.Chart(name=name, repo=repo, version=version)
        return kubexm.download_chart(site.store(), chart).read()

    assert (download("db", "2.9.0"), download("db")) == (b"2.9.0", b"2.10.0")
    with pytest.raises(kubexm.Refused, match="lists no chart web"):
        download("web")
