"""Bundles as folders and as tars, whole and damaged."""

from __future__ import annotations

import gzip
import io
import json
import os
import tarfile

import pytest

import kubexm
from kubexm import Bundle, InputError

API_SERVER = "registry.k8s.io/kube-apiserver:v1.34.3"
FORMAT_1 = """\
{
  "format": 1,
  "versions": {
    "kubernetes": "v1.34.3"
  },
  "images": {
    "amd64": []
  },
  "files": {
    "amd64/bin/kubeadm": {
      "size": 3,
      "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    }
  }
}
"""


def tar_of(files):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def image(*names):
    entries = [{"digest": "sha256:00", "annotations": {kubexm.IMAGE_NAME: each}} for each in names]
    return tar_of({"index.json": json.dumps({"manifests": entries}).encode()})


def program(machine=62):
    return b"\x7fELF" + bytes(14) + machine.to_bytes(2, "little") + b"program" * 300


FILES = {"amd64/bin/kubeadm": program(), "amd64/images/api.tar": image(API_SERVER)}


def write_folder(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "folder", FILES)


@pytest.fixture
def packed(folder, tmp_path):
    Bundle(folder).pack(tmp_path / "bundle.tar")
    return tmp_path / "bundle.tar"


def test_a_folder_and_its_tars_read_alike(folder, packed, tmp_path):
    (folder / "amd64/images/._api.tar").write_text("left by a desktop")
    for name, top in (("dot.tar", "."), ("named.tar", "folder")):
        with tarfile.open(tmp_path / name, "w") as tar:
            tar.add(folder, top)
    for path in (folder, packed, tmp_path / "dot.tar", tmp_path / "named.tar"):
        bundle = Bundle(path)
        bundle.verify()
        assert {name: source.read() for name, source in bundle.files.items()} == FILES
        assert bundle.version == "v1.34.3"


def test_packing_is_reproducible(packed, tmp_path):
    other = write_folder(tmp_path / "other", dict(reversed(list(FILES.items()))))
    os.utime(other / "amd64/bin/kubeadm", (1, 1))
    (other / "amd64/bin/kubeadm").chmod(0o700)
    for source in (other, packed):
        Bundle(source).pack(tmp_path / "again.tar")
        assert (tmp_path / "again.tar").read_bytes() == packed.read_bytes()


def test_format_1_is_read_and_written(tmp_path):
    files = {"bundle.json": FORMAT_1.encode(), "amd64/bin/kubeadm": b"abc"}
    (tmp_path / "old.tar").write_bytes(tar_of(files))
    bundle = Bundle(tmp_path / "old.tar")
    assert bundle.version == "v1.34.3"
    bundle.pack(tmp_path / "new.tar")
    with tarfile.open(tmp_path / "new.tar") as tar:
        assert {each.name: tar.extractfile(each).read() for each in tar} == files
        assert [each.mode for each in tar] == [0o644, 0o755]


def test_pack_and_verify_commands(folder, tmp_path, capsys):
    output = str(tmp_path / "out.tar")
    assert kubexm.main(["bundle", "verify", str(folder)]) == 0
    assert "only its layout was checked" in capsys.readouterr().out
    assert kubexm.main(["bundle", "pack", str(folder), "-o", output]) == 0
    assert "Kubernetes v1.34.3 for amd64, 2 files, 1 image" in capsys.readouterr().out
    assert kubexm.main(["bundle", "verify", output]) == 0
    assert "Every checksum matches." in capsys.readouterr().out
    for wrong in (folder / "in.tar", tmp_path / "missing/out.tar", tmp_path):
        assert kubexm.main(["bundle", "pack", str(folder), "-o", str(wrong)]) == 2


def test_corruption_is_found_despite_an_earlier_verification(packed, tmp_path):
    Bundle(packed).verify(tmp_path / "memo")
    (tmp_path / "copy").write_bytes(packed.read_bytes().replace(b"program", b"pr0gram", 1))
    (tmp_path / "copy").replace(packed)
    with pytest.raises(InputError, match="amd64/bin/kubeadm is corrupt"):
        Bundle(packed).verify(tmp_path / "memo")


def test_a_tar_cut_anywhere_is_refused(packed):
    whole = packed.read_bytes()
    for length in range(0, len(whole) - 1024, 256):
        packed.write_bytes(whole[:length])
        with pytest.raises(InputError):
            Bundle(packed)


