"""Make-believe hosts, which agree to every script and keep what they are given.

They stand behind the Runner and the Engine alone, so the commands run as they are typed.
"""

import contextlib
import hashlib
import json
import re
import shlex
from collections import defaultdict
from unittest import mock

RECORD = "/var/lib/kubexm/cluster.json"
KEYS = "/etc/kubernetes/encryption/config.yaml"
KEYRING = "/etc/kubexm/encryption-keys.json"
DAEMONS = "/var/lib/kubexm/daemons"
READ_BACK = (RECORD, KEYS, KEYRING, "/etc/kubexm/kubeadm.yaml", "/etc/kubexm/etcd-pki.yaml")
NOW = 1_800_000_000
PROGRAMS = "ip iptables mount losetup nsenter setsid find sed grep"
ADMIN_CONF = "{clusters: [{cluster: {certificate-authority-data: Q0E=}}], users: [{user: {a: b}}]}"
LEDGER = """\
folder /var/lib/kubexm
tree /etc/kubernetes
kept /opt/cni/bin
file /etc/systemd/system/kubelet.service
unit kubelet
unit chrony
replaced /etc/localtime
block /etc/hosts
sysctl /proc/sys/net/ipv4/ip_forward 0
swap on
address 192.0.2.100/32
netns cni-1
"""
# What a script leaves on a host or in the cluster under a name that later runs look for.
STORED = {
    "marker {1} {0}": r"echo (\w{64}) >\S*/applied/\.([\w-]+)",
    "marker {0} {1}": r'cat \S*/applied/([\w-]+) 2>/dev/null\)" = (\w{64})',
    "ConfigMap {0} {1} by {2}": r'"data": \{"([\w-]+)": "(\w{64})"\}.* --field-manager (\S+)',
    "kube-proxy annotation {0}": r'"kubexm.io/settings": "(\w+)"',
    "stamp {0}": r"/stamps/(?!\w{64})([\w-]+)",
    "state {0}": r"/var/lib/kubexm/((?:applied|daemons)/[\w-]+|valid\.yaml)",
}
# The parts of a script that change a host's records of its daemons, in the order of their running.
ON_RECORDS = re.compile(
    rf"record={DAEMONS}/(?P<name>[\w-]+);"
    r"|keep \$record.draft (?P<kept>[^\n]*)\n\[ -z (?P<settings>.*?) \] \|\| printf"
    r"|(?P<forgotten>rm -rf \$record \$before)"
    r"|(?P<migrated>>daemons/format)",
    re.DOTALL,
)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def file_on(disk, path):
    """Return a file's mode and text. One that kubeadm would have made is empty."""
    return disk.get("modes", {}).get(path, 0o600), disk.get(path, "")


