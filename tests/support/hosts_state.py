"""What make-believe hosts and their API server hold, and how daemons come to read it.

Nothing here asks kubexm what a daemon reads: that follows from the units and the manifests.
"""

import copy
import json
import posixpath
import re
from dataclasses import dataclass, field

BIN, UNITS, STATE = "/usr/local/bin", "/etc/systemd/system", "/var/lib/kubexm"
APPLIED, DAEMONS = f"{STATE}/applied", f"{STATE}/daemons"
MANIFESTS, PKI = "/etc/kubernetes/manifests", "/etc/kubernetes/pki"
KUBELET_CONF, KUBELET_CONFIG = "/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/config.yaml"
KUBELET_CLIENT = "/var/lib/kubelet/pki/kubelet-client-current.pem"
ENDPOINT, REGISTRIES = "/etc/kubexm/endpoint", "/etc/containerd/certs.d"
ETCD_DATA = "/var/lib/etcd/member"
API_SERVER = "kube-apiserver"
CONTROL_PLANE = (API_SERVER, "kube-controller-manager", "kube-scheduler")
KUBE_ROUTER = "daemonset/kubexm-kube-router"
# A daemon that reads this word refuses to start.
BAD = "NoSuchSetting"
# What a daemon reads though its unit does not name it.
ALSO_READ = {
    "containerd": ["/etc/containerd", f"{BIN}/runc", f"{BIN}/containerd-shim-runc-v2"],
    "kubelet": [ENDPOINT],
    "systemd-timesyncd": ["/etc/systemd/timesyncd.conf.d"],
}
# Credentials are read anew as they change, and what etcd began with is no setting.
_NO_SETTING = re.compile(r"/etc/kubernetes/(pki/|[\w-]+\.conf$)|/var/lib/etcd|.*bootstrap")


class Failed(Exception):
    """A script ends with a status other than 0."""

    def __init__(self, stderr="", stdout=""):
        super().__init__(stderr)
        self.stdout = stdout


def require(condition, problem="", stdout=""):
    if not condition:
        raise Failed(problem, stdout)


def is_below(path, places):
    return any(path == place or path.startswith(f"{place}/") for place in places)


@dataclass(frozen=True)
class Event:
    """A change. `job` is the graph's node.

    `kind` is write, start, stop, drain, rollout, delete, or leave: kube-vip gives up the address.
    It is run for a timer's service, and update for an etcd member's address.
    """

    kind: str
    host: str
    what: str
    job: object
    readers: tuple = ()  # of a written file: the daemons that were running with it


@dataclass(frozen=True)
class Process:
    """A running daemon, with the files as they were when it started."""

    places: tuple
    loaded: dict
    is_pod: bool = False


