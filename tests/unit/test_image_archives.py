"""What `images load` reads: OCI archives, files from `docker save`, and bundles."""

import gzip
import json
import tarfile
from pathlib import Path

import pytest
import test_signatures
from test_bundle import tar_of
from test_downloads import add_image, fake_image, sha256, skopeo

import kubexm
from kubexm import InputError
from support.planning import write_cluster

run = test_signatures.run
pytestmark = pytest.mark.usefixtures("run")

APP = "example.com/team/app:1"
LAYER = tar_of({"hello": b"the layer's content"})
REF_NAME = "org.opencontainers.image.ref.name"


def oci_files(entries, blobs):
    return {
        "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
        "index.json": json.dumps({"schemaVersion": 2, "manifests": entries}).encode(),
        **{"blobs/" + digest.replace(":", "/"): data for digest, data in blobs.items()},
    }


def app_files(notes=None, arch="amd64", layer=LAYER):
    entry, blobs = fake_image(APP, arch, layer)
    return oci_files([{**entry, "annotations": {REF_NAME: APP} if notes is None else notes}], blobs)


def read(content, name="app.tar"):
    Path(name).write_bytes(content if isinstance(content, bytes) else tar_of(content))
    return kubexm.read_images(Path(name), None, Path.cwd())


def as_sent(image):
    """The archive that a node gets."""
    Path("sent.tar").write_bytes(b"".join(kubexm.tar_chunks(image.members())))
    with tarfile.open("sent.tar") as tar:
        return {each.name: tar.extractfile(each).read() for each in tar}


@pytest.mark.parametrize(
    ("notes", "name"),
    [
        ({REF_NAME: APP}, APP),
        ({kubexm.IMAGE_NAME: APP, REF_NAME: "1"}, APP),
        ({REF_NAME: "app:1"}, "docker.io/library/app:1"),
        ({REF_NAME: "index.docker.io/team/app:1"}, "docker.io/team/app:1"),
        ({REF_NAME: "index.docker.io/app:1"}, "docker.io/library/app:1"),
        ({REF_NAME: "index.docker.io.example/app:1"}, "index.docker.io.example/app:1"),
        ({REF_NAME: "localhost:5000/app"}, "localhost:5000/app:latest"),
    ],
)
def test_an_oci_archive_is_sent_under_its_tag_and_its_digest(notes, name):
    digest = fake_image(APP, "amd64", LAYER)[0]["digest"]
    (image,) = read(app_files(notes))
    assert (image.name, image.arch, image.digest) == (name, "amd64", digest)
    entries = json.loads(as_sent(image)["index.json"])["manifests"]
    assert [(each["annotations"][kubexm.IMAGE_NAME], each["digest"]) for each in entries] == [
        (name, digest),
        (f"{name.rpartition(':')[0]}@{digest}", digest),
    ]


def test_a_node_gets_only_its_own_architecture_under_the_indexs_digest():
    made = {arch: fake_image(APP, arch) for arch in ("amd64", "arm64", "s390x")}
    entries = [
        {**made[arch][0], "platform": {"os": "linux", "architecture": arch}} for arch in made
    ]
    index = json.dumps({"schemaVersion": 2, "manifests": entries}).encode()
    digest = f"sha256:{sha256(index)}"
    blobs = {digest: index, **made["amd64"][1], **made["arm64"][1], **made["s390x"][1]}
    top = {"digest": digest, "size": len(index), "annotations": {REF_NAME: APP}}
    images = read(oci_files([top], blobs))
    assert [(each.arch, each.digest) for each in images] == [("amd64", digest), ("arm64", digest)]
    sent = {data for name, data in as_sent(images[1]).items() if name.startswith("blobs/")}
    assert sent == {index, *made["arm64"][1].values()}


@pytest.fixture
def saved():
    """In the layout of `docker save`, with two tags."""
    read(app_files())
    skopeo("copy", "--additional-tag=app:2", "oci-archive:app.tar", f"docker-archive:d.tar:{APP}")
    return Path("d.tar").read_bytes()


def test_a_docker_archive_becomes_an_oci_one(saved):
    images = read(saved)
    assert {(each.name, each.arch) for each in images} == {
        (APP, "amd64"),
        ("docker.io/library/app:2", "amd64"),
    }
    assert len({each.digest for each in [*images, *read(saved, "again.tar")]}) == 1
    as_sent(images[0])
    skopeo("copy", f"oci-archive:sent.tar:{images[0].name}", "dir:copied")
    assert Path("copied", sha256(LAYER)).read_bytes() == LAYER


