"""The script that approves kubelets' serving certificates, run on requests that openssl makes."""

import base64
import json
import os
import shutil
import subprocess
import time
from urllib.parse import quote_plus

import pytest

import kubexm as k
from support.planning import write_cluster

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

KUBECTL = """\
#!/bin/sh
case "$*" in
  *"get csr"*signerName=kubernetes.io/kubelet-serving*) cat pending ;;
  *"certificate approve"*) all="$*"; echo "${all#*approve }" >>approved ;;
  *) exit 1 ;;
esac
"""
CONFIG = """\
[req]
prompt = no
string_mask = nombstr
distinguished_name = subject
req_extensions = extensions
[subject]
O = {organization}
CN = system:node:{name}
[extensions]
subjectAltName = {names}
{more}
"""
GROUPS, USAGES = "[system:nodes system:authenticated]", "[digital signature server auth]"
ROLES = {"a": "master", "n1": "worker", "n10": "worker", "n.1": "worker", "e": "etcd"}


def openssl(*words):
    return subprocess.run(["openssl", *map(str, words)], check=True, capture_output=True).stdout


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


def request(name="n1", names="DNS:n1,IP:192.0.2.2", organization="system:nodes", more=""):
    with open("request.cnf", "w") as out:
        out.write(CONFIG.format(name=name, names=names, organization=organization, more=more))
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    return openssl("req", "-new", "-config", "request.cnf", *key.split())


def line(pem, csr="csr-x7k2p", user="system:node:n1", groups=GROUPS, usages=USAGES):
    """As kubectl prints a pending request, by the script's template."""
    return " ".join([*map(quote_plus, (csr, user, groups, usages)), base64.b64encode(pem).decode()])


@pytest.fixture
def approve(tmp_path):
    """The names that the script approves."""

    def approve(lines, roles=ROLES):
        cluster = write_cluster(tmp_path, roles, security={"kubeletServingCertificates": True})
        part, host = k.KubeletCertificates(k.make_model(cluster, {})), cluster.hosts[0]
        (tmp_path / "expected").write_text(part.requests(host, k.Facts()))
        script = part.script(host, k.Facts()).replace(k.KUBELET_REQUESTS, "expected")
        script = script.replace("/var/lib/kubexm", ".")
        (tmp_path / "pending").write_text("".join(f"{each}\n" for each in lines))
        (tmp_path / "approved").write_text("")
        subprocess.run(["sh", "-c", script], check=True, capture_output=True)
        return (tmp_path / "approved").read_text().split()

    return approve


def test_each_listed_node_s_own_request_is_approved(approve):
    nodes = {"a": 1, "n1": 2, "n10": 3, "n.1": 4}
    lines = [
        line(request(name, f"DNS:{name},IP:192.0.2.{n}"), f"csr-{n}", f"system:node:{name}")
        for name, n in nodes.items()
    ]
    assert approve(lines) == ["csr-1", "csr-2", "csr-3", "csr-4"]


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"name": "a", "names": "DNS:a,IP:192.0.2.1"}, {}),
        ({"name": "n10", "names": "DNS:n10,IP:192.0.2.3"}, {}),
        ({"name": "a"}, {}),
        ({"names": "DNS:n2,IP:192.0.2.2"}, {}),
        ({"names": "DNS:n1,IP:192.0.2.1"}, {}),
        ({"names": "DNS:n1"}, {}),
        ({"names": "DNS:n1,DNS:kubernetes,IP:192.0.2.2"}, {}),
        ({"names": "DNS:n1,IP:192.0.2.2,DNS:kubernetes"}, {}),
        ({"names": "DNS:n1,IP:192.0.2.2,IP:192.0.2.1"}, {}),
        ({"organization": "system:masters"}, {}),
        ({"more": "basicConstraints = CA:TRUE"}, {}),
        ({"name": "n9", "names": "DNS:n9,IP:192.0.2.9"}, {"user": "system:node:n9"}),
        ({"name": "e", "names": "DNS:e,IP:192.0.2.5"}, {"user": "system:node:e"}),
        ({"name": "n.1", "names": "DNS:n.1,IP:192.0.2.4"}, {"user": "system:node:nx1"}),
        *(({}, {"user": user}) for user in ("system:node:a", "system:bootstrap:abcdef", "n1", "")),
        ({}, {"groups": "[system:authenticated]"}),
        ({}, {"usages": "[digital signature client auth]"}),
        ({}, {"usages": "[digital signature server auth client auth]"}),
        *(({}, {"csr": csr}) for csr in ("mine", "--all", "csr-a csr-b", "csr-a\ncsr-b", "csr-*")),
    ],
    ids=json.dumps,
)
def test_any_other_is_passed_over_and_holds_up_no_good_one(approve, asked, sent):
    assert approve([line(request(**asked), **sent), line(request(), "csr-good")]) == ["csr-good"]


