#!/usr/bin/env python3
"""Pack kubexm.py into one runnable file, with the same bytes on every build."""

from __future__ import annotations

import argparse
import hashlib
from pathlib import Path

import kubexm

ROOT = Path(__file__).resolve().parent


def build(output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("wb") as file:
        kubexm.write_zipapp(file)
    output.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=ROOT / "dist/kubexm.pyz",
        metavar="FILE",
        help="where to write it (default: dist/kubexm.pyz)",
    )
    output = parser.parse_args().output
    build(output)
    print(f"{hashlib.sha256(output.read_bytes()).hexdigest()}  {output}")


if __name__ == "__main__":
    main()