def indexed(old, new):
    return {"bundle.json": FORMAT_1.replace(old, new).encode(), "amd64/bin/kubeadm": b"abc"}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({**FILES, "../escape": b""}, "leaves its folder"),
        ({**FILES, "amd64/../../escape": b""}, "leaves its folder"),
        ({**FILES, "/escape": b""}, "leaves its folder"),
        ({**FILES, "amd64/bin/runc": program(183)}, "runc is not a program for amd64"),
        ({**FILES, "arm64/images/a.tar": image(API_SERVER[:-1] + "1")}, "mixes Kubernetes"),
        ({**FILES, "amd64/images/b.tar": tar_of({"manifest.json": b"[]"})}, "OCI image archive"),
        ({**FILES, "amd64/images/b.tar": image("latest")}, "names no image in full"),
        ({"readme": b"", "other": b""}, "no amd64 or arm64 folder"),
        (indexed('"format": 1', '"format": 2'), "is damaged"),
        (indexed('"format": 1', '"format": 3'), "use a newer kubexm"),
        (indexed('"size": 3', '"size": 4'), "wrong size"),
        (indexed("bin/kubeadm", "bin/a"), "bin/a is missing"),
        (indexed("}", ""), "bundle.json is damaged"),
        (indexed('"v1.34.3"', "1"), "bundle.json is damaged"),
        (indexed('"versions"', '"versions": [], "x"'), "bundle.json is damaged"),
    ],
)
def test_refusals(tmp_path, files, said):
    (tmp_path / "b.tar").write_bytes(tar_of(files))
    with pytest.raises(InputError, match=said):
        Bundle(tmp_path / "b.tar").verify()


def test_compressed_or_missing(packed):
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    with pytest.raises(InputError, match="not an uncompressed tar"):
        Bundle(packed)
    with pytest.raises(InputError, match="cannot read the bundle"):
        Bundle(packed.with_name("none.tar"))


def test_links_may_not_leave_it(folder, packed):
    (folder / "amd64/bin/ctr").symlink_to(packed)
    with pytest.raises(InputError, match="ctr is a link"):
        Bundle(folder)
    with tarfile.open(packed, "w") as tar:
        tar.add(folder, ".")
    with pytest.raises(InputError, match="ctr is a link"):
        Bundle(packed)


def test_an_unpacked_bundle_that_was_added_to_says_how_to_go_on(tmp_path):
    folder = write_folder(tmp_path, {**indexed("", ""), "amd64/bin/helm": b"new"})
    with pytest.raises(InputError, match=r"helm is not listed.*delete its bundle.json"):
        Bundle(folder)


def test_images_are_found_under_any_tag(folder):
    names = ["docker.io/library/haproxy:2.9", "docker.io/library/haproxy:2.10"]
    bundle = Bundle(write_folder(folder, {"amd64/images/any.tar": image(*names)}))
    assert bundle.find_image("docker.io/library/haproxy:3.2") == names[1]
    assert bundle.find_image(names[0]) == names[0]


def test_where_it_is_found_and_that_its_version_must_match(folder, packed, tmp_path):
    def cluster(line=""):
        hosts = "hosts: [{name: a, address: 192.0.2.11, roles: master}]"
        (tmp_path / "c.yaml").write_text(f"metadata: {{name: a}}\nspec:\n {hosts}\n {line}")
        return kubexm.load_cluster(tmp_path / "c.yaml")

    assert kubexm.find_bundle(cluster(), None).path == packed
    assert kubexm.find_bundle(cluster("global: {bundle: folder}"), None).path == folder
    assert kubexm.find_bundle(cluster("global: {bundle: folder}"), packed).path == packed
    with pytest.raises(InputError, match=r"holds Kubernetes v1.34.3, and .* asks for v1.33.4"):
        kubexm.find_bundle(cluster("kubernetes: {version: v1.33.4}"), None)
    write_folder(folder, {"amd64/images/api.tar": image(API_SERVER.replace("34", "28"))})
    with pytest.raises(InputError, match=r"v1.29.0 or later"):
        kubexm.find_bundle(cluster(), folder)


def test_a_folders_files_may_go_by_scp_and_a_tars_members_are_streamed(folder, tmp_path):
    kubexm.Bundle(folder).pack(tmp_path / "bundle.tar")
    whole = [
        {each.whole_file for each in kubexm.Bundle(path).files.values()}
        for path in (folder, tmp_path / "bundle.tar")
    ]
    assert whole == [{True}, {False}]