class Machine:
    def __init__(self, world, name, address):
        self.world, self.name, self.address = world, name, address
        self.boots, self.has_selinux = 0, False
        self.has_stale_dns = False  # its CoreDNS pod began with another resolver file
        self.says = {}  # to probes about what is not modelled, as a test sets it
        self.wipe()

    def wipe(self):
        self.files, self.running, self.enabled, self.crashed = {}, {}, set(), {}
        self.sysctls, self.modules, self.images, self.jobs = {}, set(), {}, {}
        self.failed, self.broken = set(), set()  # services that have failed, and that would again
        self.has_stale_rules = False  # of a kube-router that has ended

    @property
    def has_policy_rules(self):
        api = self.world.api
        return self.has_stale_rules or (KUBE_ROUTER in api.objects and self.name in api.nodes)

    def copy(self, world):
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        twin.world = world
        return twin

    def read(self, path):
        return self.files[path][0] if path in self.files else None

    def below(self, folder):
        return [path for path in self.files if path.startswith(f"{folder}/")]

    def has(self, path):
        return path in self.files or bool(self.below(path))

    def write(self, path, text="", mode=0o644):
        self.put(path, (text, mode))

    def put(self, path, entry):
        """Set a file's text and mode, or with None remove the file."""
        if self.files.get(path) == entry:
            return
        readers = [name for name, each in self.running.items() if is_below(path, each.places)]
        self.world.note("write", self.name, path, () if _NO_SETTING.match(path) else tuple(readers))
        if entry:
            self.files[path] = entry
        else:
            del self.files[path]
        if path.startswith(MANIFESTS):
            self.sync_pods()

    def remove(self, *paths):
        for path in paths:
            for each in [path, *self.below(path)]:
                self.put(each, None)

    def keep(self, folder, paths):
        """Make `folder` hold copies of these files and nothing else."""
        self.remove(folder)
        for path in paths:
            self.put(folder + path, self.files.get(path))

    def start(self, name, is_pod=False):
        """Start or restart a daemon, and return whether it stays up."""
        source = f"{MANIFESTS}/{name}.yaml" if is_pod else f"{UNITS}/{name}"
        source += "" if is_pod or "." in name else ".service"
        text = self.read(source) or ""
        if not is_pod:
            text = " ".join(re.findall(r"^(?:ExecStart=|EnvironmentFile=|  ).*", text, re.M))
        named = re.findall(r"/(?:etc|var|usr)/[\w./-]+", text)
        places = (source, *named, *ALSO_READ.get(name, ()))
        loaded = {
            path: entry[0]
            for path, entry in self.files.items()
            if path.startswith(places) and is_below(path, places) and not _NO_SETTING.match(path)
        }
        self.running.pop(name, None)
        self.crashed.pop(name, None)
        if any(BAD in text for text in loaded.values()):
            self.crashed[name] = self.read(source)
        else:
            self.running[name] = Process(places, loaded, is_pod)
        if name == "kubelet":
            self.sync_hosts()
        self.world.note("start", self.name, name)
        if name == "etcd" and name in self.running:
            self.write(f"{ETCD_DATA}/wal/0")
            self._bootstrap_etcd()
        if name == "kubelet" and name in self.running:
            self.world.register(self)
            self.sync_pods()
        return name in self.running

    def _bootstrap_etcd(self):
        settings = self.read("/etc/kubexm/etcd-bootstrap.env") or ""
        if "STATE=new" in settings and not self.world.members:
            self.world.members = dict.fromkeys(re.findall(r"(\w+)=https", settings), "voter")

    def stop(self, name):
        self.crashed.pop(name, None)
        if self.running.pop(name, None):
            self.world.note("stop", self.name, name)

    def sync_pods(self):
        """A running kubelet starts, replaces and ends the static pods."""
        if "kubelet" not in self.running:
            return
        wanted = {posixpath.basename(path)[:-5]: path for path in self.below(MANIFESTS)}
        for name, process in list(self.running.items()):
            if process.is_pod and name not in wanted:
                self.stop(name)
        for name, path in wanted.items():
            process = self.running.get(name)
            if self.read(path) != (process.loaded[path] if process else self.crashed.get(name)):
                self.start(name, is_pod=True)

    def hosts_block(self):
        return (self.read(ENDPOINT) or "") + (self.read("/etc/kubexm/hosts") or "")

    def sync_hosts(self):
        self.write("/etc/hosts", self.hosts_block())

    def reboot(self):
        self.boots += 1
        for name in list(self.running):
            self.stop(name)
        for unit in sorted(self.enabled):
            self.start(unit)

    def loaded(self, name):
        """Return the files by which a daemon now goes. containerd rereads those of registries."""
        files = self.running[name].loaded
        if name != "containerd":
            return files
        settled = {path: text for path, text in files.items() if not path.startswith(REGISTRIES)}
        return {**settled, **{path: self.read(path) for path in self.below(REGISTRIES)}}


@dataclass
class Api:
    """What etcd holds. `objects` are by KIND/NAME, in lower case; see hosts_objects."""

    nodes: dict = field(default_factory=dict)
    objects: dict = field(default_factory=dict)
    managers: dict = field(default_factory=dict)  # of each object's fields
    markers: dict = field(default_factory=dict)  # the ConfigMap kubexm
    proxy_template: dict = field(default_factory=dict)  # as kube-proxy's pods were last patched
    secrets_key: str = ""  # with which every Secret was last written
    published_ca: str = ""  # in cluster-info, for nodes that join
    client_cas: str = ""  # for aggregated servers
    pods: list = field(default_factory=list)  # the site's own, as the API server lists them


