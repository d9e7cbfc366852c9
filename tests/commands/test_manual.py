"""The how-to pages, followed as a reader would; and every link in the manual.

A page is played from top to bottom in a scratch folder:

- A `yaml` block is merged into the cluster file. If there is none yet, it is the file.
- Each line of an `sh` block goes to the entry of PROGRAMS that fits it, and fails if none does.
  It must exit 0, or as its comment says: `# exits 1`.
- A `text` block must be lines of what the `sh` block before it printed, in their order. `...`
  stands for any words, or any lines.

kubexm runs in this process, on make-believe hosts and with made-up downloads. So its refusals,
plans, files and words are real, and what a host would do with its scripts is not: the proof, key
changes and CA rotations are only planned, to `--check` every test in a script succeeds, and `bundle
push` is a dry run. A backup is "encrypted" by putting age's header before it.
"""

from __future__ import annotations

import ast
import base64
import contextlib
import copy
import functools
import glob
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import textwrap
import time
from collections import defaultdict
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

import pytest
from test_downloads import fake_image

import kubexm
from support.fleet import ADMIN_CONF, RECORD, Fleet

ROOT = Path(__file__).parents[2]
HOW_TO = {path.stem: path for path in sorted((ROOT / "docs/how-to").glob("*.md"))}
EXAMPLES = sorted([*ROOT.glob("examples/*.json"), *ROOT.glob("examples/*.yaml")])
MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"(?<!`)(``?)(?!`)(.+?)(?<!`)\1(?!`)")


def anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def blocks(text):
    """Headings and fenced blocks, as (kind, content)."""
    for found in re.finditer(rf"{FENCE.pattern}|^#+ ([^\n]+)", text, FENCE.flags):
        yield ("#", anchor(found[4])) if found[4] else (found[2], textwrap.dedent(found[3]))


def prose(text):
    left = FENCE.sub("", text)
    assert not re.search("```|~~~", left), "a fenced block is not closed, or not by ```"
    return left


# The hosts, and the sites that bundles come from

EXPIRY = datetime.now(timezone.utc) + timedelta(days=364, hours=12)
VALIDITY = f"\x17\x0d260101000000Z\x17\x0d{EXPIRY:%y%m%d%H%M%S}Z".encode()  # as in a certificate
CA = "-----BEGIN CERTIFICATE-----\nQ0E=\n-----END CERTIFICATE-----\n"
AGE_HEADER = b"age-encryption.org/v1\n"


