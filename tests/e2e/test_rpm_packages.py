"""The real dnf and rpm, on a Debian host whose apt is hidden, with packages built here."""

import shutil

import pytest

from lab import stock
from lab.bastion import VERSION, shape

pytestmark = [pytest.mark.lab, pytest.mark.long(minutes=3)]
SPEC = """Name: {name}
Version: {version}
Release: 1
Summary: A package for a test
License: MIT
BuildArch: noarch
Provides: {provides}
%description
%files
"""


def build(op, name, version, provides=""):
    """Return the package's path on the host."""
    text = SPEC.format(name=name, version=version, provides=provides or f"{name}-feature")
    (op.folder / "spec").write_text(text)
    op.lab.put("node1", op.folder / "spec", "/root/spec")
    op.lab.sh("node1", "rpmbuild --quiet -bb /root/spec")
    return f"/root/rpmbuild/RPMS/noarch/{name}-{version}-1.noarch.rpm"


def bundle(op, *paths):
    folder = op.folder / "bundle/amd64/packages/debian-12"
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        (folder / path.rpartition("/")[2]).write_bytes(op.read("node1", path))


def installed(op):
    return sorted(op.lab.sh("node1", "rpm -qa --qf '%{NAME}-%{VERSION} '").split())


class TestDnf:
    def test_bundled_packages_only_add_and_upgrade(self, shared):
        folder = shutil.copytree(stock.bundle_folder(VERSION), shared.folder / "bundle")
        shared.boot(shape(1, 0), folder)
        shared.lab.install("node1", "dnf", "rpm")
        shared.lab.sh("node1", "mv /usr/bin/apt-get /root")
        kernel = "installonlypkg(kernel-module)"
        present = [("patched", 2), ("stale", 1), ("same", 1), ("modules", 2, kernel)]
        shared.lab.sh("node1", "rpm -i " + " ".join(build(shared, *each) for each in present))
        bundled = [("patched", 1), ("stale", 2), ("same", 1), ("new", 1), ("modules", 1, kernel)]
        bundle(shared, *(build(shared, *each) for each in bundled))
        shared.spec["system"] = {"rpms": ["new-1-1.noarch", "modules-1", "patched-feature"]}
        shared.run("create", "--no-verify")
        wanted = ["modules-1", "modules-2", "new-1", "patched-2", "same-1", "stale-2"]
        assert installed(shared) == wanted
        assert "Nothing would change" in shared.run("create", "--check")

    def test_a_package_that_nothing_has_names_the_fix(self, shared):
        shared.spec["system"]["rpms"].append("absent")
        assert "put the packages in the bundle" in shared.run("create", "--no-verify", status=1)

    def test_a_versioned_name_comes_from_the_host_s_repository(self, shared):
        for version in (1, 2):
            build(shared, "absent", version)
        shared.lab.sh("node1", "mv /root/apt-get /usr/bin")
        shared.lab.install("node1", "createrepo-c")
        shared.lab.sh(
            "node1",
            "mv /usr/bin/apt-get /root; createrepo_c /root/rpmbuild/RPMS\n"
            "mkdir -p /etc/yum.repos.d\n"
            "printf '[own]\\nbaseurl=file:///root/rpmbuild/RPMS\\ngpgcheck=0\\n' "
            ">/etc/yum.repos.d/own.repo",
        )
        shared.spec["system"]["rpms"][-1] = "absent-1"
        shared.run("create", "--no-verify")
        assert "absent-1" in installed(shared)
        assert "Nothing would change" in shared.run("create", "--check")
