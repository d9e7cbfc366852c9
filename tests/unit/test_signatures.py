"""Signed bundles, with the real ssh-keygen."""

import subprocess
import tarfile
from pathlib import Path

import pytest
from test_bundle import FILES, tar_of, write_folder
from test_downloads import add_image

import kubexm
from kubexm import Bundle, InputError
from support.planning import write_cluster


def make_key(name):
    """In the current folder: the key NAME, and NAME.signers, which trusts it."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name], check=True)
    Path(f"{name}.signers").write_text(f"{name}@example.com {Path(f'{name}.pub').read_text()}")


def flip(path, at):
    content = bytearray(Path(path).read_bytes())
    content[at] ^= 1
    Path(path).write_bytes(content)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and fails if it turns to a host or a server."""

    def forbidden(*_, **__):
        pytest.fail("it reached out")

    def run(words, status=0):
        found = kubexm.main(words.split())
        out, err = capsys.readouterr()
        assert found == status, out + err
        return err if status else out

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(kubexm, "ConnectionPool", forbidden)
    monkeypatch.setattr(kubexm, "Web", forbidden)
    return run


@pytest.fixture(autouse=True)
def unsigned(run):
    make_key("maker")
    Bundle(write_folder(Path("folder"), FILES)).pack(Path("b.tar"))


def test_it_names_its_signer(run):
    make_key("other")
    both = Path("other.signers").read_text() + Path("maker.signers").read_text()
    Path("both").write_text(f"# Who may sign\n\n{both}")
    run("bundle sign b.tar --key maker")
    assert "It is signed by maker@example.com." in run("bundle verify b.tar --signers both")
    assert "signature was not checked" in run("bundle verify b.tar")
    run("bundle sign b.tar --key other")
    assert "It is signed by other@example.com." in run("bundle verify b.tar --signers both")


def test_ssh_keygen_alone_can_check_it(run):
    run("bundle sign b.tar --key maker")
    with tarfile.open("b.tar") as tar:
        index = tar.extractfile("bundle.json").read()
        Path("sig").write_bytes(tar.extractfile("bundle.json.sig").read())
    check = "ssh-keygen -Y verify -f maker.signers -I maker@example.com -n kubexm-bundle -s sig"
    subprocess.run(check.split(), input=index, check=True, capture_output=True)


@pytest.mark.parametrize("command", ["verify", "list"])
def test_unsigned_or_signed_by_another(run, command):
    check = f"bundle {command} b.tar --signers maker.signers"
    assert "b.tar is not signed" in run(check, 2)
    make_key("other")
    run("bundle sign b.tar --key other")
    assert "has no signature by anybody in maker.signers" in run(check, 2)


def test_what_the_key_signed_for_another_purpose_does_not_count(run):
    bundle = Bundle(Path("b.tar"))
    sign = ["ssh-keygen", "-q", "-Y", "sign", "-f", "maker", "-n", "file"]
    bundle.signatures["bundle.json"] = subprocess.check_output(sign, input=bundle.listing)
    bundle.pack(Path("c.tar"))
    assert Bundle(Path("c.tar")).signatures
    assert "do not use it" in run("bundle verify c.tar --signers maker.signers", 2)


