"""Make-believe hosts with state, under the real commands, pipelines and Engine.

    site = Site.built(tmp_path, SHAPES["three, kubeadm"])
    site.edit({"kubernetes": {"maxPods": 77}})
    site.kill("update kubelet", "w")
    site.do("create", status=1)

Jobs run one after the other on a clock of their own, so a run is quick and always the same.
The proof needs real pods, and is left out. See hosts_scripts for what a script does.
"""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import io
import json
import os
import random
import re
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import kubexm

from .hosts_scripts import Shell, list_daemons, recording_sh, recording_sh_lines
from .hosts_state import (
    APPLIED,
    DAEMONS,
    ENDPOINT,
    ETCD_DATA,
    MANIFESTS,
    PKI,
    STATE,
    UNITS,
    Failed,
    World,
)

VERSION, NEXT_VERSION = "v1.33.4", "v1.34.3"
ADDRESSES = {name: f"192.0.2.{number}" for number, name in enumerate("abcwxy", 1)}
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
ROCKY = "x"  # it enforces SELinux; the others are Debian


def shape(control_planes, etcd):
    roles = {**dict.fromkeys(control_planes, "master"), "w": "worker", "x": "worker"}
    return {
        "global": {"skipPreflight": True},
        "hosts": {name: {"roles": role} for name, role in roles.items()},
        "etcd": {"type": etcd},
        "security": {"profile": "none"},
    }


SHAPES = {
    f"{count}, {etcd}": shape(control_planes, etcd)
    for count, control_planes in (("one", "a"), ("three", "abc"))
    for etcd in ("kubexm", "kubeadm")
}
_IMAGES = """registry.k8s.io/pause:3.10 registry.k8s.io/coredns/coredns:v1.12.1
    registry.k8s.io/etcd:3.6.5-0 docker.io/library/haproxy:3.2 ghcr.io/kube-vip/kube-vip:v1.2.3
    docker.io/library/network:v3.31.0 docker.io/library/extra:1"""
KUBE_ROUTER_IMAGE = "docker.io/cloudnativelabs/kube-router:v2.11.1"


def _network_manifest(config_map, data, daemon_set, container):
    names = ("CALICO_IPV4POOL_IPIP", "CALICO_IPV4POOL_VXLAN", "IP")
    probe = {"exec": {"command": ["-felix-live", "-bird-live"]}}
    pod = {"name": container, "image": "network:v3.31.0", "args": []}
    pod.update(env=[{"name": name, "value": ""} for name in names])
    pod.update(livenessProbe=probe, readinessProbe=probe)
    spec = {"template": {"spec": {"containers": [pod]}}}
    documents = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": config_map}, "data": data},
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": daemon_set}},
    ]
    documents[1]["spec"] = spec
    return "\n---\n".join(map(json.dumps, documents))


def write_bundle(folder, version, containerd="2.1.4", has_kube_router=True):
    """Each program is a text that has its name and its version."""
    versions = dict.fromkeys(("kubeadm", "kubelet", "kubectl"), version)
    versions.update(dict.fromkeys(kubexm.CONTAINERD_BINARIES, containerd))
    versions.update(dict.fromkeys(("etcd", "etcdctl", "etcdutl"), f"3.6.{version[3:5]}"))
    versions.update(helm="3.19.2", age="1.2.1")
    files = {f"amd64/bin/{name}": f"{name} {each}" for name, each in versions.items()}
    files.update({f"amd64/cni/{name}": name for name in kubexm.BRIDGE_PLUGINS})
    files["manifests/calico.yaml"] = _network_manifest(
        "calico-config", {"veth_mtu": "", "calico_backend": ""}, "calico-node", "calico-node"
    )
    files["manifests/flannel.yaml"] = _network_manifest(
        "kube-flannel-cfg",
        {"net-conf.json": '{"Network": "", "Backend": {}}'},
        "kube-flannel-ds",
        "kube-flannel",
    )
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    own = [f"registry.k8s.io/{n}:{version}" for n in (*kubexm.CONTROL_PLANE_IMAGES, "kube-proxy")]
    own += [KUBE_ROUTER_IMAGE] if has_kube_router else []
    manifests = [
        {"digest": "sha256:0", "annotations": {kubexm.IMAGE_NAME: image}}
        for image in [*own, *_IMAGES.split()]
    ]
    (folder / "amd64/images").mkdir()
    with (folder / "amd64/images/all.tar").open("wb") as out:
        kubexm.write_tar(out, [("index.json", json.dumps({"manifests": manifests}).encode())])
    return folder


