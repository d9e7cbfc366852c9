"""A site's own ssh settings are never weakened. `ssh -G` says what holds, and connects nowhere."""

import contextlib
import os
import shutil
import subprocess

import pytest

import kubexm as k

LOGIN = k.Login("127.0.0.1")


@pytest.fixture
def effective(tmp_path, monkeypatch):
    """The settings with which ssh would log in, given the text of ~/.ssh/config."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()

    def effective(config, login=LOGIN, **options):
        (tmp_path / ".ssh/config").write_text(f"{config}\n")
        (tmp_path / ".ssh/config").chmod(0o600)
        with contextlib.closing(k.ConnectionPool([k.Host("a", login)], **options)) as pool:
            argv = ["ssh", "-G", *pool.options(login), "--", login.address]
            lines = subprocess.check_output(argv, text=True).splitlines()
        return dict(line.partition(" ")[::2] for line in lines)

    return effective


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("StrictHostKeyChecking yes", "true"),
        ("stricthostkeychecking=Yes", "true"),
        ("Host 127.0.0.*\n StrictHostKeyChecking yes", "true"),
        ("Match user root\n StrictHostKeyChecking yes", "true"),
        (
            "Host other\n StrictHostKeyChecking yes\nHost *\n StrictHostKeyChecking ask",
            "accept-new",
        ),
        ("StrictHostKeyChecking accept-new", "accept-new"),
        ("StrictHostKeyChecking no", "accept-new"),
    ],
)
def test_host_keys_are_checked_at_least_as_the_site_asks(effective, config, expected):
    assert effective(config)["stricthostkeychecking"] == expected


def test_so_they_are_with_a_password_and_another_known_hosts_file(effective, tmp_path):
    login = k.Login("127.0.0.1", user="ops", password=k.Secret("an-ssh-password"))
    found = effective("StrictHostKeyChecking yes", login, known_hosts=tmp_path / "known")
    assert found["stricthostkeychecking"] == "true"


def test_settings_that_cannot_be_read_are_not_overridden(effective, tmp_path, monkeypatch):
    """As when a `Match exec` hangs, or a site's wrapper of ssh does not pass -G on."""
    (tmp_path / "ssh").write_text(
        f'#!/bin/sh\nmkdir "$0.asked" 2>&- && exit 255\nexec {shutil.which("ssh")} "$@"\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert effective("StrictHostKeyChecking yes")["stricthostkeychecking"] == "true"


def test_the_cluster_file_may_be_stricter_than_the_site(effective):
    found = effective("StrictHostKeyChecking no", strict_host_keys=True)
    assert found["stricthostkeychecking"] == "true"


@pytest.mark.parametrize(
    ("allowed", "offered"),
    [
        ("aes256-gcm@openssh.com,aes256-ctr", "aes256-gcm@openssh.com,aes256-ctr"),
        ("aes256-ctr,aes128-gcm@openssh.com", "aes128-gcm@openssh.com,aes256-ctr"),
    ],
)
def test_no_cipher_is_added_to_the_sites_list(effective, allowed, offered):
    assert effective(f"Ciphers {allowed}")["ciphers"] == offered
