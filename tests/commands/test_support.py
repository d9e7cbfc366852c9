"""What a support archive masks, what it keeps, and how it bounds a file."""

import base64
import re
import subprocess
from types import SimpleNamespace

import pytest
from test_steps import HOST, PEM

import kubexm as k

KEY = base64.b64encode(bytes(range(100, 132))).decode()
PLANTED = [
    ("password: hunter2", "password: ***"),
    ("DB_PASSWORD=hunter2 next", "DB_PASSWORD=*** next"),
    ('  password = "two \\" words"', "  password = ***"),
    ("passphrase: 'two words'", "passphrase: ***"),
    ('{"token":"hunter2","user":"me"}', '{"token":***,"user":"me"}'),
    ('auth = "bWU6aHVudGVyMg=="', "auth = ***"),
    ("--client-secret=hunter2 --v=2", "--client-secret=*** --v=2"),
    ("AWS_SECRET_ACCESS_KEY=hunter2", "AWS_SECRET_ACCESS_KEY=***"),
    ("login --password hunter2 --v=2", "login --password *** --v=2"),
    ("MYSQL_PWD=hun,ter2", "MYSQL_PWD=***"),
    ('authorization = ["Basic bWU6aHVudGVyMg=="]', "authorization = ***"),
    (
        "&Container{Name:a,Args:[hunter2],} start failed in pod b",
        "&Container{Name:a,*** start failed in pod b",
    ),
    ("password: correct horse battery", "password: ***"),
    ("password: |\n  hunter2", "password: ***"),
    ('msg="{\\"password\\":\\"a hunter2\\"}"', 'msg="{\\"password\\":***}"'),
    ("Authorization: Token hunter2", "Authorization: ***"),
    ("token=/hunter2", "token=***"),
    ("http://me:hun/ter2@proxy", "http://***@proxy"),
    ("--certificate-key " + "0a" * 32, "--certificate-key ***"),
    ("X-Api-Key: hunter2", "X-Api-Key: ***"),
    ("Authorization: Basic bWU6aHVudGVyMg==", "Authorization: ***"),
    ("sent Bearer hunter2 to it", "sent Bearer *** to it"),
    ("- name: API_TOKEN\n  value: hunter2", "- name: API_TOKEN\n  value: ***"),
    ('{"name":"DB_PASSWORD","value":"hunter2"}', '{"name":"DB_PASSWORD","value":***}'),
    ("HTTPS_PROXY=http://me:hun@ter2@proxy:3128/", "HTTPS_PROXY=http://***@proxy:3128/"),
    ("join with abcdef.0123456789abcdef", "join with abcdef.***"),
    ("got eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJhIn0.c2ln-_x back", "got *** back"),
    (f"key {KEY} is old", "key *** is old"),
    ("client-key-data: aHVudGVyMg==", "client-key-data: ***"),
    (f"before\n{PEM}after", "before\n***\nafter"),
]
USEFUL = [
    "Error: unknown flag: --no-such-flag",
    "    - --service-account-key-file=/etc/kubernetes/pki/sa.pub",
    "    - --token-auth-file=/etc/kubernetes/tokens.csv",
    "    - --authorization-mode=Node,RBAC",
    "cannot read /var/run/secrets/kubernetes.io/serviceaccount/token",
    "credentials: /etc/kubernetes/pki/apiserver-etcd-client.key",
    "/var/log/pods/kube-system_kube-apiserver-a_0123456789abcdef0123456789abcdef/x/0.log",
    "registry.k8s.io/pause@sha256:" + "0123456789abcdef" * 4,
    'Get "https://192.0.2.1:6443/api/v1/nodes/a?timeout=10s": connection refused',
    'E0102 03:04:05.678901 1 run.go:72] "command failed" err="context deadline exceeded"',
    "--anonymous-auth=false --client-cert-auth=true",
    "/var/lib/containerd/Snapshots/overlayfs/snapshots/123/fs",
    "x509: certificate has expired or is not yet valid",
    "-A KUBE-SVC-NPX46M4PTMTKRN6Y -j KUBE-SEP-7B5QWGUCBMFJ2XIE",
]


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(k, "_SECRET_VALUES", set())


