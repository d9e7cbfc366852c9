"""What a site has beside its cluster, on the bastion: a CA, logins, a proxy, DNS, an S3 store."""

from __future__ import annotations

import base64
import contextlib
import json
import ssl
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Iterator

from . import stock
from .hosts import BASTION, Lab
from .machine import Word, call

ISSUER_PORT, PROXY_PORT, S3_PORT = 8443, 3128, 9000
ISSUER = f"https://{BASTION}:{ISSUER_PORT}"
RCLONE_CONF = f"""[site]
type = s3
provider = Minio
endpoint = http://{BASTION}:{S3_PORT}
access_key_id = minioadmin
secret_access_key = minioadmin
"""


def certificate(folder: Path, name: str, issuer: str = "", *extensions: str) -> str:
    """Writes NAME.crt and NAME.key. Without extensions it is a CA's."""
    command = f"openssl req -x509 -nodes -days 730 -newkey rsa:2048 -subj /CN={name}".split()
    command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    if issuer:
        command += ["-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key"]
    for extension in extensions or ["keyUsage=keyCertSign,digitalSignature"]:
        command += ["-addext", extension]
    call(*command, cwd=folder)
    return (folder / f"{name}.crt").read_text()


def _encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def id_token(folder: Path, user: str, groups: list[str]) -> str:
    claims = {"iss": ISSUER, "aud": "kubernetes", "sub": user, "groups": groups}
    parts = [{"alg": "RS256"}, {**claims, "exp": int(time.time()) + 3600}]
    signed = ".".join(_encoded(json.dumps(part).encode()) for part in parts)
    sign = ["openssl", "dgst", "-sha256", "-sign", "login.key"]
    return f"{signed}.{_encoded(subprocess.check_output(sign, input=signed.encode(), cwd=folder))}"


@contextlib.contextmanager
def _running(lab: Lab, log: Path, *argv: Word) -> Iterator[Path]:
    with log.open("ab") as out, subprocess.Popen(
        lab.command(*argv), stdout=out, stderr=out, cwd=Path(__file__).parents[1]
    ) as server:
        try:
            yield log
        finally:
            server.kill()


def identity_provider(lab: Lab, folder: Path) -> contextlib.AbstractContextManager[Path]:
    """At ISSUER, with a certificate from the folder's root.crt."""
    certificate(
        folder, "login", "root", "basicConstraints=CA:FALSE", f"subjectAltName=IP:{BASTION}"
    )
    modulus = call("openssl", "rsa", "-in", folder / "login.key", "-noout", "-modulus")
    key = {"kty": "RSA", "e": "AQAB", "n": _encoded(bytes.fromhex(modulus.partition("=")[2]))}
    document = {"issuer": ISSUER, "jwks_uri": f"{ISSUER}/keys", "keys": [key]}
    (folder / "issuer.json").write_text(json.dumps(document))
    serve = [sys.executable, "-m", "lab.premises", str(ISSUER_PORT), folder]
    return _running(lab, folder / "issuer.log", *serve)


def proxy(lab: Lab, folder: Path) -> contextlib.AbstractContextManager[Path]:
    """It logs each request, and passes none on."""
    return _running(
        lab, folder / "proxy.log", sys.executable, "-m", "lab.premises", str(PROXY_PORT)
    )


def name_server(
    lab: Lab, folder: Path, port: int, entry: str
) -> contextlib.AbstractContextManager[Path]:
    """It knows one line of a hosts file."""
    corefile = folder / f"Corefile-{port}"
    corefile.write_text(f".:{port} {{\n bind {BASTION}\n hosts /dev/null {{\n  {entry}\n }}\n}}\n")
    coredns = stock.conda_program("coredns=1.8.4", "coredns")
    return _running(lab, folder / "dns.log", coredns, "-conf", corefile)


def object_store(lab: Lab, folder: Path) -> contextlib.AbstractContextManager[Path]:
    """MinIO, which is the remote `site` of RCLONE_CONF."""
    minio = stock.conda_program("minio-server", "minio")
    serve = ["env", "MINIO_UPDATE=off", "MINIO_BROWSER=off", minio, "server", folder / "s3"]
    options = ["--address", f"{BASTION}:{S3_PORT}", "--certs-dir", folder / "s3-certs"]
    return _running(lab, folder / "s3.log", *serve, *options)


def registry(
    lab: Lab, folder: Path, port: int, **http: object
) -> contextlib.AbstractContextManager[Path]:
    """It serves what is in the folder's `storage`, with these further settings for HTTP."""
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "http": {"addr": f"{BASTION}:{port}", **http},
    }
    config = folder / f"registry-{port}.yaml"
    config.write_text(json.dumps(settings))
    return _running(lab, folder / f"registry-{port}.log", "docker-registry", "serve", config)


class _Handler(BaseHTTPRequestHandler):
    document = b""

    def do_GET(self) -> None:
        """One document serves as both the discovery document and the keys."""
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(self.document)

    def do_CONNECT(self) -> None:
        self.send_error(403, f"login {self.headers['Proxy-Authorization']}")


def _serve(port: str, folder: str = "") -> None:
    # HTTPServer would look its own address up in the DNS.
    ThreadingHTTPServer.server_bind = lambda self: self.socket.bind(self.server_address)
    with ThreadingHTTPServer((BASTION, int(port)), _Handler) as server:
        if folder:
            _Handler.document = Path(folder, "issuer.json").read_bytes()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(f"{folder}/login.crt", f"{folder}/login.key")
            server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        server.serve_forever()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