def places_in(path):
    """In each member: its name, mode, time, checksum, the header's end, its data and padding."""
    with tarfile.open(path) as tar:
        for each in tar:
            yield from (each.offset + at for at in (0, 105, 140, 150, 511))
            yield from (each.offset_data + at for at in (0, each.size // 2, each.size - 2))
            yield each.offset_data + each.size
    yield from (-1024, -512, -1)


def test_a_flipped_byte_is_refused_anywhere(run):
    run("bundle sign b.tar --key maker")
    for at in list(places_in("b.tar")):
        flip("b.tar", at)
        with pytest.raises(InputError):
            kubexm.open_trusted(Path("b.tar"), Path("maker.signers"))
            pytest.fail(f"byte {at} may be changed")
        flip("b.tar", at)
    assert kubexm.open_trusted(Path("b.tar"), Path("maker.signers")).version == "v1.34.3"


def test_a_whole_bundle_that_claims_to_be_partial_is_refused(run):
    run("bundle sign b.tar --key maker")
    Path("b.tar").write_bytes(Path("b.tar").read_bytes().replace(b'"format": 1', b'"format": 2'))
    assert "is damaged" in run("bundle verify b.tar --signers maker.signers", 2)


def test_nothing_may_follow_it(run):
    run("bundle sign b.tar --key maker")
    Path("b.tar").write_bytes(Path("b.tar").read_bytes() + tar_of({"extra": b"x"}))
    assert "changed after it was signed" in run("bundle verify b.tar --signers maker.signers", 2)


@pytest.mark.parametrize("name", ["bundle.json", "whole.json"])
def test_nothing_may_hide_in_a_signature(run, name):
    run("bundle sign b.tar --key maker")
    bundle = Bundle(Path("b.tar"))
    bundle.signatures[name] = bundle.signatures["bundle.json"] + b"more"
    bundle.pack(Path("c.tar"))
    assert "changed after it was signed" in run("bundle verify c.tar --signers maker.signers", 2)


def test_a_folder_is_signed_in_place_and_may_be_packed_again(run):
    assert "`bundle pack` adds one" in run("bundle sign folder --key maker", 2)
    Path("folder/bundle.json").write_bytes(Bundle(Path("b.tar")).listing)
    run("bundle sign folder --key maker")
    run("bundle pack folder -o again.tar")
    for name in ("folder", "again.tar"):
        assert "signed by maker@" in run(f"bundle verify {name} --signers maker.signers")

    check = "bundle verify folder --signers maker.signers"
    Path("folder/amd64/bin/helm").write_text("added")
    assert "helm is not listed" in run(check, 2)
    Path("folder/amd64/bin/helm").unlink()
    flip("folder/amd64/bin/kubeadm", 100)
    assert "kubeadm is corrupt" in run(check, 2)
    Path("folder/bundle.json").unlink()
    assert "is signed, and has lost its index" in run(check, 2)
    Path("folder/bundle.json.sig").rename("signature")
    assert "is not signed" in run(check, 2)
    run("bundle pack folder -o changed.tar")
    assert not Bundle(Path("changed.tar")).signatures
    Path("signature").rename("folder/bundle.json.sig")
    Path("folder/bundle.json").write_bytes(Bundle(Path("changed.tar")).listing)
    assert "changed after it was signed" in run(check, 2)


@pytest.fixture
def signed_folder(run):
    Path("folder/bundle.json").write_bytes(Bundle(Path("b.tar")).listing)
    run("bundle sign folder --key maker")


@pytest.mark.usefixtures("signed_folder")
@pytest.mark.parametrize("name", ["kubeadm", "added"])
def test_nobody_is_told_to_delete_a_signed_index(run, name):
    Path(f"folder/amd64/bin/{name}").write_text("altered")
    said = run("bundle verify folder", 2)
    assert "not what was signed, so do not use it" in said and "delete" not in said


@pytest.mark.usefixtures("signed_folder")
@pytest.mark.parametrize(
    "command",
    [
        "create -f c.json --bundle folder",
        "upgrade -f c.json --bundle folder",
        "bundle verify folder",
        "bundle pack folder -o new.tar",
    ],
)
def test_deleting_the_index_does_not_let_an_altered_bundle_in(run, command):
    write_cluster(Path())  # which names no signers
    flip("folder/amd64/bin/kubeadm", 100)
    Path("folder/bundle.json").unlink()
    assert "is signed, and has lost its index" in run(command, 2)


@pytest.mark.parametrize("namespaces", ["git", "git,file"])
def test_a_signer_for_another_namespace_is_not_called_a_change(run, namespaces):
    def check(namespaces, status):
        key = Path("maker.pub").read_text()
        Path("signers").write_text(f'maker@example.com namespaces="{namespaces}" {key}')
        return run("bundle verify b.tar --signers signers", status)

    run("bundle sign b.tar --key maker")
    said = check(namespaces, 2)
    assert "maker@example.com, whose line in signers does not allow the namespace kubexm-b" in said
    assert "changed" not in said
    assert "It is signed by maker@" in check(f"{namespaces},kubexm-bundle", 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_signers_file_from_windows(run, encoding):
    line = " ".join(Path("maker.signers").read_text().split()[:3])
    Path("signers").write_bytes(f"{line}\r\n".encode(encoding))
    run("bundle sign b.tar --key maker")
    assert "signed by maker@example.com." in run("bundle verify b.tar --signers signers")


@pytest.mark.parametrize(
    ("signers", "said"),
    [("maker.pub", "lists no signer"), ("maker", "lists no signer"), ("none", "cannot read none")],
)
def test_a_file_that_lists_no_signers(run, signers, said):
    run("bundle sign b.tar --key maker")
    assert said in run(f"bundle verify b.tar --signers {signers}", 2)


def test_a_failed_signing_leaves_the_bundle_as_it_was(run):
    before = Path("b.tar").read_bytes()
    assert "cannot sign with none" in run("bundle sign b.tar --key none", 2)
    assert Path("b.tar").read_bytes() == before
    Path("b.tar").write_bytes(before.replace(b"program", b"pr0gram", 1))
    assert "is corrupt" in run("bundle sign b.tar --key maker", 2)
    assert not Bundle(Path("b.tar")).signatures


def write_trusting_cluster():
    spec = {"global": {"signers": "maker.signers"}, "registry": {"privateRegistry": "hub.example"}}
    return write_cluster(Path(), **spec)


@pytest.mark.parametrize(
    "command",
    [
        "create --bundle",
        "add-nodes --bundle",
        "upgrade --bundle",
        "restore backup.tar --bundle",
        "preflight --bundle",
        "bundle push --bundle",
        "bundle build -o new.tar --base",
        "images load",
    ],
)
def test_global_signers_refuses_before_any_connection(run, command, monkeypatch):
    monkeypatch.setattr(kubexm.Restore, "open_inputs", lambda _: None)  # there is no backup.tar
    write_trusting_cluster()
    make_key("other")
    words = f"{command} b.tar -f c.json"
    assert "is not signed" in run(words, 2)
    Bundle(Path("b.tar")).sign(Path("other"))
    assert "has no signature by anybody" in run(words, 2)
    Bundle(Path("b.tar")).sign(Path("maker"))
    flip("b.tar", Bundle(Path("b.tar")).files["amd64/bin/kubeadm"].offset + 100)
    assert "kubeadm is corrupt" in run(words, 2)


def test_global_signers_is_read_from_beside_the_cluster_file(run, tmp_path, monkeypatch):
    write_trusting_cluster()
    run("bundle sign b.tar --key maker")
    monkeypatch.chdir("folder")
    cluster = kubexm.load_cluster(tmp_path / "c.json")
    assert kubexm.find_bundle(cluster, tmp_path / "b.tar").version == "v1.34.3"


def test_global_signers_refuses_a_bare_image_archive(run):
    write_trusting_cluster()
    add_image(Path(), "example.com/app:1", "amd64")
    (archive,) = Path("amd64/images").iterdir()
    assert "bring its images in a signed bundle" in run(f"images load {archive} -f c.json", 2)