@pytest.mark.parametrize(("text", "masked"), PLANTED)
def test_a_secret_is_masked_and_its_surroundings_kept(text, masked):
    assert k.scrub(f"first\n{text}\nlast\n") == f"first\n{masked}\nlast\n"


@pytest.mark.parametrize("line", USEFUL)
def test_what_explains_a_fault_is_kept(line):
    assert k.scrub(line) == line


def test_a_known_secret_needs_no_context():
    k._SECRET_VALUES.add("hunter2-of-ours")
    assert k.scrub("said hunter2-of-ours twice") == "said *** twice"


def test_json_stays_json():
    status = {"nodes": [{"error": 'password="hunter2"', "ready": False}], "token": None}
    assert k.scrubbed(status) == {
        "nodes": [{"error": "password=***", "ready": False}],
        "token": None,
    }


SITE_MANIFEST = """\
apiVersion: v1
kind: Pod
metadata:
  name: agent
  annotations: {name: planted-1}
spec:
  containers:
    - name: agent
      image: hub.test/agent:1  # planted-2
      command: [agent, --token, planted-3, "-p planted-4"]
      args:
        - --token planted-5
      env:
        - name: DB_PASSWORD
          value: correct planted-6 battery
        - name: DSN
          value: >-
            planted-7
            planted-8
        - {name: PIN, value: 90210}
"""


def collected(files):
    """What `support` keeps of these files of a host."""

    def attempt(script, label="", **_):
        if label == "list the files":
            return k.Reply(0, "\n".join(files), "")
        return k.Reply(0, files.get(label.partition(" ")[2], ""), "")

    cache, runner = k.Cache(), SimpleNamespace(attempt=attempt, run=lambda *_, **__: "")
    context = SimpleNamespace(host=HOST, facts=k.Facts(), runner=runner, cache=lambda _: cache)
    k.collect_from_host(10**6, context)
    return [k.support_files(cache)[f"hosts/{HOST.name}/files{path}"] for path in files]


@pytest.mark.parametrize("name", ["agent.yaml", "agent.json", "kube-apiserver.yaml.bak"])
def test_a_sites_own_manifest_keeps_its_outline_and_loses_its_values(name):
    (text,) = collected({f"/etc/kubernetes/manifests/{name}": SITE_MANIFEST})
    assert "planted" not in text and "90210" not in text
    names = ["agent", "agent", "DB_PASSWORD", "DSN", "PIN"]
    assert re.findall(r'"name": "(\w+)"', text) == names
    assert '"image": "hub.test/agent:1"' in text


@pytest.mark.parametrize("text", ["a: [planted\n", "planted", "a: 1\n[...]\n  planted\n"])
def test_a_sites_manifest_that_is_broken_or_cut_gives_nothing_away(text):
    (kept,) = collected({"/etc/kubernetes/manifests/agent.yaml": text})
    assert kept and "planted" not in kept


def test_kubeadms_manifests_keep_their_flags():
    text = "spec:\n  containers:\n  - command:\n    - --authorization-mode=Node,RBAC\n"
    assert collected({"/etc/kubernetes/manifests/kube-apiserver.yaml": text}) == [text]


def printed(template, **values):
    return subprocess.check_output(["sh", "-ec", k.sh(template, **values)], text=True)


LINES = [f"line {number:04} of the log" for number in range(1000)]


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "it's a log").write_text("\n".join(LINES) + "\n")
    return path


def test_a_file_that_fits_is_whole(log):
    assert printed(k._PRINT_ENDS, path=str(log), size=log.stat().st_size) == log.read_text()


def test_a_long_file_keeps_whole_lines_of_both_ends(log):
    text = printed(k._PRINT_ENDS, path=str(log), size=1000)
    assert text.splitlines() == [*LINES[:5], "[...]", *LINES[-41:]]
    assert len(text) <= 1000


@pytest.mark.parametrize(("size", "kept"), [(1000, 47), (10**6, 1000)])
def test_a_command_keeps_its_last_whole_lines(log, size, kept):
    command = str(k.sh_command("cat", str(log)))
    assert printed(k._PRINT_TAIL, command=command, size=size).splitlines() == LINES[-kept:]


def test_a_command_that_fails_gives_its_words():
    assert printed(k._PRINT_TAIL, command="echo broken >&2; exit 3", size=100) == "broken\n"