def merged(base, over):
    """Lay one spec over another. None takes a key out."""
    result = dict(base)
    for key, value in over.items():
        is_deep = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if is_deep else value
    return {key: value for key, value in result.items() if value is not None}


def marks_of(machine):
    has, routes = machine.has, machine.read("/etc/kubexm/routes")
    loaded, rewritten = (machine.read(f"{APPLIED}/{n}") for n in ("loaded-keys", "rewritten-with"))
    is_settled = rewritten and loaded in (rewritten, f"{rewritten} identity")
    marks = {
        **{n: has(f"{APPLIED}/{n}") for n in ("joined", "founder", "deleting", "restoring")},
        "moving": has(f"{APPLIED}/moving"),
        "rotating": has(f"{STATE}/ca-rotation.json"),
        **{unit.partition(".")[0]: True for unit in sorted(machine.failed)},
        **{name: has(f"{MANIFESTS}/{name}.yaml") for name in ("haproxy", "kube-vip")},
        "stopped": has(f"{APPLIED}/stopped"),
        "etcd-ca": has(f"{PKI}/etcd/ca.key"),
        "etcd-member": has(f"{APPLIED}/etcd-member") and has(f"{ETCD_DATA}/wal"),
        "in-maintenance": has(f"{APPLIED}/node-upgrade"),
        "changing-keys": has(kubexm.KEYRING) and not is_settled,
        "labels-pods": "\nenable_selinux = true" in (machine.read(CONTAINERD_CONFIG) or ""),
        "policy-rules": machine.has_policy_rules,
        "lacks-age": not has("/usr/local/bin/age"),
        "approver": has(f"{UNITS}/kubexm-approve.timer"),
        "vxlan" if "type vxlan" in (routes or "") else "routed": routes,
        "unsettled": has(f"{DAEMONS}/control-plane.previous")
        or not has(f"{MANIFESTS}/kube-apiserver.yaml"),
    }
    return "\n".join(filter(marks.get, marks))


def facts_of(machine, probes):
    manifests = "".join(machine.read(path) for path in machine.below(MANIFESTS))
    flags = re.findall(r'"name": "([\w-]+)", "value": "(/[^"]*)"', manifests)
    is_serving = "kube-apiserver" in machine.running and machine.world.has_quorum()
    said = {
        "daemons": list_daemons(machine),
        "record": machine.read(kubexm.RECORD),
        "endpoint": machine.read(ENDPOINT),
        "fellows": machine.read(f"{ETCD_DATA}/fellows"),
        "marks": marks_of(machine),
        "authorities": "".join(
            f"==> {path}\n{machine.read(path) or ''}" for path in kubexm.CA_CERTIFICATES
        ),
        "path flags": "\n".join(map("=".join, flags)),
        "keys": " ".join(re.findall(kubexm.KEY_NAME, machine.read(kubexm.KEYRING) or "")),
        "serving": "ok" if is_serving else "",
        "programs": " ".join(kubexm.NODE_PACKAGES),
        "timesyncd": "/lib/systemd/systemd-timesyncd",
        "forwarding": "1",
        "selinux": "1" if machine.has_selinux else "",
        "container policy": "container_runtime_exec_t" if machine.has_selinux else "",
        "CoreDNS": "stale" if machine.has_stale_dns else "",
        "routes unit": "active" if "kubexm-routes" in machine.running else "inactive",
        **machine.says,
    }
    return kubexm.Facts(
        package_manager="dnf" if machine.name == ROCKY else "apt-get",
        addresses={f"{machine.address}/24": "eth0"},
        probes={name: (said.get(name) or "").strip() for name in probes},
    )


