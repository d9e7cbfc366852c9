"""Container images, built from real programs because no registry is in reach."""

from __future__ import annotations

import hashlib
import io
import json
import re
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from . import debian
from .machine import call, capture

LIBRARIES = "usr/lib/x86_64-linux-gnu"
LOADER = "ld-linux-x86-64.so.2"
PATH = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"
ENTRYPOINTS = {
    # kubeadm's upgrade check runs the pause image with -v and expects it to exit.
    "pause": ["/bin/sh", "-c", '[ -n "$1" ] || exec sleep 2147483647', "pause"],
    # CoreDNS 1.8.4 predates the `cache { disable }` lines that kubeadm writes.
    "coredns": [
        "/bin/sh",
        "-c",
        "sed '/disable /d' /etc/coredns/Corefile >/dev/shm/Corefile; "
        "exec coredns -conf /dev/shm/Corefile",
    ],
}


def short_name(image: str) -> str:
    """`pause` for `example.org/pause:3.10`."""
    return image.rsplit("/", 1)[1].split(":")[0]


def tools() -> Path:
    """runc, busybox, haproxy and ipset, with the libraries that a host's root file system lacks."""
    return debian.unpacked(
        debian.HOST_SUITE,
        "runc",
        "busybox",
        "haproxy",
        "liblua5.3-0",
        "libopentracing-c-wrapper0",
        "libopentracing1",
        "ipset",
        "libipset13",
    )


def build(image: str, program: Path, out: Path) -> None:
    """Write to `out` an OCI archive called `image` that holds `program` and what it needs."""
    kind = short_name(image)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        for folder in ("usr/local/bin", "usr/sbin", LIBRARIES, "lib64", "bin", "etc", "tmp"):
            (root / folder).mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        shutil.copy(debian.rootfs() / LIBRARIES / LOADER, root / "lib64")
        _add_program(root, program)
        if kind in ("pause", "busybox", "coredns", "app"):
            _add_shell(root)
        if kind == "app":  # an application, which differs by its tag
            (root / "etc/version").write_text(image.rpartition(":")[2])
        if kind == "kube-proxy":
            _add_firewall(root)
        call("chmod", "-R", "a+rX", root)  # whatever the umask: CoreDNS may not run as root
        _write_archive(out, image, _layer(root), ENTRYPOINTS.get(kind, []))


def _load(*argv: str | Path) -> list[str | Path]:
    """A command for the hosts' loader, so that this machine's own libraries play no part."""
    system = debian.rootfs() / LIBRARIES
    return [system / LOADER, "--library-path", f"{system}:{tools() / LIBRARIES}", *argv]


def _add_program(root: Path, program: Path, folder: str = "usr/local/bin") -> None:
    shutil.copy(program, root / folder)
    if capture(*_load("--verify", program)).returncode == 0:  # else it is linked statically
        for library in re.findall(r"=> (/\S+)", call(*_load("--list", program))):
            shutil.copy(library, root / LIBRARIES)


def _add_shell(root: Path) -> None:
    busybox = tools() / "bin/busybox"
    _add_program(root, busybox)
    for applet in call(*_load(busybox, "--list")).split():
        (root / "bin" / applet).symlink_to("/usr/local/bin/busybox")


def _add_firewall(root: Path) -> None:
    system = debian.rootfs()
    for program in ("xtables-nft-multi", "nft"):
        _add_program(root, system / "usr/sbin" / program, "usr/sbin")
    _add_program(root, tools() / "usr/sbin/ipset", "usr/sbin")  # for IPVS
    for family in ("iptables", "ip6tables"):
        for verb in ("", "-save", "-restore"):
            (root / "usr/sbin" / (family + verb)).symlink_to("xtables-nft-multi")
    # iptables opens its extensions at run time, and some of them need libm.
    shutil.copytree(system / LIBRARIES / "xtables", root / LIBRARIES / "xtables")
    shutil.copy(system / LIBRARIES / "libm.so.6", root / LIBRARIES)
    shutil.copy(system / "etc/protocols", root / "etc")


def _layer(root: Path) -> bytes:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(root, arcname=".")
    return layer.getvalue()


def _write_archive(out: Path, image: str, layer: bytes, entrypoint: list[str]) -> None:
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind: str, content: bytes | dict[str, Any]) -> dict[str, Any]:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        files[f"blobs/sha256/{digest}"] = data
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": f"sha256:{digest}",
            "size": len(data),
        }

    contents = blob("layer.v1.tar", layer)
    config = blob(
        "config.v1+json",
        {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Entrypoint": entrypoint, "Env": [PATH]},
            "rootfs": {"type": "layers", "diff_ids": [contents["digest"]]},
        },
    )
    manifest = blob(
        "manifest.v1+json",
        {
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config,
            "layers": [contents],
        },
    )
    manifest["annotations"] = {"io.containerd.image.name": image}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode()
    with tarfile.open(out, "w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
