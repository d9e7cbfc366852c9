"""One cluster's life on make-believe hosts: every command, and all that each stores."""

import contextlib
import copy
import io
import json
import shutil
import tarfile
from pathlib import Path

from .fleet import DAEMONS, Fleet, file_on

HERE = Path(__file__).parent / "clusters"
CASES = sorted(path.parent.name for path in HERE.glob("*/cluster.yaml"))
BINARIES = """kubeadm kubelet kubectl containerd containerd-shim-runc-v2 ctr runc etcd etcdctl
    etcdutl helm"""
KUBERNETES = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")
OTHER_IMAGES = """registry.k8s.io/pause:3.10 registry.k8s.io/coredns/coredns:v1.12.1
    registry.k8s.io/etcd:3.5.30-0 docker.io/library/haproxy:3.2 ghcr.io/kube-vip/kube-vip:v1.2.3
    quay.io/calico/cni:v1 quay.io/calico/node:v1 ghcr.io/flannel-io/flannel:v1
    docker.io/cloudnativelabs/kube-router:v2.11.1"""


def write_bundle(module, folder, version):
    files = {f"amd64/bin/{name}": f"{name} {version}" for name in BINARIES.split()}
    files.update({f"amd64/cni/{name}": name for name in module.BRIDGE_PLUGINS})
    files["amd64/packages/debian-12/rider.deb"] = "a package"
    files["amd64/packages/rocky-9/rider.rpm"] = "a package"
    for name in ("calico.yaml", "flannel.yaml"):
        files[f"manifests/{name}"] = (HERE / "inputs" / name).read_text()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "amd64/images").mkdir()
    images = [*(f"registry.k8s.io/{name}:{version}" for name in KUBERNETES), *OTHER_IMAGES.split()]
    for number, image in enumerate(images):
        index = {"manifests": [{"digest": "sha256:0", "annotations": {module.IMAGE_NAME: image}}]}
        with (folder / f"amd64/images/{number:02}.tar").open("wb") as out:
            module.write_tar(out, [("index.json", json.dumps(index).encode())])
    return folder


class History:
    """`files` are those of the first create, by HOST/PATH. `stored` is the rest, by command.

    The settings from which a host generates a daemon's files count among `files`.
    """

    def __init__(self, module, case, folder):
        self.module, self.folder = module, folder
        shutil.copytree(HERE / "inputs", folder / "inputs")
        (folder / "inputs/note.txt").chmod(
            0o640
        )  # a hook's material, whatever the checkout's umask
        (folder / case).mkdir()
        self.path = Path(shutil.copy(HERE / case / "cluster.yaml", folder / case))
        self.cluster = module.load_cluster(self.path)
        self.version = self.cluster.kubernetes.version or "v1.34.3"
        self.fleet = Fleet(module, self.cluster, self.version)
        self.stored, self.scripts, self.graphs = {}, {}, {}
        self.bundle = ("--bundle", write_bundle(module, folder / "bundle", self.version))
        self.known = {}
        self.do("create", "create", *self.bundle)
        assert self.stored["create"] != "refused", self.said
        self.known, self.installed = self.fleet.facts, copy.deepcopy(self.fleet.disks)
        self.files, self.modes = {}, {}
        for host, disk in self.installed.items():
            files = {path: file_on(disk, path) for path in disk if path.startswith("/")}
            for name, record in disk.get("daemons", {}).items():
                if "/settings" in record:
                    files[f"{DAEMONS}/{name}/settings"] = record["/settings"]
            for path, (mode, text) in files.items():
                self.modes[host + path], self.files[host + path] = mode, text
        self.tend()
        self.plan()
        self.upgrade()

    def quietly(self, *argv):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = self.fleet.run(*argv)
        self.said = err.getvalue()
        assert status in (0, 2), self.said
        return status, out.getvalue()

    def do(self, title, *argv, wiped=()):
        """Each command starts from the hosts as the first create left them."""
        if self.known:
            self.fleet.disks = copy.deepcopy(self.installed)
        for host in wiped:
            del self.fleet.disks[host.name]
        if self.quietly(*argv)[0]:
            self.stored[title] = "refused"
            return
        graph, facts = self.fleet.graph, self.fleet.facts
        news = {fact: hosts - self.known.get(fact, set()) for fact, hosts in facts.items()}
        self.scripts[title], self.graphs[title] = self.fleet.scripts, graph
        self.stored[title] = {
            "nodes": {node.id: " ".join(host.name for host in node.hosts) for node in graph.nodes},
            "stores": {fact: " ".join(sorted(news[fact])) for fact in sorted(news) if news[fact]},
        }

    def tend(self):
        hosts, backup = self.cluster.hosts, self.folder / "backup.tar"
        control_planes = self.cluster.having("control-plane")
        newcomers = {*control_planes[1:][-1:], *self.cluster.having("worker")[-1:]}
        self.do("create again", "create", *self.bundle)
        self.do("create with new hosts", "create", *self.bundle, wiped=newcomers)
        self.do("kubeconfig", "kubeconfig")
        self.do("remove-node of the first host", "remove-node", hosts[0].name, "--yes")
        self.do("remove-node of the last host", "remove-node", hosts[-1].name, "--yes")
        self.do("certs renew", "certs", "renew")
        self.do("backup", "backup", "-o", backup)
        if backup.exists():
            with tarfile.open(backup) as tar:
                index = json.load(tar.extractfile("backup.json"))
            self.stored["backup"]["stores"] = {**index, "created": "then"}
            self.do("restore", "restore", backup, "--yes")
            self.do("restore on fresh hosts", "restore", backup, "--yes", *self.bundle, wiped=hosts)
        self.do("delete", "delete", "--yes")

    def plan(self):
        commands = [
            "create",
            "kubeconfig",
            f"remove-node {self.cluster.hosts[-1].name}",
            "delete",
            "upgrade",
            "certs renew",
            "backup -o backup.tar",
            "restore backup.tar",
            "bundle build -o bundle.tar",
        ]
        for command in commands:
            status, out = self.quietly(*command.split(), "--dry-run", "--json")
            title = f"{command} --dry-run"
            if status:
                self.stored[title] = "refused"
            else:
                nodes = json.loads(out)["nodes"]
                self.stored[title] = {"nodes": {id: " ".join(nodes[id]["hosts"]) for id in nodes}}

    def upgrade(self):
        self.do("upgrade of containerd alone", "upgrade", *self.bundle)
        newer = self.fleet.version = f"v1.{int(self.version.split('.')[1]) + 1}.1"
        self.path.write_text(self.path.read_text().replace(self.version, newer))
        bundle = write_bundle(self.module, self.folder / "newer", newer)
        self.do("upgrade", "upgrade", "--bundle", bundle)