class Runner(kubexm.Runner):
    """Its connector has the Site and the Machine."""

    def _reach(self, verb):
        self.connector.site.before(verb, self.connector.machine)
        return self.connector.machine

    def _reply(self, script, fed=b""):
        self.connector.site.scripts.append(script)
        try:
            return kubexm.Reply(0, Shell(self.connector.machine, fed).run(script), "")
        except Failed as error:
            return kubexm.Reply(1, error.stdout, str(error))

    def attempt(self, script, shown="", feed=None, sink=None):
        self._reach("run")
        reply = self._reply(script, b"".join(feed or ()))
        if sink:
            sink(kubexm.to_bytes(reply.stdout))
        return reply

    def run_unless(self, guard, script, shown="", brief=False):
        if is_due := not self.succeeds(guard):
            self.run(script)
        return is_due

    def read(self, path):
        return self._reach("read").read(path)

    def holds(self, path, content, mode=0o644):
        return self._reach("read").files.get(path) == (content, mode)

    def write(self, path, content, mode=0o644):
        if differs := not self.holds(path, content, mode):
            self._reach("write").write(path, str(content), mode)
        return differs

    def upload(self, source, path, mode=0o644, then=""):
        self.write(path, source.read().decode(errors="surrogateescape"), mode)

    def start_job(self, name, script, ticket):
        machine = self._reach("start_job")
        machine.jobs[name] = self._reply(script)

    def job_result(self, name, patience=0):
        return self._reach("job_result").jobs[name]

    def job_log(self, name):
        return self.job_result(name).stdout

    def stop_job(self, name):
        pass


class InlineExecutor(concurrent.futures.Executor):
    """It runs each call at once, and tells the world whose job that is."""

    def __init__(self, world, *_):
        self.world = world

    def submit(self, call, *arguments):
        worker, future = getattr(call, "__self__", None), concurrent.futures.Future()
        self.world.job = worker and worker.job.stage.node
        future.set_result(call(*arguments))
        return future


@dataclass
class Run:
    """One command's exit status, words, JSON and changes, and the daemons that it found running."""

    status: int
    said: str = field(repr=False)
    json: dict = field(repr=False)
    events: list = field(repr=False)
    serving: set = field(repr=False)

    def having(self, kind, what=None):
        return [each for each in self.events if each.kind == kind and what in (None, each.what)]


def _start_no_process(*arguments, **_):
    raise AssertionError(f"a test on make-believe hosts tried to start {arguments}")


def _run_only_age(argv, real=kubexm.run_program, **options):
    return real(argv, **options) if argv[0].endswith("/age") else _start_no_process(argv)


_make_parser = functools.lru_cache(None)(kubexm.make_parser)
_built = {}
_PROVE_AND_ASK = ("upgrade", "restore", "reboot", "rotate-ca", "change-address")


