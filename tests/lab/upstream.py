"""Stand-ins for the upstream sites, stocked from a bundle folder: a file server and a registry.

    with Upstream(stock.bundle_folder("1.34.3"), lab.command(), "192.0.2.1") as upstream:
        document["spec"].update(upstream.settings(private=True))

The URLs are spelt out here, not taken from kubexm, so that a slip in its table shows.
Where the folder has no image of kube-router, a build needs `network.policy: none`.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import IO, Any, Mapping, NamedTuple, Sequence

from .machine import LabError, Word, call, wait_until

USER, PASSWORD = "lab", "registry-password"
FILE_HOSTS = (
    "dl.k8s.io",
    "github.com",
    "raw.githubusercontent.com",
    "get.helm.sh",
    "traefik.github.io",
    "files.example",
)  # the last is for whatever a test publishes
REGISTRY_HOSTS = ("registry.k8s.io", "docker.io", "ghcr.io", "quay.io")
# What the folder's programs are published as. None is upstream's own build, so none may have a
# version whose SHA-256 kubexm pins. The first three are what the lab's programs really are.
VERSIONS = {
    "containerd": "2.1.9",
    "runc": "1.1.5",
    "etcd": "3.5.30",
    "cni": "1.9.0",
    "crictl": "1.31.1",
    "helm": "3.19.2",
    "calico": "3.32.0",
    "flannel": "0.28.8",
}
INDEX = "application/vnd.oci.image.index.v1+json"


class Request(NamedTuple):
    method: str
    path: str  # a file's is /HOST/PATH, an image's /v2/HOST/NAME/...
    status: int
    range: str = ""


class Upstream:
    """Both servers use TLS from one private CA; the registry also wants a login.

    They listen on `address`, behind the argv `prefix`. `helm` is a program to publish as helm's
    release, where the folder has none. The folder's `manifests/` are published too.
    """

    def __init__(
        self,
        folder: Path,
        prefix: Sequence[Word] = (),
        address: str = "127.0.0.1",
        versions: Mapping[str, str] | None = None,
        helm: Path | None = None,
    ) -> None:
        self.folder, self.prefix, self.address, self.helm = folder, prefix, address, helm
        self.versions = {**VERSIONS, **(versions or {})}
        self.version = ""  # of Kubernetes, from the API server's image
        self.images: list[str] = []

    def __enter__(self) -> Upstream:
        with contextlib.ExitStack() as self._stack:
            self.root = Path(self._stack.enter_context(tempfile.TemporaryDirectory("-upstream")))
            self.ca_file = self.root / "ca.crt"
            self._make_credentials()
            self.publish_images(self.folder)
            self._stock_files()
            self.file_server = self._start(
                "files", sys.executable, "-m", "lab.upstream", self.root, self.address
            )
            self.registry = self._start(
                "registry", "docker-registry", "serve", self._registry_config()
            )
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    # For tests.

    def settings(self, private: bool = False) -> dict[str, Any]:
        """`artifacts` and `registry` for a cluster file's spec.

        With `private`, images are pushed to and pulled from an empty corner of the registry.
        """
        hosts = {*REGISTRY_HOSTS, *(image.partition("/")[0] for image in self.images)}
        mirrors = {
            **{host: f"https://{self.file_server}/{host}" for host in FILE_HOSTS},
            **{host: f"https://{self.registry}/v2/{host}" for host in sorted(hosts)},
        }
        login = {"username": USER, "password": PASSWORD, "caFile": str(self.ca_file)}
        corner = {"privateRegistry": f"{self.registry}/private"} if private else {}
        return {
            "artifacts": {
                "mirrors": mirrors,
                "caFile": str(self.ca_file),
                "versions": dict(self.versions),
            },
            "registry": {"auths": {self.registry: login}, **corner},
        }

    def path(self, url: str) -> Path:
        """The file behind an upstream URL."""
        path = self.root / "files" / url.partition("://")[2]
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def publish(self, url: str, content: bytes) -> str:
        self.path(url).unlink(missing_ok=True)  # it may be a link into the stock
        self.path(url).write_bytes(content)
        return url

    def misbehave(self, url: str, *faults: int | str) -> None:
        """Answer a file's next requests with a status, "cut", "ignore range" or a URL to go to."""
        Path(f"{self.path(url)}.faults").write_text(json.dumps(faults))

    def requests(self) -> list[Request]:
        """All so far: the file server's in order, then the registry's."""
        files = re.findall(r"^request (.*)\n", self._log("files"), re.MULTILINE)
        pulls = re.findall(r'"([A-Z]+) (/v2/\S*) HTTP/[\d.]+" (\d+)', self._log("registry"))
        return [
            *(Request(*json.loads(line)) for line in files),
            *(Request(method, path, int(status)) for method, path, status in pulls),
        ]

    def forget_requests(self) -> None:
        for name in ("files", "registry"):
            (self.root / f"{name}.log").write_bytes(b"")

    # The servers.

    def _log(self, name: str) -> str:
        return (self.root / f"{name}.log").read_text(errors="replace")

    def _start(self, name: str, *argv: Word) -> str:
        """Return its address and the port that it chose."""
        with open(self.root / f"{name}.log", "ab") as log:
            server = subprocess.Popen(
                [*map(str, [*self.prefix, *argv])],
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
                cwd=Path(__file__).parents[1],
            )
        self._stack.callback(server.wait)
        self._stack.callback(server.kill)
        ready = re.compile(r"listening on ([\d.]+:\d+)")
        wait_until(
            lambda: server.poll() is not None or bool(ready.search(self._log(name))), 60, pause=0.02
        )
        found = ready.search(self._log(name))
        if not found:
            raise LabError(f"the {name} server did not start:\n{self._log(name)}")
        return found[1]

    def _make_credentials(self) -> None:
        new = [
            "openssl",
            "req",
            "-x509",
            "-nodes",
            "-days",
            "30",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:prime256v1",
        ]
        # As plain as a site's own: it has no key usage, which strict verifiers miss.
        call(*new, "-subj", "/CN=lab CA", "-keyout", "ca.key", "-out", "ca.crt", cwd=self.root)
        call(
            *new,
            "-subj",
            "/CN=upstream",
            "-keyout",
            "tls.key",
            "-out",
            "tls.crt",
            "-CA",
            "ca.crt",
            "-CAkey",
            "ca.key",
            "-addext",
            "basicConstraints=CA:FALSE",
            "-addext",
            f"subjectAltName=IP:{self.address}",
            cwd=self.root,
        )
        call("htpasswd", "-cbB", "-C", "4", self.root / "htpasswd", USER, PASSWORD)

    def _registry_config(self) -> Path:
        config = self.root / "registry.yaml"
        config.write_text(
            json.dumps(
                {
                    "version": 0.1,
                    "storage": {"filesystem": {"rootdirectory": str(self.root / "registry")}},
                    "auth": {"htpasswd": {"realm": "lab", "path": str(self.root / "htpasswd")}},
                    "http": {
                        "addr": f"{self.address}:0",
                        "secret": "lab",
                        "tls": {
                            "certificate": str(self.root / "tls.crt"),
                            "key": str(self.root / "tls.key"),
                        },
                    },
                }
            )
        )
        return config

    # Stocking the file server.

    def _release(self, project: str, component: str, file: str) -> str:
        version = self.versions[component]
        return f"https://github.com/{project}/releases/download/v{version}/{file.format(version)}"

    def _stock_files(self) -> None:
        for arch in ("amd64", "arm64"):
            if (self.folder / arch).is_dir():
                self._stock_programs(arch, self.folder / arch / "bin")
        calico = f"projectcalico/calico/v{self.versions['calico']}/manifests/calico.yaml"
        for name, url in (
            ("calico", f"https://raw.githubusercontent.com/{calico}"),
            ("flannel", self._release("flannel-io/flannel", "flannel", "kube-flannel.yml")),
        ):
            if (manifest := self.folder / f"manifests/{name}.yaml").exists():
                self.publish(url, manifest.read_bytes())
        for sums in (self.root / "files").rglob("runc.sha256sum"):
            sums.write_text(
                "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n"
                f"{sums.read_text()}-----BEGIN PGP SIGNATURE-----\n"
            )

    def _stock_programs(self, arch: str, programs: Path) -> None:
        for name in ("kubeadm", "kubelet", "kubectl"):
            file = self.path(f"https://dl.k8s.io/release/{self.version}/bin/linux/{arch}/{name}")
            file.symlink_to((programs / name).absolute())
            Path(f"{file}.sha256").write_text(_sha256(file))
        runc = self.path(self._release("opencontainers/runc", "runc", f"runc.{arch}"))
        runc.symlink_to((programs / "runc").absolute())
        _list_checksum(runc, "runc.sha256sum")
        self._tar(
            self._release(
                "containerd/containerd", "containerd", f"containerd-static-{{}}-linux-{arch}.tar.gz"
            ),
            "{}.sha256sum",
            {
                f"bin/{name}": programs / name
                for name in ("containerd", "containerd-shim-runc-v2", "ctr")
            },
        )
        etcd = f"etcd-v{self.versions['etcd']}-linux-{arch}"
        self._tar(
            self._release("etcd-io/etcd", "etcd", f"{etcd}.tar.gz"),
            "SHA256SUMS",
            {f"{etcd}/{name}": programs / name for name in ("etcd", "etcdctl", "etcdutl")},
        )
        self._tar(
            self._release(
                "containernetworking/plugins", "cni", f"cni-plugins-linux-{arch}-v{{}}.tgz"
            ),
            "{}.sha256",
            {
                "./LICENSE": Path(__file__),
                **{f"./{each.name}": each for each in (programs.parent / "cni").iterdir()},
            },
        )
        # No source in reach has crictl, so a script that says how it was called stands in for it.
        crictl = self.root / "crictl"
        crictl.write_text('#!/bin/sh\necho "crictl $*"; cat /etc/crictl.yaml\n')
        self._tar(
            self._release(
                "kubernetes-sigs/cri-tools", "crictl", f"crictl-v{{}}-linux-{arch}.tar.gz"
            ),
            "{}.sha256",
            {"crictl": crictl},
        )
        if (helm := self.helm or programs / "helm").exists():
            self._tar(
                f"https://get.helm.sh/helm-v{self.versions['helm']}-linux-{arch}.tar.gz",
                "{}.sha256sum",
                {f"linux-{arch}/helm": helm},
            )

    def _tar(self, url: str, sums: str, members: Mapping[str, Path]) -> None:
        with tarfile.open(self.path(url), "w:gz", compresslevel=0, dereference=True) as tar:
            for name, path in members.items():
                tar.add(path, name)
        _list_checksum(self.path(url), sums)

    # Stocking the registry: straight into its storage, which takes no time and no client.

    def publish_images(self, folder: Path) -> None:
        """Those of a bundle folder. A tag that is there already moves."""
        indexes: dict[str, list[dict[str, Any]]] = {}
        for archive in sorted(folder.glob("*/images/*.tar")):
            with tarfile.open(archive) as tar:
                files = {each.name: tar.extractfile(each) for each in tar if each.isreg()}
                (entry,) = json.load(files["index.json"])["manifests"]
                image = entry.pop("annotations")["io.containerd.image.name"]
                for name, content in files.items():
                    if name.startswith("blobs/"):
                        digest = name.rpartition("/")[2]
                        kind = "_manifests/revisions" if digest in entry["digest"] else "_layers"
                        self._store(image, kind, digest, content)
            entry["platform"] = {"os": "linux", "architecture": archive.parents[1].name}
            indexes.setdefault(image, []).append(entry)
        for image, entries in indexes.items():
            self._tag(image, {"schemaVersion": 2, "mediaType": INDEX, "manifests": entries})

    def _tag(self, image: str, index: dict[str, Any]) -> None:
        repository, _, tag = image.rpartition(":")
        with tempfile.TemporaryFile() as content:
            digest = hashlib.sha256(data := json.dumps(index).encode()).hexdigest()
            content.write(data)
            content.seek(0)
            self._store(image, "_manifests/revisions", digest, content)
        self._link(f"{repository}/_manifests/tags/{tag}/current", digest)
        self.images.append(image)
        if repository.endswith("/kube-apiserver"):
            self.version = tag
        elif repository.endswith("/haproxy"):
            self.versions["haproxy"] = tag

    def blob(self, digest: str) -> Path:
        """Where the registry keeps the bytes with this SHA-256."""
        return self.root / "registry/docker/registry/v2/blobs/sha256" / digest[:2] / digest / "data"

    def _store(self, image: str, kind: str, digest: str, content: IO[bytes]) -> None:
        self.blob(digest).parent.mkdir(parents=True, exist_ok=True)
        with open(self.blob(digest), "wb") as out:
            shutil.copyfileobj(content, out, 1 << 20)
        self._link(f"{image.rpartition(':')[0]}/{kind}/sha256/{digest}", digest)

    def _link(self, place: str, digest: str) -> None:
        folder = self.root / "registry/docker/registry/v2/repositories" / place
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "link").write_text(f"sha256:{digest}")


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _list_checksum(file: Path, sums: str) -> None:
    with open(file.with_name(sums.format(file.name)), "a") as out:
        out.write(f"{_sha256(file)}  {file.name}\n")


