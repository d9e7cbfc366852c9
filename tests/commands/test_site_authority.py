"""A site's CA, from openssl: the same one issued anew, and a move to another."""

from datetime import datetime, timezone

import pytest

import kubexm
from kubexm import CLUSTER_CA, ca_identities, ca_identity
from support.certificates import openssl_in
from support.hosts import SHAPES, Site, merged
from support.hosts_state import API_SERVER

KINDS = {"ec": "EC -pkeyopt ec_paramgen_curve:P-256", "rsa": "RSA"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For each kind of key: KIND.crt, and that CA with a later end, an earlier one, a new name."""
    folder = tmp_path_factory.mktemp("site")
    openssl = openssl_in(folder)

    for kind, algorithm in KINDS.items():
        openssl(f"genpkey -algorithm {algorithm} -out {kind}.key")
        for name, days in {"": 900, "-later": 12000, "-earlier": 800, "-renamed": 900}.items():
            subject = "renamed" if name == "-renamed" else "site"
            openssl(
                f"req -x509 -config empty.cnf -key {kind}.key -out {kind}{name}.crt -days {days} "
                f"-subj /CN={subject} -addext basicConstraints=critical,CA:TRUE"
            )
    return folder


@pytest.fixture
def pem(folder):
    return {path.stem: path.read_text() for path in folder.glob("*.crt")}


def naming(name):
    key = f"{name.partition('-')[0]}.key"
    return {"security": {"ca": {"certFile": f"{name}.crt", "keyFile": key}}}


@pytest.fixture
def build(folder):
    return lambda shape="one, kubexm": Site.built(folder, merged(SHAPES[shape], naming("ec")))


def held(site):
    return set(site.world.seen_by(CLUSTER_CA).values())


def test_a_ca_is_its_subject_and_its_key(pem):
    groups = kubexm.group_by(sorted(pem), lambda name: ca_identity(pem[name]))
    assert list(groups.values()) == [
        ["ec", "ec-earlier", "ec-later"],
        ["ec-renamed"],
        ["rsa", "rsa-earlier", "rsa-later"],
        ["rsa-renamed"],
    ]
    both = ca_identities(f"a comment\n{pem['ec-later']}{pem['rsa']}".replace("\n", "\r\n"))
    assert both == {ca_identity(pem["ec"]), ca_identity(pem["rsa"])}


def test_a_damaged_one_is_like_no_other(pem):
    lines = pem["rsa"].splitlines(keepends=True)
    damaged = ["", "text", *("".join([*lines[:kept], lines[-1]]) for kept in (1, 2, 3))]
    assert len({ca_identity(each) for each in [*damaged, pem["rsa"]]}) == len(damaged) + 1


@pytest.mark.parametrize(("name", "days"), [("ec", 900), ("rsa-later", 12000)])
def test_its_end_is_read_also_after_2049(pem, name, days):
    left = kubexm.expiry_of(pem[name]) - datetime.now(timezone.utc)
    assert round(left.total_seconds() / 86400) == days


def test_create_takes_it_issued_anew_one_control_plane_at_a_time(build, pem):
    site, serving = build("three, kubexm"), []
    site.edit(naming("ec-later"))
    assert any("ca.crt is not the cluster's newest" in each for each in site.differences())
    site.world.watcher = lambda world: serving.append(len(world.running(API_SERVER)))
    run = site.do("create")
    assert held(site) == {site.world.api.published_ca} == {pem["ec-later"]}
    assert [each.host for each in run.having("start", API_SERVER)] == list("abc")
    assert min(serving) == 2
    assert site.differences() == [] and site.do("create").having("start") == []


@pytest.mark.parametrize("host", "abw")
def test_a_run_that_is_killed_meanwhile_is_finished_by_the_next(build, pem, host):
    site = build("three, kubexm")
    site.edit(naming("ec-later"))
    site.kill("take the CA's certificate", host)
    site.do("create", None)
    assert site.is_killed and site[host].read(CLUSTER_CA) == pem["ec"]
    site.do("create")
    assert held(site) == {pem["ec-later"]}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("ec-earlier", "before the certificate that the cluster has for that key"),
        ("ec-renamed", "`certs rotate-ca`"),
        ("rsa", "`certs rotate-ca`"),
    ],
)
def test_create_refuses_an_earlier_end_and_another_ca(build, name, said):
    site = build()
    site.edit(naming(name))
    run = site.do("create", 2)
    assert said in run.said and not run.events


def test_a_backup_from_before_restores_with_the_newer_certificate(build, pem):
    site = build()
    site.do("backup -o {here}/earlier.tar --force")
    site.edit(naming("ec-later"))
    site.do("create")
    assert "brings back the CAs" not in site.do("restore {here}/earlier.tar").said
    assert held(site) == {pem["ec-later"]}


def test_a_rotation_moves_to_the_site_s_next_ca_and_holds_to_it(build, pem, folder):
    site = build()
    site.edit(naming("ec-later"))
    assert "name one with another key" in site.do("certs rotate-ca", 2).said
    site.edit(naming("rsa"))
    site.kill("sign with the new CAs", "a")
    site.do("certs rotate-ca", None)
    site.edit(naming("rsa-renamed"))
    assert "begun with another spec.security.ca" in site.do("certs rotate-ca", 1).said
    site.edit(naming("rsa"))
    site.do("certs rotate-ca")
    assert held(site) == {pem["rsa"]}
    assert site["a"].read(f"{kubexm.PKI}/ca.key") == (folder / "rsa.key").read_text()
    assert site.do("create").having("start") == []
