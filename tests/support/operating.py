"""A running cluster of make-believe hosts, and an operator who edits its file and types."""

import contextlib
import io
import itertools
import json
import re
import subprocess
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import kubexm
from support.certificates import certificate
from support.fleet import Fleet
from support.history import write_bundle
from support.planning import write_cluster

VERSION = "v1.34.3"
THREE_AND_TWO = {"a": "master", "b": "master", "c": "master", "w": "worker", "x": "worker"}
ONE_AND_TWO = {"a": "master", "w": "worker", "x": "worker"}


class Site(Fleet):
    """The cluster stays as it was created, whatever becomes of the file.

    A test sets what the hosts say: `marks` and `probes` by host, the names of those that are
    `down`, the cluster's `pods`, and `replies` by a text that a script holds.
    """

    def __init__(self, folder, roles=ONE_AND_TWO, **spec):
        cluster = write_cluster(folder, roles, **{"global": {"skipPreflight": True}}, **spec)
        super().__init__(kubexm, cluster, VERSION)
        self.folder, self.clock = folder, itertools.count(100000)
        self.marks, self.probes = defaultdict(str), defaultdict(dict)
        self.down, self.pods, self.replies = set(), [], {}
        self.bundle = write_bundle(kubexm, folder / "bundle", VERSION)
        self.do(f"create --bundle {self.bundle}")

    @contextlib.contextmanager
    def editing(self):
        document = json.loads(self.cluster.path.read_text())
        yield document["spec"]
        self.cluster.path.write_text(json.dumps(document))

    def unlist(self, *names):
        with self.editing() as spec:
            spec["hosts"] = [host for host in spec["hosts"] if host["name"] not in names]

    def do(self, command, status=0, typed=""):
        """Return all that the command printed."""
        said, self.now = io.StringIO(), f"20270115-{next(self.clock)}"
        stdin = mock.patch("sys.stdin", io.StringIO(typed))
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said), stdin:
            found = self.run(*command.split())
        assert found == status, said.getvalue()
        return said.getvalue()

    def refused(self, command, typed=""):
        said = self.do(command, 2, typed)
        assert self.graph is None, "it began to work"
        return said

    def sent(self, text):
        """List the last command's scripts that hold this text, as (host of the job, script)."""
        return [(host, script) for _, host, _, script in self.scripts if text in script]

    def problems(self):
        """List what `status` finds wrong, but for the system pods, which these hosts lack."""
        said = self.do("status --json", 1)
        found = json.loads(said[said.index("{") :])["problems"]
        return [each for each in found if not re.search("kube-proxy|coredns", each)]

    def take(self, step, context):
        """A step that waits may never see its wish come true. A needless backup is not taken."""
        if step.step_id == "take-a-backup" and step.precheck(context):
            return
        with contextlib.suppress(kubexm.NotYet):
            super().take(step, context)

    def gather_facts(self, connector, probes):
        name = connector.host.name
        if name in self.down:
            raise kubexm.Unreachable("no answer")
        facts = super().gather_facts(connector, probes)
        said = {**facts.probes, "forwarding": "1", "routes unit": "active", **self.probes[name]}
        said["marks"] = f"{said.get('marks', '')}\n{self.marks[name]}"
        return replace(facts, probes=said)

    def answer(self, connector, script, timeout, feed=None, sink=None, brief=False):
        reply = super().answer(connector, script, timeout, feed, sink, brief)
        replies = dict(self.replies)
        replies.setdefault("get pods -A", json.dumps({"items": self.pods}))
        for text, said in replies.items():
            if text in script:
                return said if isinstance(said, kubexm.Reply) else kubexm.Reply(0, said, "")
        dead = {host.address for host in self.cluster.hosts if host.name in self.down}
        tried = re.findall(r"connect (\S+) \d+ 2>/dev/null \|\| echo (\S+);", script)
        silent = "\n".join(target for address, target in tried if address in dead)
        return kubexm.Reply(0, silent, "") if tried else reply

    def key_files(self, script):
        files = super().key_files(script)
        return files.replace(f"the text of {kubexm.CLUSTER_CA}\n", certificate("ca 0"))

    def etcd_statuses(self, script):
        statuses = super().etcd_statuses(script)
        for each in statuses:
            each["Status"].update(leader=1, dbSize=2**20, dbSizeInUse=2**19)
        return statuses

    def api_objects(self):
        objects = super().api_objects()
        for node in objects["items"]:
            if "control-plane" in self.cluster.specs[node["metadata"]["name"]].roles:
                node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"] = ""
        return objects


def in_folder(root, script, *arguments, paths=(), **programs):
    """Run a host's script with these `paths` moved below `root`, and with stand-in programs."""
    moved = "|".join(map(re.escape, [*paths, kubexm.STATE_DIR]))
    script = re.sub(moved, lambda found: f"{root}{found[0]}", script)
    (root / kubexm.STATE_DIR[1:]).mkdir(parents=True, exist_ok=True)
    (root / "bin").mkdir(exist_ok=True)
    for name, text in {"sync": ":", **programs}.items():
        (root / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (root / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{root}/bin:/usr/bin:/bin", "STATE": str(root), "ROOT": str(root)}
    argv = ["sh", "-ec", script, "sh", *arguments]
    return subprocess.run(argv, cwd=root, env=environment, capture_output=True, text=True)


def put(root, path, text=""):
    file = root / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file