class Hosts(Fleet):
    """With what it takes to pass the preflight, to be healthy and to be switched off."""

    def __init__(self):
        super().__init__(kubexm, None, "")
        self.down, self.encrypted = set(), b""

    def command(self, argv, cluster):
        """As typed, with no -f added. Unless a step raises, every job has succeeded."""
        self.cluster, main, pending = cluster, kubexm.main, kubexm._pending_result

        def succeeded(graph):
            result = pending(graph)
            for node in result.node_results.values():
                for job in node.host_results.values():
                    job.status = kubexm.Status.SUCCESS
            return result

        def strftime(form, *moment, real=time.strftime):
            return real(form, *moment) if moment else self.now

        def typed(_):
            with mock.patch.object(time, "strftime", strftime):  # a datetime uses that too
                return main(argv)

        with mock.patch.multiple(kubexm, main=typed, _pending_result=succeeded):
            return self.run()

    def walk(self, runtime, graph):
        self.graph = graph
        if graph.name != kubexm.RotateAuthorities.pipeline.name:
            super().walk(runtime, graph)
        runtime.recorder.emit("graph", detail=kubexm.ExecutionGraph(graph.name))  # for the summary

    def take(self, step, context):
        """A step that waits would never see its wish come true."""
        with contextlib.suppress(kubexm.NotYet):
            super().take(step, context)

    def gather_facts(self, connector, probes):
        name = connector.host.name
        if name in self.down:
            raise kubexm.Unreachable("cannot be reached")
        facts = super().gather_facts(connector, probes)
        more = {
            "forwarding": "1",
            "routes unit": "active",
            "certificates": f"{kubexm.PKI}/apiserver.crt {base64.b64encode(VALIDITY).decode()}",
        }
        return replace(
            facts,
            cgroup_controllers=frozenset({"cpu", "cpuset", "memory", "pids"}),
            probes={key: more.get(key, said) for key, said in facts.probes.items()},
        )

    def answer(self, connector, script, timeout, feed=None, sink=None, brief=False):
        if "kubeadm kubeconfig user" in script:
            return kubexm.Reply(0, ADMIN_CONF, "")
        if "age --recipient" in script:
            self.encrypted = AGE_HEADER + b"".join(feed)
            return kubexm.Reply(0, hashlib.sha256(self.encrypted).hexdigest(), "")
        if sink and kubexm.ENCRYPTED_DRAFT in script:
            sink(self.encrypted)
            return kubexm.Reply(0, "", "")
        if "get nodes --" in script:
            nodes = [each for each in self.api_objects()["items"] if each["kind"] == "Node"]
            return kubexm.Reply(0, json.dumps({"items": nodes}), "")
        return super().answer(connector, script, timeout, feed, sink, brief)

    def key_files(self, script):
        return super().key_files(script).replace(f"the text of {kubexm.CLUSTER_CA}\n", CA)

    def etcd_statuses(self, script):
        statuses = super().etcd_statuses(script)
        for each in statuses:
            each["Status"].update(leader=1, dbSize=2**20)
        return statuses

    def api_objects(self):
        records = [json.loads(disk[RECORD]) for disk in self.disks.values() if RECORD in disk]
        self.version = records[0]["version"]
        nodes = super().api_objects()["items"]
        items = [{"kind": "Deployment", "metadata": {"name": "coredns"}, "spec": {"replicas": 1}}]
        for node in nodes:
            name = node["metadata"]["name"]
            node["status"]["conditions"][0]["status"] = str(name not in self.down)
            items += [
                {
                    "kind": "Pod",
                    "metadata": {"name": f"{app}-{name}", "labels": {"k8s-app": app}},
                    "spec": {"nodeName": name},
                    "status": {"phase": "Running", "conditions": node["status"]["conditions"]},
                }
                for app in ("kube-proxy", "kube-dns")
            ]
        return {"items": [*nodes, *items]}


def made_up_programs(component, version, arch, store):
    release = kubexm.RELEASES[component]
    return {
        f"{arch}/{release.folder}/{name}": store.keep_chunks([f"{name} {version}".encode()])
        for name in release.programs
    }


def made_up_image(repository, store, arch):
    entry, blobs = fake_image(repository.image, arch)
    members = [(f"blobs/{digest.replace(':', '/')}", data) for digest, data in blobs.items()]
    heading = kubexm.archive_heading(entry, repository.image)
    return store.keep(lambda out: kubexm.write_tar(out, [*heading, *members]))


def made_up_manifest(store, url, pinned):
    return store.keep_chunks(
        [(ROOT / "tests/support/clusters/inputs" / Path(url).name).read_bytes()]
    )


# Of each named addon, only the parts that kubexm edits.
NAMED_ADDONS = {
    "local-path": """\
{apiVersion: v1, kind: Namespace, metadata: {name: local-path-storage}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: local-path}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: local-path-config, namespace: local-path-storage}
data:
  config.json: "{}"
  helperPod.yaml: "{apiVersion: v1, kind: Pod, spec: {containers: [{name: a, image: busybox}]}}"
""",
    "metrics-server": """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: metrics-server, namespace: kube-system}
spec: {template: {metadata: {}, spec: {containers: [{name: a, image: "example.com/metrics:1"}]}}}
""",
    "metallb": """\
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: speaker, namespace: metallb-system}
spec: {template: {spec: {containers: [{name: speaker, image: "example.com/speaker:1", args: []}]}}}
""",
    "traefik": "a chart",
}


def made_up_download(store, url, pinned):
    for name, addon in kubexm.NAMED_ADDONS.items():
        if url == addon.url:
            return store.keep_chunks([NAMED_ADDONS[name].encode()])
    return made_up_manifest(store, url, pinned)


def made_up_decryption(path, identity, bundle):
    assert identity, f"{path} is encrypted"
    plain = kubexm.memory_file()
    plain.write_bytes(path.read_bytes()[len(AGE_HEADER) :])
    return plain


def contact(*arguments, **_):
    pytest.fail(f"the manual's test must contact nothing: {arguments}")


