"""Real programs that the lab cannot fetch, from what a contributor names. Tests skip without them.

LAB_PROGRAMS is a folder in a bundle's layout, and LAB_BUNDLE a whole bundle. docs/development.md
lists the files that the tests look for.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import pytest


def _named(variable: str) -> Path:
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).resolve()


def real_bundle() -> Path:
    return _named("LAB_BUNDLE")


def path(name: str) -> Path:
    found = _named("LAB_PROGRAMS") / name
    if not found.exists():
        pytest.skip(f"LAB_PROGRAMS has no {name}")
    return found


def binaries(*names: str) -> list[str]:
    return [f"amd64/bin/{name}" for name in names]


def images(*names: str) -> list[str]:
    return [f"amd64/images/{name}.tar" for name in names]


def lay_over(base: Path, folder: Path, *names: str) -> Path:
    """Make a bundle folder of `base`, with these files added or in the place of its own."""
    files = {each.relative_to(base): each for each in base.rglob("*") if each.is_file()}
    files.update({Path(name): path(name) for name in names})
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)
    return folder