@contextlib.contextmanager
def _without_slow_work():
    """Leave out the saved reports, the log and whatever else only takes time."""
    stand_ins = [
        (kubexm, "make_parser", _make_parser),
        (kubexm, "save_bytecode", lambda: None),
        (kubexm.Console, "_save", lambda _: None),
        (kubexm.GraphResult, "to_json", lambda _: {}),
        (kubexm.LogFile, "__call__", lambda *_: None),
        (os, "fsync", lambda _: None),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        gc.disable()
        stack.callback(gc.enable)
        yield


class Site:
    """A cluster file, whose `spec` has its hosts by name, and the `world` that it is about."""

    def __init__(self, folder, spec):
        self.folder, self.spec, self.world = folder, spec, World(ADDRESSES)
        self.version, self.containerd = VERSION, "2.1.4"
        self.has_kube_router = True  # in its bundle
        self.answer = "demo\n"  # that the operator types to any question
        self.says_yes = True  # with --yes
        self[ROCKY].has_selinux = True
        self.now, self.runs, self.faults, self.is_killed = 0.0, 0, {}, False
        self.scripts = []  # of the last command

    @classmethod
    def built(cls, folder, spec):
        """Return a site with a running cluster. Each spec is created once, and then copied."""
        site, key = cls(folder, spec), json.dumps(spec)
        if key not in _built:
            site.do("create")
            _built[key] = site.world
        site.world, site.runs = _built[key].copy(), 1
        return site

    def copy(self):
        twin = copy.copy(self)
        twin.world, twin.faults = self.world.copy(), {}
        return twin

    def __getitem__(self, name):
        return self.world.machines[name]

    def edit(self, change):
        self.spec = merged(self.spec, change)

    def fail(self, step, host, at="start_job"):
        """Fail the step of this name on this host, once, as it calls the Runner's verb `at`."""
        self.faults[step, host, at] = kubexm.KubexmError("a made-up failure")

    def kill(self, step, host, at="start_job"):
        """As `fail`, but kubexm dies there: nothing more reaches any host in this run.

        With "change" it dies after the step's first call that changes that host.
        """
        self.faults[step, host, at] = kubexm.Interrupted()

    def restart_api(self, host, call, seconds=15):
        """Let this host's API server be away for a while from its kubectl call of this number.

        Return the list of the times of those calls.
        """
        times, answers_at = [], self.world.answers_at

        def answers_unless_away(address, asker):
            if asker.name == host:
                times.append(self.now)
                if len(times) > call and self.now < times[call] + seconds:
                    return False
            return answers_at(address, asker)

        self.world.answers_at = answers_unless_away
        return times

    def before(self, verb, machine):
        self.now += 0.02
        job = self.world.job
        fault = self.faults.pop((job and job.step.name, machine.name, verb), None)
        if not fault and self.world.events:
            last = self.world.events[-1]
            fault = self.faults.pop((last.job.step.name, last.host, "change"), None)
        self.is_killed = self.is_killed or isinstance(fault, kubexm.Interrupted)
        if self.is_killed or fault:
            raise fault or kubexm.Interrupted()

    def _sleep(self, seconds):
        self.now += max(seconds, 5)

    def _pool(self, hosts, *_):
        machines = self.world.machines
        connectors = {
            host.name: SimpleNamespace(host=host, site=self, machine=machines.get(host.name))
            for host in hosts
        }
        return SimpleNamespace(connectors=connectors, close=lambda: None)

    def _stand_ins(self):
        clock = SimpleNamespace(**vars(time))
        clock.monotonic, clock.sleep = lambda: self.now, self._sleep
        clock.strftime = lambda form: time.strftime(form, time.gmtime(1.8e9 + self.runs))
        dice = random.Random(self.runs)
        secrets = SimpleNamespace(token_bytes=lambda size: bytes(dice.choices(range(256), k=size)))
        secrets.token_hex = lambda size: secrets.token_bytes(size).hex()
        return {
            "secrets": secrets,
            "sh": recording_sh,
            "sh_lines": recording_sh_lines,
            "Runner": Runner,
            "ConnectionPool": self._pool,
            "gather_facts": lambda c, probes: (
                facts_of(c.machine, probes) if c.machine else kubexm.Facts()
            ),
            "ThreadPoolExecutor": functools.partial(InlineExecutor, self.world),
            "time": clock,
            "Shell": _start_no_process,
            "run_program": _run_only_age,
        }

    def bundle(self, version):
        bundle = self.folder / f"bundle-{version}-{self.containerd}-{self.has_kube_router}"
        if not bundle.exists():
            write_bundle(bundle, version, self.containerd, self.has_kube_router)
        return bundle

    def _arguments(self, command):
        hosts = [{"name": n, "address": ADDRESSES[n], **h} for n, h in self.spec["hosts"].items()]
        document = {"metadata": {"name": "demo"}, "spec": {**self.spec, "hosts": hosts}}
        (self.folder / "cluster.json").write_text(json.dumps(document))
        words = command.format(here=self.folder).split()
        words += ["-f", str(self.folder / "cluster.json")]
        words += [] if "--prometheus" in words else ["--json"]
        name = words[1] if words[0] == "certs" else words[0]
        if name in ("create", "upgrade", "restore") and "--bundle" not in words:
            words += ["--bundle", str(self.bundle(self.version))]
        if name in ("create", "start", *_PROVE_AND_ASK):
            words.append("--no-verify")
        if name in ("remove-node", "stop", "delete", *_PROVE_AND_ASK) and self.says_yes:
            words.append("--yes")
        return words

    def do(self, command, status=0):
        """Run a command, in which {here} is the site's folder. With `status` None, any will do."""
        world, out, err = self.world, io.StringIO(), io.StringIO()
        world.events, world.job, self.is_killed = [], None, False
        self.runs, self.scripts = self.runs + 1, []
        serving = {(m.name, daemon) for m in world.machines.values() for daemon in m.running}
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(kubexm, **self._stand_ins()))
            stack.enter_context(_without_slow_work())
            stack.enter_context(contextlib.redirect_stdout(out))
            stack.enter_context(contextlib.redirect_stderr(err))
            stack.enter_context(mock.patch("sys.stdin", io.StringIO(self.answer)))
            found = kubexm.main(self._arguments(command))
        said, printed = err.getvalue(), out.getvalue()
        if "--prometheus" in command:
            said, printed = said + printed, ""
        run = Run(found, said, json.loads(printed or "{}"), world.events, serving)
        world.events, world.job = [], None
        assert "NotImplementedError" not in run.said, run.said
        assert status in (None, found), f"`{command}` exits with {found}:\n{run.said}"
        return run

    def differences(self):
        """Return what `status` says is not as in the file."""
        return self.do("status", None).json["differences"]
