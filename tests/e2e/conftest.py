"""Real clusters on lab hosts, made by the built archive."""

import os

import pytest

from lab import Lab
from lab.bastion import Operator


def _operator(folder, pyz):
    lab = Lab(os.environ.get("LAB", "e2e"))
    try:
        yield Operator(lab, folder, pyz)
    finally:
        if not os.environ.get("LAB_KEEP"):  # to look at the hosts after a failure
            lab.down()


@pytest.fixture
def op(tmp_path, pyz):
    yield from _operator(tmp_path, pyz)


@pytest.fixture(scope="class")
def shared(tmp_path_factory, pyz):
    """For a class whose tests take one cluster through its life, in order."""
    yield from _operator(tmp_path_factory.mktemp("bastion"), pyz)
