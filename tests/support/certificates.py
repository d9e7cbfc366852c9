"""Certificates: openssl's, and for make-believe hosts DER of the right outline, with no keys."""

import base64
import re
import shutil
import subprocess
import textwrap

import pytest

_CERTIFICATE = r"-----BEGIN CERTIFICATE-----\n.*?-----END CERTIFICATE-----\n"


def openssl_in(folder):
    """Return a function that runs openssl there, where empty.cnf shuts out the machine's own."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name = none\n[none]\n")

    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)

    return openssl


def _value(tag, content=b""):
    return bytes([tag, 0x82, *len(content).to_bytes(2, "big")]) + content


def pem(label, content):
    lines = textwrap.wrap(base64.b64encode(content).decode(), 64)
    return "\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----\n"])


def certificate(name, end="20460101000000"):
    """Make that of the CA `name`, which is both its subject and its public key."""
    own = _value(0x30, f"<{name}>".encode())
    validity = _value(0x30, b"\x17\x0d260101000000Z\x18\x0f" + end.encode() + b"Z")
    version, serial, algorithm = _value(0xA0), _value(0x02, end.encode()), _value(0x30)
    signed = _value(0x30, b"".join([version, serial, algorithm, own, validity, own, own]))
    return pem("CERTIFICATE", _value(0x30, signed))


def private_key(name):
    return pem("PRIVATE KEY", f"the key of <{name}>".encode())


def names_in(text):
    """List in order the CAs whose certificates or keys a text holds. A real one goes by its end."""
    bodies = re.findall(r"-----BEGIN [A-Z ]+-----\n(.*?)\n-----END", text or "", re.DOTALL)
    found = [re.search(rb"<([\w/ -]+ \d+)>", base64.b64decode(body)) for body in bodies]
    return [each[1].decode() if each else body[-24:] for each, body in zip(found, bodies)]


def certificates_in(text):
    return re.findall(_CERTIFICATE, text or "", re.DOTALL)