@pytest.fixture(scope="module", autouse=True)
def closed_world():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", contact)
        patch.setattr(socket.socket, "connect", contact)
        patch.setattr(kubexm.SSHConnector, "_spawn", contact)
        patch.setattr(kubexm, "_programs", made_up_programs)
        patch.setattr(kubexm.Repository, "pull", made_up_image)
        patch.setattr(kubexm.Store, "fetch", made_up_download)
        patch.setattr(kubexm, "decrypted", made_up_decryption)
        patch.setattr(kubexm, "count_objects", lambda *_: {"nodes": 5})
        patch.setenv("SSL_CERT_FILE", os.devnull)  # reading the system's CAs is slow
        yield


# The reader


class Typist:
    """Standard input, which types what the question asks for."""

    def __init__(self, screen):
        self.screen = screen

    def readline(self):
        return re.findall(r"Type (\S+) to go on", self.screen.getvalue())[-1]


def merged(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}


class Reader:
    def __init__(self, folder):
        self.folder, self.hosts = folder, Hosts()
        self.file, self.kubeconfig = "cluster.yaml", ""
        self.printed, self.graphs = None, []
        (folder / ".ssh").mkdir(parents=True)
        for name in ("known_hosts", "id_ed25519"):
            (folder / ".ssh" / name).touch()

    def twin(self, folder):
        """In the same place on the way, in another folder."""
        other = copy.copy(self)
        other.folder, other.hosts = Path(shutil.copytree(self.folder, folder)), Hosts()
        other.hosts.disks = copy.deepcopy(self.hosts.disks)
        return other

    @property
    def cluster(self):
        return kubexm.load_cluster(self.folder / self.file)

    def follow(self, text, events=None):
        events = dict(events or {})
        prose(text)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            patch.setenv("HOME", str(self.folder))
            for kind, content in blocks(text):
                if kind == "#":
                    events.pop(content, lambda _: None)(self)
                    self.printed = None
                else:
                    actions = {"yaml": self.edit, "sh": self.paste, "text": self.compare}
                    assert kind in actions, f"there is no way to check a block of {kind!r}"
                    actions[kind](content)
        assert not events, "the page has no such heading"
        return self

    def edit(self, text):
        if not Path(self.file).exists():
            Path(self.file).write_text(text)
        else:
            (old,), (new,) = kubexm.parse_yaml(Path(self.file).read_text()), kubexm.parse_yaml(text)
            Path(self.file).write_text(json.dumps(merged(old, new), indent=1))
            mistakes = self.cluster.at().reading.mistakes()
            assert not mistakes, mistakes

    def paste(self, text):
        self.printed, self.graphs = "", []
        for whole in re.findall(r".*<<'END'\n(?:.*\n)*?END$|.+", text, re.MULTILINE):
            line, _, wanted = whole.partition("    # exits ")
            fits = [(found, run) for form, run in PROGRAMS if (found := re.fullmatch(form, line))]
            assert fits, f"there is no way to check `{line}`"
            found, run = fits[0]
            status = run(self, *found.groups()) or 0
            assert status == int(wanted or 0), f"`{line}` exits {status}:\n{self.printed}"

    def compare(self, shown):
        assert self.printed is not None, "this output follows no command"
        printed = iter([" ".join(line.split()) for line in self.printed.splitlines()])
        for line in filter(str.strip, shown.splitlines()):
            if stage := re.fullmatch(r" *\d[\dms. ]* (\+|ok) +(.+?)  +(.+)", line):
                assert self.is_progress(*stage.groups()), f"no stage prints `{line}`"
            elif line != "...":
                pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
                pattern = re.sub(r"(?<=succeeded\\ in\\ )\d.*s(?=\\\.$)", ".*", pattern)
                is_there = any(re.fullmatch(pattern, each) for each in printed)
                assert is_there, f"`{line}` is not printed, but:\n{self.printed}"

    def is_progress(self, mark, stage, words):
        """Which steps find work, and how long they take, only real hosts can tell."""
        nodes = [n for graph in self.graphs for n in graph.nodes if kubexm.stage_of(n) == stage]
        if mark == "ok":
            return bool(nodes) and words in product_texts()
        hosts, _, steps = re.sub(r", and \d+ more steps$", "", words).partition(": ")
        hosts = re.sub(r" and \d+ more$", "", hosts)
        has_hosts = {*hosts.split(", ")} <= {host.name for node in nodes for host in node.hosts}
        return has_hosts and {*steps.split("; ")} <= {node.step.name for node in nodes}

    # The programs.

    def kubexm(self, words):
        argv = [each for word in shlex.split(words) for each in glob.glob(word) or [word]]
        if argv[:2] == ["bundle", "push"]:  # it would need a registry
            argv.append("--dry-run")
        screen = io.StringIO()
        with mock.patch.multiple("sys", stdout=screen, stderr=screen, stdin=Typist(screen)):
            try:
                if argv[0] in ("init", "validate", "bundle") or argv[1] == "verify":
                    status = kubexm.main(argv)
                else:
                    status = self.hosts.command(argv, self.cluster)
                    self.graphs += filter(None, [self.hosts.graph])
            except SystemExit as stop:
                status = stop.code
        self.printed += screen.getvalue()
        return status

    def shell(self, line):
        done = subprocess.run(
            ["sh", "-ec", line], input="", capture_output=True, text=True, timeout=30
        )
        self.printed += done.stdout + done.stderr
        return done.returncode

    def new_key(self, line):
        return self.shell(f"{line} -N ''")

    def forget_host_key(self, line, address):
        """By now the reader has installed that host anew."""
        reinstall(self.host_at(address).name)(self)
        return self.shell(line)

    def write_script(self, line, name):
        """It is for the hosts, so here it is only parsed."""
        return self.shell(f"{line}\nsh -n {name}")

    def export(self, path):
        assert Path(path).is_file(), f"there is no {path}"
        self.kubeconfig = path

    def kubectl(self, context):
        """Not run. The kubeconfig must be there, and have the context."""
        (config,) = kubexm.parse_yaml(Path(self.kubeconfig).read_text())
        names = [each["name"] for each in config["contexts"]]
        assert (context or config["current-context"]) in names, f"the contexts are {names}"

    def deploy(self, name):
        """Not run. The page must be about a file of the example."""
        assert (ROOT / "examples/first-app" / name).is_file()
        self.kubectl("")

    def call_ingress(self, name, address):
        """Not run. The example's Ingress must have that name, and traefik that address."""
        assert f"host: {name}\n" in (ROOT / "examples/first-app/app.yaml").read_text()
        assert self.cluster.named_addon("traefik").address == address

    def host_at(self, address):
        hosts = [host for host in self.cluster.hosts if host.address == address]
        assert hosts, f"the cluster has no {address}"
        return hosts[0]

    def fetch_snapshot(self, address, folder, name, target):
        """Not run. The timer must keep such files there; a made-up one arrives."""
        assert "etcd" in self.host_at(address).roles
        assert folder == self.cluster.etcd.backup_dir and fnmatch(name, kubexm.SNAPSHOT_NAME)
        data = CA.encode()
        Path(target).write_bytes(data + hashlib.sha256(data).digest())

    def send_keys(self, producer, address, path):
        """The producer runs, and ssh does not: its input is put on the make-believe host."""
        host, text = self.host_at(address), subprocess.check_output(producer.split(), text=True)
        assert "control-plane" in host.roles and path == kubexm.KEYRING and kubexm.keys_in(text)
        self.hosts.disks[host.name][path] = text