class _Files(BaseHTTPRequestHandler):
    """Files with ranges and planned faults. It runs in a process of its own, for the prefix."""

    root: Path
    lock = threading.Lock()

    def do_GET(self) -> None:
        file = self.root / "files" / self.path.lstrip("/")
        fault = self._next_fault(Path(f"{file}.faults"))
        if "://" in str(fault):
            self.send_response(302)
            self.send_header("Location", str(fault))
            self.end_headers()
            return
        if isinstance(fault, int) or ".." in file.parts or not file.is_file():
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        size = file.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(asked[1]) if asked and fault != "ignore range" else 0
        if start and start >= size:
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(size - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        with open(file, "rb") as content:
            content.seek(start)
            if fault == "cut":
                self.wfile.write(content.read((size - start) // 2))
            else:
                shutil.copyfileobj(content, self.wfile, 1 << 20)

    def _next_fault(self, plan: Path) -> int | str | None:
        with self.lock:
            faults = json.loads(plan.read_text()) if plan.exists() else []
            if faults:
                plan.write_text(json.dumps(faults[1:]))
        return faults[0] if faults else None

    def log_request(self, code: int | str = 0, size: int | str = 0) -> None:
        record = [self.command, self.path, int(code), self.headers["Range"] or ""]
        with self.lock:
            print("request", json.dumps(record), flush=True)

    def log_error(self, *arguments: Any) -> None:
        pass


def _serve(root: str, address: str) -> None:
    _Files.root = Path(root)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{root}/tls.crt", f"{root}/tls.key")
    ThreadingHTTPServer.request_queue_size = 64
    # HTTPServer would look its own address up in the DNS.
    ThreadingHTTPServer.server_bind = lambda self: self.socket.bind(self.server_address)
    with ThreadingHTTPServer((address, 0), _Files) as server:
        server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        print(f"listening on {address}:{server.socket.getsockname()[1]}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
