"""The part of hosts_scripts.Shell that is about static pods, kubeadm, objects, etcd and keys."""

import base64
import hashlib
import json
import re
import shlex
import subprocess

import kubexm

from . import hosts_objects
from . import hosts_programs as programs
from .certificates import private_key
from .hosts_state import (
    API_SERVER,
    APPLIED,
    BAD,
    DAEMONS,
    ETCD_DATA,
    KUBE_ROUTER,
    KUBELET_CLIENT,
    MANIFESTS,
    PKI,
    STATE,
    Api,
    require,
)

KEYS = "/etc/kubernetes/encryption/config.yaml"


class ClusterScripts:
    # Static pods.

    def signal_pod(self, pod, signal):
        """Only haproxy is signalled by itself, to reload. A pod that is new has nothing to do."""
        process = self.m.running.get(name := pod.rpartition("-")[0])
        if process and any(self.m.read(path) != text for path, text in process.loaded.items()):
            self.m.start(name, is_pod=True)

    def hand_over_address(self, address, **_):
        """Any kube-vip that runs may be the holder."""
        if "kube-vip" in self.m.running:
            self.world.note("leave", self.m.name, address)

    def list_restarts(self, pods):
        return "".join(f"{pod} 5 unknown field {BAD}\n" for pod in pods if pod in self.m.crashed)

    def write_haproxy_pod(self, pod):
        self.m.write(f"{MANIFESTS}/haproxy.yaml", pod)

    def pod_is_up(self, pod, is_listening, **_):
        require(pod.rpartition("-")[0] in self.m.running)
        self.run(is_listening)

    def await_changed_pods(self, pods, is_healthy, **_):
        require(all(pod in self.m.running for pod in pods), "it keeps crashing")
        self.run(is_healthy)

    def control_plane_answers(self, **checks):
        for check in checks.values():
            self.run(check)

    def drop_unmounted_files(self):
        manifests = "".join(map(self.m.read, self.m.below(MANIFESTS)))
        self.m.remove(*(p for p in self.m.below("/etc/kubexm/mounted") if p not in manifests))

    def stop_pods_gracefully(self, pods, **_):
        """The kubelet starts again as the script ends, or the subshell that this is a part of."""
        self.m.stop("kubelet")
        for pod in pods:
            if pod in self.m.running and self.m.running[pod].is_pod:
                self.m.stop(pod)
        if self.on_exit is None:
            self.m.start("kubelet")
        else:
            self.on_exit.append("kubelet")

    def leave_kubelet_stopped(self):
        for name in ("kubelet", API_SERVER):
            self.m.stop(name)

    def kill_pods_and_etcd(self, pods, **_):
        for name in ("kubelet", *pods):
            self.m.stop(name)
        self.m.remove(*(f"{MANIFESTS}/{pod}.yaml" for pod in pods))

    # kubeadm.

    def validate_config(self):
        self.m.write(f"{STATE}/valid.yaml", self.m.read(programs.KUBEADM_CONFIG))

    def config_is_validated(self):
        require(self.m.read(f"{STATE}/valid.yaml") == self.m.read(programs.KUBEADM_CONFIG))

    def has_certificate(self, file):
        self.exists(f"{file}.crt")

    def issue_certificate(self, file, **_):
        programs.issue(self.m, file[len(PKI) + 1 :])

    def reissue_serving_certificate(self):
        documents = programs.documents_in(self.m.read(programs.KUBEADM_CONFIG))
        programs.issue_serving_certificate(self.m, documents["ClusterConfiguration"])

    def clear_attempt(self):
        self.m.stop("kubelet")

    def init(self, issue_cas, **_):
        self.run(issue_cas)
        programs.kubeadm_init(self.m)

    def create_token(self, **_):
        return "abcdef.0123456789abcdef Q0E="

    def write_join_files(self, configuration, **_):
        self.joining = json.loads(configuration)

    def join_worker(self, **_):
        programs.kubeadm_join(self.m, self.joining)

    join_control_plane = join_worker

    def fetch_kubelet_config(self, **_):
        programs.fetch_kubelet_config(self.m)

    def has_serving_certificate(self):
        self.exists("/var/lib/kubelet/pki/kubelet-server-current.pem")

    def drop_serving_certificate(self):
        self.m.remove("/var/lib/kubelet/pki/kubelet-server-current.pem")

    def restart_kubelet(self):
        self.words(shlex.split(kubexm.RESTART_KUBELET))

    def print_kubelet_client(self, node):
        return programs.signature(self.m, "kubelet")

    def use_kubelet_client(self, path):
        self.m.put(KUBELET_CLIENT, self.m.files[path])
        self.m.remove(path)

    def if_super_admin(self, script):
        self.run(script)

    def renew_control_plane(self, renew, pods, **_):
        self.run(renew)
        self.stop_pods_gracefully(pods)

    def has_manifests(self, pods):
        require(all(self.m.has(f"{MANIFESTS}/{pod}.yaml") for pod in pods))

    def repair_etcd_pod(self, is_healthy, rewrite):
        if not self.succeeds(is_healthy) or self.m.has(f"{DAEMONS}/etcd.previous"):
            self.run(rewrite)

    def if_etcd_is_rewritten(self, script):
        if self.m.has(f"{DAEMONS}/etcd.previous"):
            self.run(script)

    def repair_control_plane(self, stop_pods, is_healthy):
        programs.kubeadm(self.m, "init", "phase", "control-plane", "all")
        programs.kubeadm(self.m, "init", "phase", "kubelet-start", "")
        self.run(stop_pods)
        self.run(is_healthy)

    # CAs.

    def make_cas(self, names, etcd_config):
        self.world.rotations += 1
        number = self.world.rotations
        made = {f"{PKI}/sa.key": private_key(f"sa {number}"), f"{PKI}/sa.pub": f"sa {number}\n"}
        for name in programs.AUTHORITIES[: 3 if etcd_config else 2]:
            made.update(programs.authority_files(name, number))
        return "".join(f"==> {PKI}/{name}\n{made[f'{PKI}/{name}']}" for name in names)

    def place_next_files(self, paths):
        for path in paths:
            self.exists(f"{path}.next")
            self.m.put(path, self.m.files[f"{path}.next"])
            self.m.remove(f"{path}.next")

    def embed_ca(self, path):
        data = base64.b64encode(programs.cat(self.m, path).encode()).decode()
        for file in filter(self.m.has, [programs.ADMIN_CONF]):
            self.m.write(file, re.sub(r"(?<=authority-data: )[\w+/=]+", data, self.m.read(file)))

    def point_controller_manager(self, signer, root):
        """These manifests name the two files only where they are not the usual one."""
        manifest = f"{MANIFESTS}/kube-controller-manager.yaml"
        for path in (f"{DAEMONS}/control-plane{manifest}", manifest):
            text = programs.cat(self.m, path).partition("\n")[0]
            own = [programs.cat(self.m, each) and each for each in (signer, root)]
            self.m.write(path, "\n".join([text, *(e for e in own if e != f"{PKI}/ca.crt")]), 0o600)

    def list_earlier_pods(self, list):
        self.m.write(f"{STATE}/pods-before-rotation", self.run(list))

    # Objects.

    def list_deprecated_apis(self, metrics):
        lines = self.run(metrics).splitlines(keepends=True)
        return "".join(e for e in lines if e.startswith("apiserver_requested_deprecated_apis{"))

    def drain(self, drain):
        self.run(drain)

    def apply_corefile(self, apply, **_):
        self.run(apply)
        if "deployment/coredns" in self.world.api.objects:
            self.world.note("rollout", "", "CoreDNS")

    def dns_has_the_resolver(self):
        require(not self.m.has_stale_dns)

    def in_namespace(self, kubectl, name):
        self.namespace = name
        try:
            return self.run(kubectl)
        finally:
            self.namespace = ""

    def apply_patiently(self, apply):
        self.run(apply)

    def helm_install(self, name, folder, namespace, **_):
        chart = self.m.read(f"{folder}/chart.tgz")
        hosts_objects.install_release(self.world, name, ["default", *namespace][-1], chart)

    def get_release(self, name, namespace, get, **_):
        place = ["default", *namespace][-1]
        self.stdin = hosts_objects.release_manifest(self.world.api, name, place)
        return self.run(get)

    def no_pod_is_named(self, prefix):
        require(KUBE_ROUTER not in self.world.api.objects)

    def none_is_missing(self, get):
        self.run(get)

    # etcd.

    def drop_etcd_certificates(self):
        self.words(shlex.split(kubexm.DROP_ETCD_CERTIFICATES))

    def etcd_is_started(self):
        require("etcd" in self.m.running)

    def etcd_is_stopped(self):
        require("etcd" not in self.m.running)

    def new_etcd_is_healthy(self, is_healthy):
        self.run(is_healthy)

    await_etcd_unit = new_etcd_is_healthy

    def never_bootstrap_again(self):
        path = "/etc/kubexm/etcd-bootstrap.env"
        self.m.write(path, self.m.read(path).replace("STATE=new", "STATE=existing"))

    def will_not_bootstrap(self):
        require("STATE=existing" in (self.m.read("/etc/kubexm/etcd-bootstrap.env") or ""))

    def set_old_member_aside(self, **_):
        self.m.stop("etcd")
        self.m.remove(ETCD_DATA)

    def find_cluster(self, get_usual, **_):
        self.run(get_usual)
        return "the key" if self.world.api.objects else ""

    def save_snapshot(self, save):
        data = json.dumps(vars(self.world.api)).encode()
        whole = data + hashlib.sha256(data).digest()
        self.m.write(f"{STATE}/snapshot.db", whole.decode(errors="surrogateescape"))
        return json.dumps({"revision": self.world.revision})

    def note_backup(self, name):
        self.m.write(f"{STATE}/backed-up", name)

    def encrypt_stream(self, age):
        """The real age does the work, with the very words that the host would run."""
        done = subprocess.run(shlex.split(age), input=self.fed, capture_output=True)
        require(done.returncode == 0, done.stderr.decode())
        self.m.write(f"{STATE}/backup.age", done.stdout.decode(errors="surrogateescape"))
        return hashlib.sha256(done.stdout).hexdigest()

    def unpack_snapshot(self, revision, peers, **_):
        data = kubexm.to_bytes(self.m.read(f"{STATE}/snapshot.db"))[:-32].decode()
        self.m.write("/var/lib/etcd/restored", json.dumps([data, revision, peers]))
        self.m.remove(f"{STATE}/snapshot.db")

    def swap_data(self, **_):
        data, self.world.revision, peers = json.loads(self.m.read("/var/lib/etcd/restored"))
        self.world.api = Api(**json.loads(data))
        self.world.members = dict.fromkeys(re.findall(r"(\w+)=https", peers), "voter")
        self.m.remove("/var/lib/etcd/restored", f"{ETCD_DATA}/fellows")

    def forget_upgrade(self):
        programs.rm(self.m, f"{APPLIED}/*-upgrade")

    # The Secrets' keys.

    def uses_encryption_config(self):
        require(KEYS in (self.m.read(f"{MANIFESTS}/{API_SERVER}.yaml") or ""))

    def print_loaded_keys(self, is_used):
        is_settled = not self.m.has(f"{DAEMONS}/control-plane.previous")
        return is_settled and self.succeeds(is_used) and self.m.read(f"{APPLIED}/loaded-keys")

    def record_loaded_keys(self, names):
        self.m.write(f"{APPLIED}/loaded-keys", " ".join(names))

    def record_first_keys(self, is_used, record, **_):
        if API_SERVER not in self.m.running or not self.succeeds(is_used):
            self.run(record)

    def forget(self, paths):
        self.m.remove(*paths)

    def restart_api_server(self, stop, is_healthy, record):
        for script in (stop, is_healthy, record):
            self.run(script)

    def rewrite_secrets(self, **_):
        self.world.api.secrets_key = kubexm.key_order(self.m.loaded(API_SERVER)[KEYS])[0]

    def count_other_secrets(self, **_):
        return "0"
