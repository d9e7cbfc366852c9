"""Bundles that hold only what a base lacks, and merging them."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import test_downloads
import test_signatures
from test_bundle import FILES, write_folder
from test_downloads import NGINX, VERSION, add_image
from test_signatures import flip, make_key

import kubexm
from kubexm import Bundle, Package
from support.planning import write_cluster

only_loopback, servers = test_downloads.only_loopback, test_downloads.servers
upstream, site, run = test_downloads.upstream, test_downloads.site, test_signatures.run

RELEASE = "79db149"
LAYER = hashlib.shake_128(b"layer").digest(300_000)
NEW_LAYER = hashlib.shake_128(b"new layer").digest(5_000)


def pack(name, files, layers):
    folder = write_folder(Path(name), files)
    for image, layer in layers.items():
        add_image(folder, image, "amd64", layer=layer)
    Bundle(folder).pack(Path(f"{name}.tar"))
    return kubexm.open_trusted(Path(f"{name}.tar"), None)


@pytest.fixture
def bundles(run):
    """old.tar, new.tar, and part.tar, which leads from the one to the other."""
    old = pack("old", {**FILES, "dropped": b"old"}, {"example.com/app:1": LAYER})
    layers = {"example.com/app:2": LAYER, "example.com/a:1": NEW_LAYER, "b.example/b:1": NEW_LAYER}
    new = pack("new", {**FILES, "added": b"new", "empty": b""}, layers)
    kubexm.write_partial(Path("part.tar"), new, new.listing, old)


def test_no_layer_is_carried_twice(bundles):
    part = Path("part.tar").read_bytes()
    assert (part.count(LAYER), part.count(NEW_LAYER)) == (0, 1)
    assert FILES["amd64/bin/kubeadm"] not in part
    assert len(part) < len(LAYER) / 5


def test_merging_gives_the_whole_bundle(bundles, run):
    run("bundle merge old.tar part.tar -o merged.tar")
    assert Path("merged.tar").read_bytes() == Path("new.tar").read_bytes()


def test_the_signature_crosses_with_it(bundles, run):
    make_key("maker")
    merge = "bundle merge old.tar part.tar -o merged.tar --signers maker.signers"
    assert "part.tar is not signed" in run(merge, 2)
    for name in ("old", "part", "new"):  # signing the base does not make it another base
        run(f"bundle sign {name}.tar --key maker")
    assert "a partial bundle of" in run("bundle verify part.tar --signers maker.signers")
    assert "signed by maker@example.com" in run(merge)
    assert Path("merged.tar").read_bytes() == Path("new.tar").read_bytes()

    flip("part.tar", Path("part.tar").read_bytes().index(b'"base": "') + 12)
    assert "changed after it was signed" in run(merge, 2)


def test_the_base_may_be_a_folder(bundles, run):
    run("bundle merge old part.tar -o merged.tar")
    assert Path("merged.tar").read_bytes() == Path("new.tar").read_bytes()


def damage(name):
    content = Path(name).read_bytes()
    flip(name, content.index(NEW_LAYER if NEW_LAYER in content else LAYER))


def misorder():
    """Every checksum of the partial bundle holds, but its pieces make another file."""
    part = Package(Path("part.tar"))
    recipes = part.index["recipes"]
    recipes["added"] = recipes["amd64/bin/kubeadm"]
    part.listing = json.dumps(part.index).encode()
    Path("part.tar").write_bytes(b"".join(kubexm.tar_chunks(part.members())))


@pytest.mark.parametrize(
    ("inputs", "spoil", "said"),
    [
        ("new.tar part.tar", None, "part.tar was not built on new.tar"),
        ("part.tar old.tar", None, "name the whole base first"),
        ("old.tar new.tar", None, "new.tar is a whole bundle"),
        ("old.tar none.tar", None, "cannot read"),
        ("out.tar part.tar", None, "also read by this command"),
        ("old.tar part.tar", lambda: damage("old.tar"), "old.tar: amd64/images/"),
        ("old.tar part.tar", lambda: damage("part.tar"), "part.tar: pieces/"),
        ("old.tar part.tar", misorder, "added has the wrong size"),
    ],
)
def test_a_refused_merge_leaves_the_output_alone(bundles, run, inputs, spoil, said):
    if spoil:
        spoil()
    Path("out.tar").write_text("earlier")
    before = sorted(os.listdir())
    assert said in run(f"bundle merge {inputs} -o out.tar --force", 2)
    assert (Path("out.tar").read_text(), sorted(os.listdir())) == ("earlier", before)


@pytest.mark.parametrize("command", ["create -f c.json --bundle", "images load -f c.json"])
def test_it_is_not_taken_for_a_whole_one(bundles, run, command):
    write_cluster(Path())
    assert "`bundle merge BASE part.tar -o FILE`" in run(f"{command} part.tar", 2)


VERIFY_EACH = """
import sys, released
for path in sys.argv[1:]:
    print(path, "exit", released.main(["bundle", "verify", path]))
"""


def test_the_release_refuses_it_and_opens_whole_ones(bundles, run):
    show = ["git", "show", f"{RELEASE}:kubexm.py"]
    Path("released.py").write_bytes(subprocess.check_output(show, cwd=Path(__file__).parent))
    run("bundle merge old.tar part.tar -o merged.tar")
    argv = [sys.executable, "-c", VERIFY_EACH, "part.tar", "merged.tar"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert done.stderr == "kubexm: part.tar has format 2; use a newer kubexm\n"
    assert "part.tar exit 2\n" in done.stdout
    assert "Every checksum matches.\nmerged.tar exit 0\n" in done.stdout


def test_build_writes_only_what_is_new(site, upstream, monkeypatch):
    def build(*words):
        return kubexm.main(["bundle", "build", "-f", str(site.cluster().path), *words])

    monkeypatch.chdir(site.folder)
    site.spec["kubernetes"] = {"version": VERSION}
    assert build("-o", "old.tar") == 0
    site.artifacts["images"] = [NGINX]
    assert build("-o", "new.tar") == 0
    site.spec["kubernetes"] = {"version": "1.34"}  # the base's patch, and not the newest
    upstream.publish("https://dl.k8s.io/release/stable-1.34.txt", b"v1.34.9\n")
    assert build("-o", "old.tar", "--base", "old.tar") == 2
    assert build("-o", "part.tar", "--base", "old.tar") == 0
    assert os.path.getsize("part.tar") < os.path.getsize("old.tar") / 10
    assert kubexm.main(["bundle", "merge", "old.tar", "part.tar", "-o", "merged.tar"]) == 0
    assert Path("merged.tar").read_bytes() == Path("new.tar").read_bytes()