class World:
    """The machines and their cluster. `events` are those of the last command."""

    def __init__(self, addresses):
        self.machines = {name: Machine(self, name, each) for name, each in addresses.items()}
        self.api, self.members, self.revision = Api(), {}, 1
        self.events, self.job, self.watcher = [], None, None
        self.rotations = 0  # how often new CAs were made
        self.metrics = {}  # what each API server says, by its host

    def copy(self):
        twin = World({})
        twin.machines = {name: each.copy(twin) for name, each in self.machines.items()}
        twin.api, twin.members = copy.deepcopy(self.api), dict(self.members)
        twin.rotations = self.rotations
        return twin

    def note(self, kind, host, what, readers=()):
        self.events.append(Event(kind, host, what, self.job, readers))
        if (kind, what) == ("rollout", "CoreDNS"):
            for machine in self.machines.values():
                machine.has_stale_dns = False
        if self.watcher:
            self.watcher(self)

    def at(self, address):
        return next((each for each in self.machines.values() if each.address == address), None)

    def running(self, name):
        return [each for each in self.machines.values() if name in each.running]

    def register(self, machine, taints=()):
        if machine.read(KUBELET_CONF):
            new = {"labels": {}, "annotations": {}, "taints": list(taints), "cordoned": False}
            self.api.nodes.setdefault(machine.name, new)

    def has_quorum(self):
        voters = [name for name, kind in self.members.items() if kind == "voter"]
        return not voters or 2 * sum(m.name in voters for m in self.running("etcd")) > len(voters)

    def answers_at(self, address, asker):
        """Return whether a connection from this machine to this address reaches an API server."""
        serving = self.running(API_SERVER) if self.has_quorum() else []
        if address == "127.0.0.1" and "haproxy" in asker.running:
            return any(f" {each.address}:" in str(asker.loaded("haproxy")) for each in serving)
        if target := asker if address == "127.0.0.1" else self.at(address):
            return target in serving
        if address.startswith("198.51.100."):  # the site's own balancer
            return bool(serving)
        holders = self.running("kube-vip")
        return bool(serving) and any(f'"{address}"' in str(m.loaded("kube-vip")) for m in holders)

    def is_ready(self, machine):
        if not {"kubelet", "containerd"} <= machine.running.keys():
            return False
        address = machine.loaded("kubelet").get(ENDPOINT, "").partition(" ")[0]
        return self.answers_at(address or "198.51.100.1", machine)

    def seen_by(self, place):
        """Return what is in effect at a place, as a text for each host or object that has it.

        A place is a daemon, a file's path, KIND/NAME of an object, "node" or "kernel".
        """
        machines = [each for each in self.machines.values() if each.files]
        if place == "node":
            return {name: json.dumps(node) for name, node in self.api.nodes.items()}
        if place == "kernel":
            return {each.name: str((each.sysctls, each.modules)) for each in machines}
        if place.startswith("/"):
            return {each.name: each.read(place) for each in machines if place in each.files}
        if "/" in place:
            objects = self.api.objects
            return {place: json.dumps(objects[place])} if place in objects else {}
        return {each.name: "\n".join(each.loaded(place).values()) for each in self.running(place)}

    def state(self):
        """Return all that an operator would call the cluster, less kubexm's own markers."""
        found = {f"api {name}": json.dumps(each) for name, each in self.api.objects.items()}
        for name, node in self.api.nodes.items():
            found[f"api node/{name}"] = json.dumps(node, sort_keys=True)
        for name, machine in self.machines.items():
            for path, entry in machine.files.items():
                if not path.startswith((APPLIED, f"{STATE}/backed-up")):
                    found[f"{name} {path}"] = entry
            found.update({f"{name} runs {each}": machine.loaded(each) for each in machine.running})
            found.update({f"{name} enables {each}": True for each in machine.enabled})
            found.update({f"{name} module {each}": True for each in machine.modules})
            found.update({f"{name} {path}": value for path, value in machine.sysctls.items()})
            found.update({f"{name} blocks by policies": True} if machine.has_policy_rules else {})
        return found
