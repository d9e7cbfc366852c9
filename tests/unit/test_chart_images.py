"""`bundle build` finds the images of addons, against servers on the loopback address."""

import json
import shutil

import pytest
import test_downloads
from test_downloads import CORE, FLANNEL, HAPROXY, NGINX, images, write

import kubexm
from lab import stock

only_loopback, servers = test_downloads.only_loopback, test_downloads.servers
upstream, site = test_downloads.upstream, test_downloads.site

ABSENT = "quay.io/absent/app:1"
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


def rendering(*containers):
    return f"echo '{json.dumps({'kind': 'Pod', 'spec': {'containers': containers}})}'"


def test_without_helm_the_build_fails_unless_the_file_lists_the_images(site, put_helm):
    message = site.refusal()
    assert "the addon web: its chart's images are not known (no helm runs on this mach" in message
    assert "artifacts.images and give the addon findImages: false" in message
    site.spec["addons"][0]["findImages"] = False
    site.artifacts["images"] = [NGINX]
    assert (further_images(site), notices(site)) == ([NGINX], [])


def test_a_chart_that_does_not_render_fails_with_helms_reason(site, put_helm):
    put_helm('[ "$1" = version ] || { echo "a value is required" >&2; exit 1; }')
    assert "helm cannot render it: a value is required" in site.refusal()


def test_a_missing_image_fails_the_command_and_no_bundle_is_written(site, put_helm, capsys):
    put_helm(rendering({"image": FLANNEL}, {"image": ABSENT}))
    site.spec["kubernetes"], output = {"version": test_downloads.VERSION}, site.folder / "b.tar"
    assert kubexm.main(["bundle", "build", "-f", str(site.cluster().path), "-o", str(output)]) == 1
    err = capsys.readouterr().err
    assert ABSENT in err and "list it in artifacts.skipImages" in err
    assert not output.exists()


@pytest.mark.parametrize("waiver", [ABSENT, "quay.io/absent/app"])
def test_a_rendered_image_is_pulled_and_a_waived_one_is_not(site, put_helm, upstream, waiver):
    put_helm(rendering({"image": FLANNEL}, {"image": ABSENT}))
    site.artifacts["skipImages"] = [waiver]
    assert (further_images(site), notices(site)) == ([FLANNEL], [])
    assert not [each for each in upstream.requests() if "absent" in each.path]


@pytest.mark.parametrize("waiver", ["quay.io/absent/app:2", "quay.io/absent", "absent/app:1"])
def test_a_waiver_covers_no_other_image(site, put_helm, waiver):
    put_helm(rendering({"image": ABSENT}))
    site.artifacts["skipImages"] = [waiver]
    assert "absent/app/manifests/1 answered 404" in site.refusal()


def test_a_chart_that_always_pulls_needs_a_registry_or_a_waiver(site, put_helm):
    put_helm(rendering({"image": NGINX, "imagePullPolicy": "Always"}))
    assert further_images(site) == [NGINX]
    del site.registry["privateRegistry"]
    assert f"the addon web: the kubelet would always pull {NGINX}" in site.refusal()
    site.artifacts["skipImages"] = ["nginx"]
    assert further_images(site) == []


@pytest.mark.lab
def test_helm_renders_with_the_values_namespace_and_version_of_the_install(site, put_helm):
    helm = stock.conda_program("kubernetes-helm", "helm")
    put_helm(f'exec unshare -n {helm} "$@"')
    assert further_images(site) == [NGINX]
    (notice,) = notices(site)
    assert "the addon web: it also names hub.test/shop:v1.34.3" in notice


def test_a_manifest_is_judged_in_the_build(site):
    container = {"image": NGINX, "args": ["hub.test/b:2"], "imagePullPolicy": "Always"}
    write(site.folder / "a.yaml", json.dumps({"kind": "Pod", "spec": {"containers": [container]}}))
    site.spec["addons"] = [{"name": "app", "sources": {"yaml": {"path": ["a.yaml"]}}}]
    assert further_images(site) == [NGINX]
    (mentioned,) = notices(site)
    assert mentioned.startswith("the addon app: it also names hub.test/b:2")
    del site.registry["privateRegistry"]
    assert f"the addon app: the kubelet would always pull {NGINX}" in site.refusal()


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