NAME = r"\w[\w.-]*"  # of a file in the scratch folder
PROGRAMS = [
    (r"kubexm ([^|&;<>$`#]+)", Reader.kubexm),
    # Run as they stand; these forms cannot reach beyond the scratch folder.
    (rf"(mv {NAME} {NAME})", Reader.shell),
    (rf'(echo "\w+ \$\(cat {NAME}\)" >{NAME})', Reader.shell),
    (rf"(ssh-keygen -t ed25519 -f {NAME})", Reader.new_key),
    (r"(ssh-keygen -R ([\d.]+) -f ~/\.ssh/known_hosts)", Reader.forget_host_key),
    (rf"(cat >({NAME}) <<'END'\n[\s\S]*\nEND)", Reader.write_script),
    # These would contact a host.
    (r"export KUBECONFIG=\$PWD/(\S+)", Reader.export),
    (r"kubectl(?: --context (\S+))? get nodes", Reader.kubectl),
    (r"kubectl() create rolebinding \w+ --clusterrole edit --group \w+ -n \w+", Reader.kubectl),
    (r"kubectl() (?:top nodes|-n \w+ rollout status \S+|run \w+ --rm .+)", Reader.kubectl),
    (rf"kubectl apply -f ({NAME})", Reader.deploy),
    (r"curl --fail --retry 10 -H 'Host: (\S+)' http://([\d.]+)", Reader.call_ingress),
    (rf"scp root@([\d.]+):(\S+)/({NAME}) ({NAME})", Reader.fetch_snapshot),
    (rf"(tar -xOf {NAME} \S+) \| ssh root@([\d.]+) 'umask 077; cat >(\S+)'", Reader.send_keys),
]


