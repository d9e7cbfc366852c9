"""Real programs and bundles for tests, each fetched on first use and kept.

Treat every path from here as read-only: bundles are hard links into the stock.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path

from . import debian, images
from .cache import stocked
from .machine import LabError, call, capture, remove

KUBERNETES = {
    "1.29": "1.29.4",
    "1.30": "1.30.3",
    "1.31": "1.31.4",
    "1.32": "1.32.3",
    "1.33": "1.33.4",
    "1.34": "1.34.3",
}
# The Debian suite that carries each version. forky is not released yet, so its versions may move.
CONTAINERD = {"2.1": "forky", "1.7": "trixie"}
ETCD = {"3.5.30": "forky", "3.5.16": "trixie"}
BUSYBOX_IMAGE = "docker.io/library/busybox:lab"
HAPROXY_IMAGE = "docker.io/library/haproxy:lab"


def conda_program(package: str, program: str) -> Path:
    """`program` from a conda-forge package, which may be pinned: `coredns=1.8.4`."""

    def fill(folder: Path) -> None:
        folder.rmdir()  # micromamba wants to make it
        create = [
            "micromamba",
            "create",
            "-qy",
            "--override-channels",
            "-c",
            "conda-forge",
            "-p",
            str(folder),
            package,
        ]
        if capture(*create).returncode:  # one broken download should not fail a whole test run
            remove(folder)
            call(*create)

    path = stocked(f"conda/{package.replace('=', '-')}", fill) / "bin" / program
    if not path.exists():
        raise LabError(f"the package {package} has no program {program}")
    return path


def python(version: str) -> Path:
    """A real interpreter, such as "3.8"."""
    return conda_program(f"python={version}", "python")


def kubeadm(minor: str) -> Path:
    """The real kubeadm of a minor release, "1.29" to "1.34"."""
    return conda_program(f"kubernetes-node={_choose('Kubernetes', minor, KUBERNETES)}", "kubeadm")


def busybox_archive() -> Path:
    """The image of the test pods. It needs nothing from conda-forge."""
    return _image(BUSYBOX_IMAGE, images.tools() / "bin/busybox")


def bundle_folder(version: str, containerd: str = "2.1", etcd: str = "3.5.30") -> Path:
    """Kubernetes `version`, such as "1.34.3", and all that it needs, in the bundle layout."""
    version = version.lstrip("v")
    runtime_suite = _choose("containerd", containerd, CONTAINERD)
    etcd_suite = _choose("etcd", etcd, ETCD)

    def fill(folder: Path) -> None:
        kubernetes = conda_program(f"kubernetes-server={version}", "kubeadm").parent
        client = conda_program(f"kubernetes-client={version}", "kubectl").parent
        runtime = debian.unpacked(runtime_suite, "containerd") / "usr/bin"
        store = debian.unpacked(etcd_suite, "etcd-server", "etcd-client") / "usr/bin"
        plugins = debian.unpacked("forky", "containernetworking-plugins") / "usr/lib/cni"
        out = folder / "amd64"
        _link(kubernetes, "kubeadm kubelet", out / "bin")
        _link(client, "kubectl", out / "bin")
        _link(runtime, "containerd containerd-shim-runc-v2 ctr", out / "bin")
        _link(images.tools() / "usr/sbin", "runc", out / "bin")
        _link(store, "etcd etcdctl etcdutl", out / "bin")
        _link(plugins, "bridge host-local loopback portmap", out / "cni")
        for archive in _archives(version, kubernetes, store / "etcd", etcd):
            _link(archive.parent, archive.name, out / "images")

    return stocked(f"bundles/kubernetes-{version}-containerd-{containerd}-etcd-{etcd}", fill)


def age() -> Path:
    return debian.unpacked(debian.HOST_SUITE, "age") / "usr/bin/age"


def bundle_with_age(version: str) -> Path:
    def fill(folder: Path) -> None:
        shutil.copytree(bundle_folder(version), folder, copy_function=os.link, dirs_exist_ok=True)
        _link(age().parent, "age", folder / "amd64/bin")

    return stocked(f"bundles/kubernetes-{version}-with-age", fill)


def _choose(what: str, version: str, offer: dict[str, str]) -> str:
    if version not in offer:
        raise LabError(f"no {what} {version!r} in the lab; there is {', '.join(offer)}")
    return offer[version]


def _link(source: Path, names: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names.split():
        os.link((source / name).resolve(), folder / name)


def _archives(version: str, kubernetes: Path, etcd: Path, etcd_version: str) -> list[Path]:
    """Every image that this kubeadm asks for, under its name, and the lab's own two."""
    programs = {
        "pause": images.tools() / "bin/busybox",
        "haproxy": images.tools() / "usr/sbin/haproxy",
        "coredns": conda_program("coredns=1.8.4", "coredns"),
        "etcd": etcd,
    }
    names = call(
        kubernetes / "kubeadm", "config", "images", "list", f"--kubernetes-version=v{version}"
    ).split()
    archives = [busybox_archive()]
    for name in [*names, HAPROXY_IMAGE]:
        kind = images.short_name(name)
        if kind == "etcd":  # kubeadm chooses etcd's flags by the tag, so that must be true
            name = f"{name.rpartition(':')[0]}:{etcd_version}-0"
        archives.append(_image(name, programs.get(kind, kubernetes / kind)))
    return archives


def _image(name: str, program: Path) -> Path:
    kind, tag = images.short_name(name), name.rsplit(":", 1)[1]
    # One name can stand for several programs: the etcd image holds the bundle's etcd.
    origin = hashlib.sha256(bytes(program)).hexdigest()[:8]
    archive = f"{kind}.tar"
    folder = stocked(
        f"images/{kind}-{tag}-{origin}",
        lambda folder: images.build(name, program, folder / archive),
    )
    return folder / archive