def test_two_requests_in_one_or_none_at_all_are_passed_over(approve):
    good, other = request(), request("a", "DNS:a,IP:192.0.2.1")
    texts = [good + other, other + good, good + good, b"no request\n" * 3, good[:200], b""]
    assert approve([*map(line, texts), line(good, "csr-good")]) == ["csr-good"]


@pytest.mark.parametrize("length", [15, 16, 17, 18, 30, 52])
def test_long_names_are_approved(approve, length):
    """Lengths in DER change their form at 128 and 256. openssl takes a CN of up to 64."""
    name = "worker.example.com".rjust(length, "n")[-length:]
    pending = line(request(name, f"DNS:{name},IP:192.0.2.1"), user=f"system:node:{name}")
    assert approve([pending], {name: "master"}) == ["csr-x7k2p"]


@pytest.mark.parametrize(("size", "start"), [(127, "307f"), (128, "308180"), (256, "30820100")])
def test_lengths_in_der(size, start):
    assert k.der(0x30, "00" * size) == start + "00" * size


def refuse(folder, verb, said):
    refusal = f"*\"{verb}\"*) echo '{said}' >&2; exit 1 ;;"
    (folder / "kubectl").write_text(KUBECTL.replace(" in\n", f" in\n  {refusal}\n"))


def let_three_minutes_pass(folder):
    for path in folder.iterdir():
        os.utime(path, (time.time() - 180,) * 2)


@pytest.mark.parametrize(
    ("verb", "said"),
    [
        ("get csr", "Error from server (Forbidden): certificatesigningrequests is forbidden"),
        ("get csr", "Unable to connect to the server: read: connection reset by peer"),
        ("certificate approve", "Error from server (Conflict): the object has been modified"),
    ],
)
def test_a_failure_is_reported_only_once_it_has_lasted(approve, tmp_path, verb, said):
    pending = [line(request())]
    refuse(tmp_path, verb, said)
    assert approve(pending) == approve(pending) == []

    let_three_minutes_pass(tmp_path)
    for _ in range(2):
        with pytest.raises(subprocess.CalledProcessError) as failure:
            approve(pending)
        assert said in failure.value.stderr.decode()

    (tmp_path / "kubectl").write_text(KUBECTL)
    assert approve(pending) == ["csr-x7k2p"]
    refuse(tmp_path, verb, said)
    assert approve(pending) == []


def test_nothing_pending_is_no_failure(approve, tmp_path):
    assert approve([]) == []
    let_three_minutes_pass(tmp_path)
    assert approve([]) == []


def test_an_api_server_that_is_away_is_no_failure(approve, tmp_path):
    refuse(tmp_path, "get csr", "The connection to the server 192.0.2.1:6443 was refused")
    assert approve([]) == []
    let_three_minutes_pass(tmp_path)
    assert approve([]) == []


def test_a_good_request_in_the_pem_header_of_another_is_passed_over(approve):
    """Kubernetes takes a line with a colon for a header, and reads what follows."""
    good, other = request().splitlines(), request("a", "DNS:a,IP:192.0.2.1").splitlines()
    lines = [good[0], b"".join(good[1:-1]) + b": x", b"", *other[1:], b""]
    assert approve([line(b"\n".join(lines))]) == []