# Where each page begins, and what befalls the hosts on the way


def switch_off(name):
    return lambda reader: reader.hosts.down.add(name)


def reinstall(*names):
    def event(reader):
        for name in names:
            reader.hosts.disks.pop(name)
            reader.hosts.down.discard(name)

    return event


def delete_the_keys(reader):
    for disk in reader.hosts.disks.values():
        disk.pop(kubexm.KEYRING, None)


FOLLOWS = {
    "first-cluster": None,
    "from-kubekey": None,
    "air-gap": "first-cluster",
    "first-app": "first-cluster",
    "hardening": "first-cluster, with no profile",
    "high-availability": "first-cluster",
    "monitoring": "first-cluster",
    "production": "first-cluster",
    "rotating-cas": "first-cluster",
    "troubleshooting": "first-cluster",
    "upgrading": "first-cluster, a minor ago",
    "patching": "high-availability",
    "recovery": "high-availability",
}
NO_PROFILE = "```yaml\nspec: {security: {profile: none}, addons: [local-path]}\n```\n"
VARIANTS = {
    "a minor ago": ("v1.34.3", "v1.33.4"),
    "with no profile": ("2. Download", f"{NO_PROFILE}2. Download"),
}
EVENTS = {
    "from-kubekey": {"coming-from-kubekey": lambda r: setattr(r, "file", "config-sample.yaml")},
    "high-availability": {"when-a-control-plane-is-down": switch_off("node1")},
    "recovery": {
        "a-lost-node": switch_off("node5"),
        "a-lost-quorum": reinstall("node4", "node5"),
        "a-lost-key": delete_the_keys,
    },
}


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    """A reader of one's own, who has followed a page and those before it. Its hosts are up."""

    @functools.lru_cache(maxsize=None)
    def followed(name):
        page, _, variant = name.partition(", ")
        text = HOW_TO[page].read_text()
        if variant:
            assert VARIANTS[variant][0] in text
            text = text.replace(*VARIANTS[variant])
        return fresh(FOLLOWS[page]).follow(text, EVENTS.get(page))

    def fresh(name):
        folder = tmp_path_factory.mktemp("reader") / "home"
        return followed(name).twin(folder) if name else Reader(folder)

    return fresh


@pytest.mark.parametrize("page", HOW_TO)
def test_a_page_works_as_written(after, page):
    after(page)


def sh(command, output=""):
    return f"```sh\n{command}\n```\n" + (f"```text\n{output}\n```\n" if output else "")


STATUS, CREATE = "kubexm status -f cluster.yaml", "kubexm create -f cluster.yaml"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (sh(f"{STATUS} --depth"), "unrecognized arguments: --depth"),
        (sh(f"{STATUS}    # exits 1"), "exits 0"),
        (sh("kubexm bundle verify other.tar"), "exits 2"),
        (sh("kubexm reboot -f cluster.yaml --limit node9"), "exits 2"),
        (sh(STATUS, "my-cluster v1.34.3: well"), "is not printed"),
        (sh(STATUS, "node2 ...\nnode1 control-plane,etcd ..."), "is not printed"),
        (sh(CREATE, " 1.0s +     Hosts    node1: polish the disks"), "no stage prints"),
        (sh(CREATE, " 1.0s ok    Polishing    passed"), "no stage prints"),
        (sh("curl https://192.0.2.11:6443"), "no way to check"),
        (sh(f"{STATUS} | grep node1"), "no way to check"),
        (sh("kubectl --context my-cluster@node2 get nodes"), "the contexts are"),
        (f"```console\n{STATUS}\n```\n", "no way to check"),
        ("```yaml\nspec: {kubernetes: {maxPod: 9}}\n```\n", "maxPod"),
    ],
    ids=range(13),
)
def test_a_wrong_page_fails(after, text, complaint):
    reader = after("first-cluster")
    with pytest.raises(AssertionError, match=complaint):
        reader.follow(text)


