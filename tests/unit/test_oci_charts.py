"""Charts from a registry on the loopback address."""

import json

import pytest
import test_downloads
from test_downloads import Site, scripted, sha256

import kubexm

only_loopback, servers = test_downloads.only_loopback, test_downloads.servers
upstream, site = test_downloads.upstream, test_downloads.site

CHARTS = "oci://ghcr.io/charts"
TAGS = {"web": ["1.9.0", "1.10.0", "2.0.0-rc.1", "1.2.0_b7"], "early": ["0.1.0-beta"]}


def push_chart(store, name, tag, content=""):
    """As helm does, with a provenance file beside the chart."""
    repository = kubexm.Repository(store.web, f"ghcr.io/charts/{name}:{tag}")

    def blob(kind, data):
        digest = f"sha256:{sha256(data)}"
        repository.push_blob(digest, store.keep_chunks([data]))
        return {
            "mediaType": f"application/vnd.cncf.helm.{kind}",
            "digest": digest,
            "size": len(data),
        }

    manifest = {
        "schemaVersion": 2,
        "mediaType": kubexm.OCI_MANIFEST,
        "config": blob("config.v1+json", b"{}"),
        "layers": [
            blob("chart.provenance.v1.prov", b"provenance"),
            blob("chart.content.v1.tar+gzip", (content or f"{name} {tag}").encode()),
        ],
    }
    repository.push_manifest(tag, kubexm.ImageManifest(json.dumps(manifest).encode()))


@pytest.fixture(scope="module", autouse=True)
def charts(servers, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        store = Site(tmp_path_factory.mktemp("publisher"), servers).store()
        for name, tags in TAGS.items():
            for tag in tags:
                push_chart(store, name, tag)


def choose(site, **chart):
    site.spec["addons"] = [{"name": "web", "findImages": False, "sources": {"chart": chart}}]


def pull(site, **chart):
    choose(site, **chart)
    cluster = site.cluster()
    cluster.at().reading.raise_errors(also_deferred=True)
    return kubexm.pull_chart(site.store(), cluster.addons[0].charts[0]).read().decode()


@pytest.mark.parametrize(
    ("chart", "tag"),
    [
        ({"name": "web", "repo": CHARTS, "version": "1.9.0"}, "1.9.0"),
        ({"name": "web", "repo": f"{CHARTS}/"}, "1.10.0"),
        ({"name": f"{CHARTS}/web", "version": "2.0.0-rc.1"}, "2.0.0-rc.1"),
        ({"path": f"{CHARTS}/web:1.9.0"}, "1.9.0"),
        ({"path": f"{CHARTS}/web", "version": "1.2.0+b7"}, "1.2.0_b7"),
    ],
)
def test_each_spelling_finds_its_release(site, chart, tag):
    assert pull(site, **chart) == f"web {tag}"


@pytest.mark.parametrize(
    ("chart", "said"),
    [
        ({"path": f"{CHARTS}/web:7.0.0"}, "answered 404"),
        ({"path": f"{CHARTS}/early"}, "has no release; name the chart's version"),
        ({"path": "oci://docker.io/library/nginx:1"}, "is not a Helm chart"),
        ({"path": "oci://"}, "oci://HOST/PATH"),
        ({"name": "web", "repo": "oci://me:hidden@ghcr.io/charts"}, "oci://HOST/PATH"),
    ],
)
def test_refusals(site, chart, said):
    with pytest.raises(kubexm.KubexmError, match=said):
        pull(site, **chart)


def test_a_changed_chart_is_refused(site, upstream):
    with test_downloads.altered(upstream.blob(sha256(b"web 1.9.0")), bytes.upper), pytest.raises(
        kubexm.Refused, match="wrong checksum"
    ):
        pull(site, path=f"{CHARTS}/web:1.9.0")


def test_a_bundle_holds_it_and_the_next_build_does_not_fetch_it(site, upstream):
    choose(site, name="web", repo=CHARTS, version="1.9.0")
    assert site.build().text("addons/web/chart.tgz") == "web 1.9.0"
    upstream.forget_requests()
    site.build()
    assert test_downloads.fetched(upstream) == []
    choose(site, name="web", repo=CHARTS, version="1.10.0")
    assert site.build().text("addons/web/chart.tgz") == "web 1.10.0"


def test_a_tag_that_was_pushed_again_gives_the_new_chart(site):
    for content in ("first", "second"):
        push_chart(site.store(), "moving", "1.0.0", content)
        assert pull(site, path=f"{CHARTS}/moving:1.0.0") == content


def test_tags_are_read_page_by_page(site):
    def answer(request):
        if request.path.endswith("?last=1"):
            return 200, {}, b'{"tags": ["2"]}'
        return 200, {"Link": '</v2/web/tags/list?last=1>; rel="next"'}, b'{"tags": ["1"]}'

    with scripted(answer) as registry:
        site.registry["auths"][registry.host] = {"plainHTTP": True}
        assert kubexm.Repository(site.store().web, f"{registry.host}/web").tags() == ["1", "2"]


def test_a_layer_with_a_malformed_digest_is_not_taken_unchecked(site, monkeypatch):
    store, wanted = site.store(), []
    monkeypatch.setattr(store, "download", lambda url, checksum: wanted.append(checksum))
    kubexm.Repository(store.web, "ghcr.io/charts/web").blob(store, "no-colon")
    assert wanted == ["none"]
