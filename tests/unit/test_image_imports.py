"""An import that did not reach the disk is not trusted, and the next one unpacks it again."""

import json
from types import SimpleNamespace

import pytest
import test_components
from test_downloads import sha256

import kubexm as k
from support.operating import in_folder

make = test_components.make
A, B, C = (f"sha256:{letter * 64}" for letter in "abc")
AB = "sha256:" + sha256(f"{A} {B}".encode())
ABC = "sha256:" + sha256(f"{AB} {C}".encode())
# Like containerd, it refuses to remove a snapshot on which another stands.
CTR = f'shift 2; echo "$*" >>"$ROOT/calls"; [ "$*" != "snapshots rm {A}" ]'


@pytest.fixture
def image_of(tmp_path):
    def image_of(*layers):
        blobs = {}

        def store(content):
            path = tmp_path / sha256(json.dumps(content).encode())
            path.write_text(json.dumps(content))
            blobs[f"blobs/sha256/{path.name}"] = k.Source.whole(path)
            return {"digest": f"sha256:{path.name}"}

        config = store({"architecture": "amd64", "rootfs": {"diff_ids": layers}})
        absent = {"digest": "sha256:0"}
        index = store({"manifests": [absent, store({"config": config})]})
        return k.StoredImage("app:1", "amd64", index, blobs)

    return image_of


@pytest.fixture
def import_image(make, tmp_path):
    """Run the import's script, and return its exit status and its calls of ctr."""

    def import_image(image, sync=":"):
        script = make().runtime.import_script([image], [k.ctr("pin")])
        done = in_folder(tmp_path, script, ctr=CTR, sync=sync)
        calls = (tmp_path / "calls").read_text().splitlines()
        (tmp_path / "calls").unlink()
        return done.returncode, calls

    return import_image


def imported(root, *images):
    listing = "".join(f"{each.name} - {each.digest} {k.PINNED}=pinned\n" for each in images)
    marker = root / k.UNSYNCED_IMAGES[1:]
    runner = SimpleNamespace(
        run=lambda _: listing, read=lambda _: marker.read_text() if marker.exists() else None
    )
    return k.imported_images(runner)


def test_snapshots_are_named_by_chain_ids_from_the_top(image_of):
    assert k.snapshot_names(image_of(A, B, C)) == [ABC, AB, A]


def test_a_finished_import_leaves_nothing_to_remove(image_of, import_image, tmp_path):
    image = image_of(A, B)
    for _ in range(2):
        assert import_image(image) == (0, ["images import --local -", "pin"])
        assert imported(tmp_path, image) == {"app:1": image.digest}


def test_an_unsynced_image_is_not_imported_though_it_is_pinned(image_of, import_image, tmp_path):
    image, other = image_of(A, B), image_of(C)
    assert import_image(image, sync='[ "$1" != -f ]') == (1, ["images import --local -"])
    assert imported(tmp_path, image) == {}
    assert imported(tmp_path, other) == {"app:1": other.digest}


@pytest.mark.parametrize("next_layers", [(A, B), (C,)])
def test_the_next_import_first_removes_the_unsynced_snapshots(image_of, import_image, next_layers):
    import_image(image_of(A, B), sync='[ "$1" != -f ]')
    assert import_image(image_of(*next_layers)) == (
        0,
        [f"snapshots rm {AB}", f"snapshots rm {A}", "images import --local -", "pin"],
    )