# What the pages say outside their blocks


@functools.lru_cache(maxsize=None)
def product_texts():
    """Every string in the module, with {} for what is filled in. Docstrings are left out."""
    texts, waiting = set(), [ast.parse((ROOT / "kubexm.py").read_text())]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.JoinedStr):
            texts.add(
                "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.add(node.value)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            waiting += ast.iter_child_nodes(node)
    return texts


def is_said(quote):
    pattern = re.compile(".*".join(map(re.escape, quote.strip().split("..."))))
    return any(map(pattern.search, product_texts()))


def test_every_symptom_is_quoted_from_the_product():
    rows = re.findall(r"^\| (.+?) \|", HOW_TO["troubleshooting"].read_text(), re.MULTILINE)
    cells = [CODE.findall(row.partition(", in ")[0]) for row in rows if row != "It says"]
    assert cells and all(cells)
    quotes = [quote for cell in cells for _, quote in cell]
    for path in HOW_TO.values():
        quotes += re.findall(r"says\s+`(.+?)`", path.read_text())
    assert [quote for quote in quotes if not is_said(quote)] == []
    assert not is_said("the preflight has failed")


@pytest.mark.parametrize("page", HOW_TO)
def test_commands_and_flags_in_the_text_exist(page):
    commands = {f"kubexm {each.name}" for each in kubexm.SUBCOMMANDS}
    flags = {flag for each in kubexm.SUBCOMMANDS for a in each.arguments for flag in a.flags}
    spans = [span for _, span in CODE.findall(prose(HOW_TO[page].read_text()))]
    assert {span for span in spans if span.startswith("kubexm ")} <= commands
    assert {span.split()[0] for span in spans if span.startswith("--")} <= flags


def test_the_monitoring_page_names_every_metric(after):
    reader = after("first-cluster").follow(HOW_TO["monitoring"].read_text())
    written = re.findall(r"# TYPE kubexm_(\w+)", (reader.folder / "kubexm.prom").read_text())
    named = {span for _, span in CODE.findall(prose(HOW_TO["monitoring"].read_text()))}
    assert written and set(written) <= named


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_passes_a_strict_validation(path, capsys, monkeypatch):
    """But for the notice that every file in another dialect draws."""
    monkeypatch.setenv("SUDO_PASSWORD", "a password")
    status = kubexm.main(["validate", "--strict", "--json", "-f", str(path)])
    problems = [each["error"] for each in json.loads(capsys.readouterr().out).get("problems", ())]
    if path.name == "kubekey.yaml":
        assert len(problems) == 1 and "gets kubexm's defaults" in problems[0]
    else:
        assert (status, problems) == (0, [])


# Links


@functools.lru_cache(maxsize=None)
def anchors(path):
    seen, found = defaultdict(int), set()
    for kind, name in blocks(path.read_text()):
        if kind == "#":
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


def dead_links(path):
    text = CODE.sub("code", prose(path.read_text()))
    links = re.findall(r"\]\(([^)\s]*)", text) + re.findall(r"(?m)^ *\[.+\]: +(\S+)", text)
    dead = []
    for link in (each for each in links if not re.match("https?://", each)):
        name, _, fragment = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (fragment and fragment not in anchors(target.resolve())):
            dead.append(link)
    return dead


@pytest.mark.parametrize("path", MANUAL, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_link_leads_somewhere(path):
    assert dead_links(path) == []


def test_dead_links_are_found(tmp_path):
    (tmp_path / "b.md").write_text("# It's `here`\n```sh\n# not a heading\n```\n")
    (tmp_path / "a.md").write_text(
        "# Top\n[1](b.md#its-here) [2](#top) [`3`](b.md#not-a-heading) ![4](c.png) [5\n6](#end)\n"
    )
    assert dead_links(tmp_path / "a.md") == ["b.md#not-a-heading", "c.png", "#end"]