def docker_files(tags=(APP,), layer=LAYER):
    config = {"architecture": "amd64", "rootfs": {"diff_ids": [f"sha256:{sha256(LAYER)}"]}}
    listing = [{"Config": "c.json", "RepoTags": tags, "Layers": ["a/layer.tar"]}]
    return {
        "manifest.json": json.dumps(listing).encode(),
        "c.json": json.dumps(config).encode(),
        "a/layer.tar": layer,
    }


def test_a_corrupt_docker_layer_is_refused():
    with pytest.raises(InputError, match="is damaged"):
        read(tar_of(docker_files(layer=LAYER.upper())))


def test_a_docker_layer_may_be_compressed_and_a_link():
    files = docker_files(layer=gzip.compress(LAYER))
    files["b/layer.tar"] = files.pop("a/layer.tar")
    link = tarfile.TarInfo("a/layer.tar")
    link.type, link.linkname = tarfile.SYMTYPE, "../b/layer.tar"
    (image,) = read(link.tobuf() + tar_of(files))
    assert image.manifests()[0].content["layers"] == [
        {
            "mediaType": "application/vnd.oci.image.layer.v1.tar+gzip",
            "digest": f"sha256:{sha256(files['b/layer.tar'])}",
            "size": len(files["b/layer.tar"]),
        }
    ]


def docker_25_files(is_indexed):
    """What `docker save ID` writes from Docker 25 on: both layouts, and a name in neither.

    Its first releases leave such an image out of the index, whose list is then null.
    """
    entry, blobs = fake_image(APP, "amd64", LAYER)
    manifest = json.loads(blobs[entry["digest"]])
    (layer,) = manifest["layers"]
    config, path = (
        "blobs/" + each["digest"].replace(":", "/") for each in (manifest["config"], layer)
    )
    sources = {layer["digest"]: layer}
    listing = [{"Config": config, "RepoTags": None, "Layers": [path], "LayerSources": sources}]
    entries = [{**entry, "platform": {"architecture": "amd64", "os": "linux"}}]
    files = oci_files(entries if is_indexed else None, blobs)
    return {**files, "manifest.json": json.dumps(listing).encode()}


def without(files, content):
    return {name: data for name, data in files.items() if data != content}


REFUSED = {
    "corrupt": (tar_of(app_files()).replace(b"layer's", b"LAYER'S"), "is corrupt"),
    "no layer": (without(app_files(), LAYER), "lacks a part of an image"),
    "no docker layer": (without(docker_files(), LAYER), "lacks a part of an image"),
    "bad index": ({**app_files(), "index.json": b"[1"}, "is damaged"),
    "bad listing": ({"manifest.json": b"[1]"}, "is damaged"),
    "cut": (tar_of(app_files())[:4000], "app.tar"),
    "compressed": (gzip.compress(tar_of(app_files())), "not an uncompressed tar"),
    "unnamed": (app_files({}), "names no image"),
    "tag alone": (app_files({REF_NAME: "latest"}), "names no image"),
    "bad name": (app_files({REF_NAME: "a b/c:1"}), "names no image"),
    "untagged": (docker_files(None), "names no image"),
    "untagged, Docker 25.0.0": (docker_25_files(is_indexed=False), "names no image"),
    "untagged, a later Docker": (docker_25_files(is_indexed=True), "names no image"),
    "foreign": (app_files(arch="s390x"), "names no image for amd64 or arm64"),
    "something else": ({"a": b"", "b": b""}, "is not a bundle"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(case):
    content, said = REFUSED[case]
    with pytest.raises(InputError, match=said):
        read(content)


def test_a_bundle_gives_all_its_images():
    for arch in ("amd64", "arm64"):
        add_image(Path("folder"), APP, arch)
    kubexm.Bundle(Path("folder")).pack(Path("b.tar"))
    for name in ("folder", "b.tar"):
        images = kubexm.read_images(Path(name), None, Path.cwd())
        assert [(each.name, each.arch) for each in images] == [(APP, "amd64"), (APP, "arm64")]


def test_the_command_refuses_before_any_connection(run):
    write_cluster(Path())
    read(app_files())
    read(app_files(layer=b"another"), "other.tar")
    assert "given twice, with different contents" in run(
        "images load app.tar other.tar -f c.json", 2
    )
    assert "cannot read none.tar" in run("images load app.tar none.tar -f c.json", 2)