class Fleet:
    """`disks` are each host's files. `facts` and `scripts` are of the last command.

    Beside its files by their paths, a disk has their "modes", its "markers", and in "daemons" each
    daemon's recorded files by their paths. A host of an earlier release has no "daemons".
    """

    def __init__(self, module, cluster, version):
        self.module, self.cluster, self.version = module, cluster, version
        self.disks = defaultdict(dict)
        self.facts = defaultdict(set)  # what was stored, with the hosts
        self.scripts = []
        self.graph = None
        self.job = ("", "")  # the node and the host; none while a command is prepared
        self.now = "now"  # as it stands in the names of logs and backups

    def run(self, *argv):
        """The exit status of a command."""
        self.facts, self.scripts, self.graph = defaultdict(set), [], None
        self.job = ("", "")
        module, engine = self.module, self.module.Engine.execute

        def execute(itself, runtime, graph, dry_run=False):
            if itself.check and not dry_run:  # it only looks, so the real one will do
                return engine(itself, runtime, graph)
            if not dry_run:
                self.walk(runtime, graph)
            result = engine(itself, runtime, graph, dry_run=True)
            result.status = module.Status.SUCCESS
            return result

        stand_ins = [
            (module, "gather_facts", self.gather_facts),
            (module.Engine, "execute", execute),
            (module.Connector, "run", lambda *a, **k: self.answer(*a, **k)),
            (module.Runner, "write", lambda *a, **k: self.write(*a, **k)),
            (module.Runner, "upload", lambda *a, **k: self.upload(*a, **k)),
            (module.Runner, "start_job", lambda *a: self.start_job(*a)),
            (module.Runner, "job_result", lambda *_, **__: module.Reply(0, "", "")),
            (module.secrets, "token_hex", lambda size: "0123456789abcdef" * (size // 8)),
            (module.secrets, "token_bytes", lambda size=32: bytes(size)),
            (module.time, "time", lambda: NOW),
            (module.time, "strftime", lambda *_: self.now),
        ]
        with contextlib.ExitStack() as patches:
            # IDs in `bundle build` name images, so they move with the default version.
            patches.enter_context(mock.patch.dict(module.DEFAULT_VERSIONS, kubernetes="v1.34.3"))
            for owner, name, stand_in in stand_ins:
                patches.enter_context(mock.patch.object(owner, name, stand_in))
            return module.main([*map(str, argv), "-f", str(self.cluster.path)])

    def walk(self, runtime, graph):
        """Every step both looks and acts, in an order that the edges allow.

        The proof and a change of keys take a real cluster, so those are only planned.
        """
        self.graph = graph
        for node in graph.validate():
            for host in [] if node.module in ("proof", "secrets") else node.hosts:
                self.job = (node.id, host.name)
                context = self.module.StepContext(
                    runtime.config,
                    host,
                    runtime.work_dir,
                    runtime.runner,
                    lambda scope, node=node, host=host: runtime.cache(node, host, scope),
                    lambda *_, **__: None,
                    None,
                    node.step.via,
                )
                self.take(node.step, context)

    def take(self, step, context):
        if isinstance(step, self.module.Converge) and step.precheck(context):
            return  # these hosts keep true records of their daemons
        with contextlib.suppress(*([] if step.changes else [self.module.NotYet])):
            # Work that is done may have nothing left to act on, such as a Node to drain.
            with contextlib.suppress(*([KeyError] if step.precheck(context) else [])):
                step.run(context)
            step.rollback(context)

    # What the hosts are given.

    def store(self, runner, fact):
        self.facts[fact].add(runner.connector.host.name)

    def write(self, runner, path, content, mode=0o644):
        disk = self.disks[runner.connector.host.name]
        disk[path], disk.setdefault("modes", {})[path] = content, mode
        self.store(runner, f"file {path} {mode:o} {digest(content)[:16]}")
        return True

    def upload(self, runner, source, path, mode=0o644, then=""):
        self.store(runner, f"upload {path} {mode:o} {source.sha256[:16]}")

    def start_job(self, runner, name, script, _):
        self.store(runner, f"job {name}")
        self.read_script(runner.connector.host.name, script)

    def read_script(self, host, script):
        self.scripts.append((*self.job, host, script))
        for fact, pattern in STORED.items():
            for found in re.finditer(pattern, script):
                self.facts[fact.format(*found.groups())].add(host)
        for trees in re.findall(r"for tree in (.*); do", script):
            for tree in trees.split():
                self.facts[f"tree {tree}"].add(host)
        for marker in re.findall(r"echo \w{64} >(\S*/applied/)\.([\w-]+)", script):
            self.disks[host].setdefault("markers", set()).add(marker[1])
        self.keep_records(self.disks[host], script)

    @staticmethod
    def keep_records(disk, script):
        for found in ON_RECORDS.finditer(script):
            records = disk.setdefault("daemons", {})
            if found["name"]:
                name = found["name"]
            elif found["kept"] or found["forgotten"]:
                paths = shlex.split(found["kept"] or "")
                for dropped in records.pop(name, {}).keys() - paths:
                    disk.pop(dropped, None)
                if paths:
                    records[name] = {path: file_on(disk, path) for path in paths}
                    if settings := shlex.split(found["settings"])[0]:
                        records[name]["/settings"] = (0o644, settings)

    # What the hosts say.

    def list_daemons(self, host):
        disk, files = self.disks[host], {}
        for name, record in disk.get("daemons", {}).items():
            files.update({name + path: file for path, file in record.items()})
            files.update({path: file_on(disk, path) for path in record if path != "/settings"})
        lines = [f"mode {m:o} {path}\n{digest(text)}  {path}" for path, (m, text) in files.items()]
        return "\n".join(["format 1", *lines]) if "daemons" in disk else ""

    def read_file(self, host, path):
        """Of the files that are no daemon's, only those are read back that commands depend on."""
        disk = self.disks[host]
        for name, record in disk.get("daemons", {}).items():
            if copy := record.get(path.replace(f"{DAEMONS}/{name}/", "/")):
                return copy[1] if path.startswith(DAEMONS) else file_on(disk, path)[1]
        return disk.get(path) if path in READ_BACK else None

    def gather_facts(self, connector, probes):
        host = connector.host
        disk, rocky = self.disks[host.name], host.name == "rocky"
        marks = disk.get("markers", set()) & {"joined", "founder", "etcd-member"}
        if marks and not host.roles.isdisjoint({"control-plane", "etcd"}):
            marks.add("etcd-ca")
        records = disk.get("daemons", {})
        marks |= records.keys() & {"haproxy", "kube-vip"}
        flags = [f"encryption-provider-config={KEYS}"] if KEYS in disk else []
        if "kubelet-certificate-authority" in str(records.get("control-plane")):
            flags.append("kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt")
        if "/etc/systemd/system/kubexm-approve.timer" in disk:
            marks.add("approver")
        said = {
            "record": disk.get(RECORD, ""),
            "endpoint": disk.get("/etc/kubexm/endpoint", "").strip(),
            "marks": "\n".join(marks),
            "daemons": self.list_daemons(host.name),
            "serving": "ok" if "joined" in marks and "control-plane" in host.roles else "",
            "path flags": "\n".join(flags),
            "programs": PROGRAMS,
            "mtu": "/sys/class/net/eth0/mtu:1450",
            "timesyncd": "" if rocky else "/lib/systemd/systemd-timesyncd",
            "resolvers": f"/etc/resolv.conf:nameserver {'127.0.0.53' if rocky else '192.0.2.1'}",
        }
        return self.module.Facts(
            os="rocky" if rocky else "debian",
            os_version="9.4" if rocky else "12",
            package_manager="dnf" if rocky else "apt-get",
            capabilities=0 if rocky else -1,
            addresses={f"{host.address}/24": "eth0"},
            probes={name: said.get(name, "") for name in probes},
        )

    def answer(self, connector, script, timeout, feed=None, sink=None, brief=False):
        self.read_script(connector.host.name, script)
        if sink:  # an etcd snapshot
            sink(b"data" + hashlib.sha256(b"data").digest())
        host, read = connector.host.name, re.search(r"printf \+; cat (\S+);", script)
        if read and (text := self.read_file(host, read[1])) is not None:
            return self.module.Reply(0, f"+{text}", "")
        answers = {
            f"cd {DAEMONS} ": lambda: self.list_daemons(host),
            "get nodes,pods": self.api_objects,
            "get nodes --": self.api_objects,
            "member list": self.etcd_members,
            r"endpoint health .*-w json": self.etcd_health,
            "endpoint status": lambda: self.etcd_statuses(script),
            "snapshot status .* -w json": lambda: {"revision": 42},
            "get (daemonsets,deployments|poddisruptionbudgets)": lambda: {"items": []},
            "kubeadm-config --keys-only": lambda: "the key",
            "proxy/pods": lambda: {"items": []},
            "kubeadm token create": lambda: "abcdef.0123456789abcdef Q0E=",
            "==> ": lambda: self.key_files(script),
            r"cat /etc/kubernetes/admin\.conf": lambda: ADMIN_CONF,
            r"cat /var/lib/kubexm/ledger": lambda: f"+{LEDGER}",
            r"readlink -f": lambda: "/etc/kubernetes",
            r"systemctl show -p ActiveState": lambda: "ActiveState=active",
            r"\|\| echo 0": lambda: " ".join(map(str, range(50))),  # every upload is outdated
        }
        for pattern, make in answers.items():
            if re.search(pattern, script):
                said = make()
                return self.module.Reply(0, said if isinstance(said, str) else json.dumps(said), "")
        return self.module.Reply(0, "", "")

    @staticmethod
    def key_files(script):
        paths = dict.fromkeys(re.findall(r"/etc/[\w./-]+", script))
        return "".join(f"==> {path}\nthe text of {path}\n" for path in paths)

    def api_objects(self):
        nodes = [
            {
                "kind": "Node",
                "metadata": {"name": host.name, "labels": {}, "resourceVersion": "7"},
                "spec": {"podCIDR": f"10.244.{number}.0/24"},
                "status": {
                    "addresses": [{"type": "InternalIP", "address": host.address}],
                    "conditions": [{"type": "Ready", "status": "True"}],
                    "nodeInfo": {"kubeletVersion": self.version},
                },
            }
            for number, host in enumerate(self.cluster.having("control-plane", "worker"))
        ]
        return {"items": nodes}

    def etcd_members(self):
        etcd = self.cluster.etcd
        members = [
            {
                "ID": number,
                "name": host.name,
                "peerURLs": [f"https://{host.address}:{etcd.peer_port}"],
                "clientURLs": [f"https://{host.address}:{etcd.port}"],
            }
            for number, host in enumerate(self.cluster.having("etcd"), 1)
        ]
        return {"members": members}

    def etcd_statuses(self, script):
        urls = dict.fromkeys(re.findall(r"https://[\d.]+:\d+", script))
        header = {"revision": 10**15, "cluster_id": 1}
        return [{"Endpoint": url, "Status": {"header": dict(header)}} for url in urls]

    def etcd_health(self):
        members = self.etcd_members()["members"]
        return [{"endpoint": each["clientURLs"][0], "health": True} for each in members]
