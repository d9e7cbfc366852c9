#!/usr/bin/env python3
"""Pack kubexm.py into one runnable file, with the same bytes on every build."""

from __future__ import annotations

import argparse
import hashlib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent

# Any Python must be able to parse this, to say what is wrong before kubexm.py is a SyntaxError.
MAIN = b"""\
import sys

if sys.version_info < (3, 8):
    sys.stderr.write("kubexm needs Python 3.8 or later; this is %d.%d\\n" % sys.version_info[:2])
    sys.exit(2)

import kubexm

sys.exit(kubexm.main())
"""


def entry(name: str) -> zipfile.ZipInfo:
    """A header that says nothing about the machine or the moment of the build."""
    info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    info.create_system = 3  # Unix
    info.external_attr = 0o100644 << 16
    # zlib builds differ in their output, and a minimal Python may have none.
    info.compress_type = zipfile.ZIP_STORED
    return info


def build(output: Path) -> None:
    # A checkout on Windows may have turned the line endings.
    module = (ROOT / "kubexm.py").read_bytes().replace(b"\r\n", b"\n")
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("wb") as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(entry("__main__.py"), MAIN)
            archive.writestr(entry("kubexm.py"), module)
    output.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist/kubexm.pyz",
                        metavar="FILE", help="where to write it (default: dist/kubexm.pyz)")
    output = parser.parse_args().output
    build(output)
    print(f"{hashlib.sha256(output.read_bytes()).hexdigest()}  {output}")


if __name__ == "__main__":
    main()
