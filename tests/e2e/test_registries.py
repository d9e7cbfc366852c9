"""The real containerd pulls from real registries, by the hosts.toml files that kubexm renders."""

import json

import pytest

import kubexm
from lab import premises, stock
from lab.bastion import VERSION, eventually, shape

pytestmark = pytest.mark.lab
PLAIN, TLS, PREFIXED, DEAD = (f"192.0.2.1:{port}" for port in (5000, 5001, 5002, 5003))
HUB, PROXIED = "docker.io/library/busybox:lab", "docker.io/library/proxied:lab"
TRUSTED = {TLS: {"caFile": "root.crt"}}
# Each has the file's `registry`, and an image that must come.
FORMS = {
    "plain mirror": ({"registryMirrors": [f"http://{PLAIN}/"]}, HUB),
    "mirror with /v2": ({"registryMirrors": [f"http://{PLAIN}/v2"]}, HUB),
    "second mirror": ({"registryMirrors": [f"http://{DEAD}", f"http://{PLAIN}"]}, HUB),
    "mirror with a CA": ({"registryMirrors": [f"https://{TLS}"], "auths": TRUSTED}, HUB),
    "insecure mirror": ({"registryMirrors": [f"https://{TLS}"], "insecureRegistries": [TLS]}, HUB),
    "Harbor's project": ({"registryMirrors": [f"http://{PLAIN}/project"]}, PROXIED),
    "Harbor's project below /v2": ({"registryMirrors": [f"http://{PLAIN}/v2/project/"]}, PROXIED),
    "mirror behind a prefix": ({"registryMirrors": [f"http://{PREFIXED}/prefix"]}, HUB),
    "insecure, plain": ({"insecureRegistries": [PLAIN]}, f"{PLAIN}/library/busybox:lab"),
    "insecure, as a URL": (
        {"insecureRegistries": [f"https://{TLS}/"]},
        f"{TLS}/library/busybox:lab",
    ),
    "insecure private registry": (
        {"privateRegistry": PLAIN, "insecureRegistries": [f"http://{PLAIN}"]},
        "registry.example/library/busybox:lab",
    ),
    "private registry beside a mirror": (
        {
            "privateRegistry": f"{TLS}/project",
            "auths": TRUSTED,
            "registryMirrors": [f"http://{DEAD}"],
        },
        PROXIED,
    ),
    "private registry beside another's settings": (
        {"privateRegistry": TLS, "auths": TRUSTED, "insecureRegistries": [DEAD]},
        f"{DEAD}/library/busybox:lab",
    ),
}


@pytest.fixture(scope="class")
def site(shared):
    lab, folder = shared.lab, shared.folder
    shared.boot(shape(1, 0))
    for name in ("containerd", "ctr"):
        lab.put(
            "node1", stock.bundle_folder(VERSION) / "amd64/bin" / name, f"/usr/local/bin/{name}"
        )
    lab.sh("node1", "systemd-run containerd")
    premises.certificate(folder, "root")
    leaf = ["basicConstraints=CA:FALSE", "subjectAltName=IP:192.0.2.1"]
    premises.certificate(folder, "registry", "root", *leaf)
    tls = {"certificate": str(folder / "registry.crt"), "key": str(folder / "registry.key")}
    with premises.registry(lab, folder, 5000), premises.registry(
        lab, folder, 5001, tls=tls
    ), premises.registry(lab, folder, 5002, prefix="/prefix/"):
        copy = ["env", "no_proxy=*", "NO_PROXY=*", "skopeo", "copy", "--dest-tls-verify=false"]
        copy.append(f"oci-archive:{stock.busybox_archive()}")
        for name in ("library/busybox", "project/library/proxied"):
            target = f"docker://{PLAIN}/{name}:lab"
            eventually(lambda target=target: not lab.run(*copy, target).returncode, 30)
        yield shared


def pull(op, registry, image):
    """Return what ctr says of a failure, or nothing."""
    op.spec["registry"] = registry
    (op.folder / "cluster.json").write_text(json.dumps(op.document))
    spec = kubexm.load_cluster(op.folder / "cluster.json")
    op.lab.sh("node1", "rm -rf /etc/containerd; mkdir -p /etc/containerd/certs.d")
    for file in kubexm.Containerd(kubexm.make_model(spec, {})).registry_files():
        (op.folder / "file").write_text(file.text(spec.hosts[0], kubexm.Facts()))
        op.lab.put("node1", op.folder / "file", file.path)
    command = f"ctr images pull --hosts-dir /etc/containerd/certs.d {image}"
    return op.lab.sh("node1", f"said=$({command} 2>&1) || echo $said")


class TestRegistries:
    @pytest.mark.parametrize("form", FORMS)
    def test_an_image_comes(self, site, form):
        assert pull(site, *FORMS[form]) == ""

    def test_a_mirror_that_is_not_trusted_gives_none(self, site):
        assert "failed to resolve" in pull(site, {"registryMirrors": [f"https://{TLS}"]}, HUB)
