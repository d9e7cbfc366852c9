"""Stand-ins for the programs that scripts call. Each takes a Machine and the command's words."""

import base64
import fnmatch
import json
import re

from . import hosts_objects
from .certificates import certificate, certificates_in, names_in, private_key
from .hosts_objects import key_of, objects_in, store
from .hosts_state import (
    API_SERVER,
    BIN,
    CONTROL_PLANE,
    ETCD_DATA,
    KUBE_ROUTER,
    KUBELET_CLIENT,
    KUBELET_CONF,
    KUBELET_CONFIG,
    MANIFESTS,
    PKI,
    UNITS,
    require,
)

KUBEADM_CONFIG, ADMIN_CONF = "/etc/kubexm/kubeadm.yaml", "/etc/kubernetes/admin.conf"
ADMIN_TEXT = (
    "{clusters: [{cluster: {certificate-authority-data: Q0E=}}], users: [{user: {a: b}}]}\n"
)
AUTHORITIES = ("ca", "front-proxy-ca", "etcd/ca")
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def unknown(*words):
    raise NotImplementedError(f"make-believe hosts do not know: {' '.join(words)[:300]}")


def option(words, name, default=None):
    return words[words.index(name) + 1] if name in words else default


def run_for_timer(machine, unit):
    cat(machine, f"{UNITS}/{unit}")
    machine.world.note("run", machine.name, unit)
    machine.failed = machine.failed - {unit} | machine.broken & {unit}
    require(unit not in machine.failed, f"Job for {unit} failed")


def systemctl(machine, *words):
    verb, *units = [word for word in words if not word.startswith("-")]
    for unit in units:
        is_running = unit in machine.running
        if verb == "is-active":
            require(is_running)
        elif verb == "is-failed":
            require(unit in machine.failed)
        elif verb == "start" and re.fullmatch(r"kubexm-\w+\.service", unit):
            run_for_timer(machine, unit)
        elif verb == "stop":
            machine.stop(unit)
        elif verb == "enable":
            machine.enabled.add(unit)
        elif verb == "disable":
            machine.enabled.discard(unit)
        elif verb not in ("start", "restart", "try-restart", "reload-or-restart"):
            unknown("systemctl", *words)
        elif {"start": not is_running, "try-restart": is_running}.get(verb, True):
            # Only of a unit of Type=notify does systemd learn that it has not come up.
            is_up = machine.start(unit) or unit != "containerd"
            require(is_up, f"Job for {unit}.service failed")


def rm(machine, *words):
    for pattern in words:
        machine.remove(*fnmatch.filter(machine.files, pattern), pattern)


def test(machine, *words):
    if "-ef" in words:
        require(machine.read(words[0]) == words[2])
    else:
        require(machine.has(words[-1]) != (words[0] == "!"))


def cat(machine, path):
    require(path in machine.files, f"cat: {path}: No such file or directory")
    return machine.read(path)


def ctr(machine, *words):
    require("containerd" in machine.running, "ctr: cannot access socket")
    if "ls" in words:
        rows = machine.images.items()
        return "".join(f"{name} - sha256:0 {label}\n" for name, label in rows)
    machine.images[words[-2]] = words[-1]
    return ""


def iptables_save(machine):
    return "*filter\n:KUBE-ROUTER-FORWARD - [0:0]\nCOMMIT\n" if machine.has_policy_rules else ""


def run_script(machine, path, *arguments):
    """Run one of the scripts that kubexm keeps in /etc/kubexm."""
    world, name = machine.world, path.rpartition("/")[2]
    cat(machine, path)
    if name == "sync-hosts":
        require(machine.read("/etc/hosts") == machine.hosts_block())
    elif name == "fence-member":
        urls = [f"https://{world.machines[each].address}:2379\n" for each in world.members]
        machine.write(f"{ETCD_DATA}/fellows", "".join(urls))
    elif name == "approve-kubelets":
        for node in world.running("kubelet"):
            is_listed = f"%3A{node.name} " in machine.read("/etc/kubexm/kubelet-requests")
            if is_listed and "serverTLSBootstrap" in node.loaded("kubelet")[KUBELET_CONFIG]:
                node.write("/var/lib/kubelet/pki/kubelet-server-current.pem", "certificate")
    else:
        unknown("sh", path, *arguments)


def etcdctl(machine, endpoints, *words):
    world, urls = machine.world, endpoints.split(",")
    servers = {url: world.at(re.search(r"//([\d.]+)", url)[1]) for url in urls}
    up = [url for url, each in servers.items() if "etcd" in each.running and world.has_quorum()]
    ids = {name: int(world.machines[name].address.split(".")[3]) for name in world.members}
    if words[:2] == ("endpoint", "health") and "json" in words:
        return json.dumps([{"endpoint": url, "health": url in up} for url in urls])
    require(up, "context deadline exceeded")
    if words[:2] == ("endpoint", "status"):
        header = {"revision": world.revision, "cluster_id": 1}
        status = {"header": header, "leader": 1, "dbSize": 2**20, "dbSizeInUse": 2**20}
        return json.dumps([{"Endpoint": url, "Status": status} for url in up])
    if words[:2] == ("member", "list"):
        members = [
            {
                "ID": number,
                "name": name,
                "peerURLs": [f"https://{world.machines[name].address}:2380"],
                "clientURLs": [f"https://{world.machines[name].address}:2379"],
                "isLearner": world.members[name] == "learner",
            }
            for name, number in ids.items()
        ]
        return json.dumps({"members": members})
    if words[:2] == ("member", "add"):
        world.members[words[2]] = "learner"
    elif words[:2] == ("member", "update"):
        world.note("update", machine.name, words[3])
    elif words[0] == "member":
        [name] = [name for name, number in ids.items() if f"{number:x}" == words[2]]
        world.members[name] = "voter"
        if words[1] == "remove":
            del world.members[name]
    elif words[0] not in ("get", "put", "del", "alarm", "compact", "defrag", "endpoint"):
        unknown("etcdctl", *words)
    return ""


def node_items(world):
    for name, node in world.api.nodes.items():
        machine = world.machines[name]
        program = (
            machine.loaded("kubelet")[f"{BIN}/kubelet"] if "kubelet" in machine.running else ""
        )
        metadata = {key: node[key] for key in ("labels", "annotations")}
        spec = {"taints": node["taints"], "unschedulable": node["cordoned"]}
        yield {
            "kind": "Node",
            "metadata": {"name": name, "resourceVersion": "1", **metadata},
            "spec": {"podCIDR": f"10.244.{machine.address.split('.')[3]}.0/24", **spec},
            "status": {
                "addresses": [{"type": "InternalIP", "address": machine.address}],
                "nodeInfo": {"kubeletVersion": program.rpartition(" ")[2] or "v1.33.4"},
                "conditions": [
                    *(READY["conditions"] if world.is_ready(machine) else ()),
                    *({"type": each, "status": "True"} for each in node.get("pressures", ())),
                ],
            },
        }


def pod_item(app, node):
    metadata = {"name": f"{app}-{node}", "namespace": "kube-system", "labels": {"k8s-app": app}}
    metadata["annotations"] = {"kubernetes.io/config.hash": app}
    return {"kind": "Pod", "metadata": metadata, "spec": {"nodeName": node}, "status": READY}


def kube_router_pod(machine):
    """Only a private registry is in reach, so any other image must be on the host."""
    pod = machine.world.api.objects[KUBE_ROUTER]["spec"]["template"]["spec"]
    image, item = pod["containers"][0]["image"], pod_item("kubexm-kube-router", machine.name)
    if image.startswith("docker.io/") and image not in machine.images:
        waiting = {"name": "network-policy", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
        item["status"] = {"containerStatuses": [waiting]}
    return item


def system_items(world):
    api = world.api
    yield {"kind": "ConfigMap", "metadata": {"name": "kubexm"}, "data": api.markers}
    if "configmap/coredns" in api.objects:
        yield {
            "kind": "ConfigMap",
            "metadata": {"name": "coredns"},
            **api.objects["configmap/coredns"],
        }
    if "deployment/coredns" in api.objects:
        yield {"kind": "Deployment", "metadata": {"name": "coredns"}, "spec": {"replicas": 1}}
    for node in api.nodes:
        apps = [name for name, each in world.machines[node].running.items() if each.is_pod]
        apps += ["kube-proxy"] if "daemonset/kube-proxy" in api.objects else []
        apps += ["kube-dns"] if "deployment/coredns" in api.objects else []
        yield from (pod_item(app, node) for app in apps)
        if KUBE_ROUTER in api.objects:
            yield kube_router_pod(world.machines[node])


def cluster_info(api):
    data = base64.b64encode(api.published_ca.encode()).decode()
    return f"clusters:\n- cluster:\n    certificate-authority-data: {data}\n"


def get_for_rotation(machine, words):
    """Answer what is asked about CAs and about the pods that know them, or return None."""
    api, ca = machine.world.api, machine.read(f"{PKI}/ca.crt")
    if "configmap/cluster-info" in words:
        return json.dumps({"data": {"kubeconfig": cluster_info(api)}})
    if "configmap/extension-apiserver-authentication" in words:
        return json.dumps({"data": {"client-ca-file": api.client_cas or ca}})
    if "--field-selector=metadata.name=kube-root-ca.crt" in words:
        manifest = machine.running[CONTROL_PLANE[1]].loaded[f"{MANIFESTS}/{CONTROL_PLANE[1]}.yaml"]
        data = {"ca.crt": machine.read(f"{PKI}/root-ca.pem") if "root-ca.pem" in manifest else ca}
        return json.dumps({"items": [{"metadata": {"namespace": "kube-system"}, "data": data}]})
    if "jsonpath={.items[*].metadata.uid}" in words:
        return " ".join(pod["metadata"]["uid"] for pod in api.pods)
    if words[1:4] == ["pods", "-A", "--field-selector=status.phase=Running"]:
        return json.dumps({"items": api.pods})
    return None


def restart_workload(world, namespace, name):
    """Its pods are replaced at once. They are those whose names begin with its own."""
    world.note("rollout", "", f"{namespace}/{name}")
    for metadata in (pod["metadata"] for pod in world.api.pods):
        if (metadata["namespace"], metadata["name"].partition("-")[0]) == (
            namespace,
            name.partition("/")[2],
        ):
            metadata["uid"] += "-new"


def kubectl_get(machine, words, given):
    world, api = machine.world, machine.world.api
    if "/metrics" in words:
        return world.metrics.get(machine.name, "")
    if (about_cas := get_for_rotation(machine, words)) is not None:
        return about_cas
    if "--raw" in words:
        pods = [each for each in system_items(world) if each["kind"] == "Pod"]
        return json.dumps({"items": pods}) if "proxy" in words[-1] else "ok"
    if option(words, "-o") == "name":
        names = given or [each for each in words if "/" in each]
        missing = [name for name in names if name not in api.objects and name[:4] != "job/"]
        return require(not missing, f"Error from server (NotFound): {missing}")
    if given:
        return hosts_objects.get(api, given)
    if "configmap/kubexm" in words:
        return json.dumps(next(system_items(world)))
    if words[1] == "secrets" and "-l" not in words:
        return ""
    if keys := named_objects(api, words):
        return json.dumps({"items": [hosts_objects.as_read(api, key) for key in keys]})
    items = list(node_items(world)) if "nodes" in words[1].split(",") else []
    if "configmaps" in words[1]:
        items += system_items(world)
    elif words[1] == "pods" and "-l" in words:  # the network's
        items = [pod_item("network", node) for node in world.api.nodes]
    return json.dumps({"items": items})


def named_objects(api, words):
    """List the keys of the objects that exist, of those that kubectl's words name or select."""
    if words[1] == "networkpolicies":
        return list(hosts_objects.having_kind(api, "networkpolicy"))
    if words[1] == "secrets":
        return hosts_objects.selected_releases(api, option(words, "-n"), option(words, "-l", ""))
    keys = [key_of(word, option(words, "-n")) for word in words if "/" in word]
    return [key for key in keys if key in api.objects]


def kubectl(machine, words, stdin="", namespace=""):
    """`namespace` is that of the context."""
    world, api = machine.world, machine.world.api
    address, _, port = option(words, "--server", "https://127.0.0.1:6443")[8:].partition(":")
    if "/healthz" in words:
        return require(CONTROL_PLANE[1 if port == "10257" else 2] in machine.running)
    require(world.answers_at(address, machine), "connection refused")
    verb = "get" if "get" in words else words[0]
    path = option(words, "-f")
    given = objects_in(stdin if path == "-" else cat(machine, path), namespace) if path else {}
    if verb == "get":
        return kubectl_get(machine, words, given)
    if verb == "apply":
        manager = option(words, "--field-manager", "kubectl-client-side-apply")
        hosts_objects.apply(world, given, manager, "--dry-run=server" in words)
    elif verb == "drain":
        api.nodes[words[1]]["cordoned"] = True
        world.note("drain", words[1], "")
    elif verb == "uncordon":
        api.nodes[words[1]]["cordoned"] = False
    elif words[:2] == ["patch", "node"]:
        patch_node(api.nodes[words[2]], json.loads(words[-1]))
    elif verb == "patch" and "cm/kubexm" in words:
        patched = {**api.markers, **json.loads(words[-1])["data"]}
        api.markers = {key: text for key, text in patched.items() if text is not None}
    elif words[:2] == ["patch", "daemonset"]:
        patch_kube_proxy(world, json.loads(stdin)["spec"]["template"])
    elif words[:2] == ["rollout", "restart"] and words[-1] == "deploy/coredns":
        world.note("rollout", "", "CoreDNS")
    elif words[:2] == ["rollout", "restart"]:
        restart_workload(world, option(words, "-n"), words[-1])
    elif verb == "patch" and "configmap/cluster-info" in words:
        data = json.loads(words[-1])["data"]["kubeconfig"].split()[-1]
        api.published_ca = base64.b64decode(data).decode()
    elif verb == "delete" and "configmap/extension-apiserver-authentication" in words:
        api.client_cas = machine.read(f"{PKI}/ca.crt")
    elif verb == "delete":
        kubectl_delete(world, words, given)
    elif verb != "annotate":
        unknown("kubectl", *words)
    return ""


def patch_node(node, patch):
    for part in ("labels", "annotations"):
        merged = {**node[part], **patch["metadata"].get(part, {})}
        node[part] = {key: value for key, value in merged.items() if value is not None}
    if node["annotations"].get("kubexm.io/managed") == "":
        del node["annotations"]["kubexm.io/managed"]
    node["taints"] = patch.get("spec", node)["taints"]


def patch_kube_proxy(world, template):
    """Its pods read the ConfigMap only as they start, which a new template makes them do."""
    objects = world.api.objects
    if world.api.proxy_template != template:
        world.api.proxy_template = template
        args = template["spec"]["containers"][0]["args"]
        settings = objects["configmap/kube-proxy"]["settings"]
        objects["daemonset/kube-proxy"].update(args=args, settings=settings)
        world.note("rollout", "", "kube-proxy")


def kubectl_delete(world, words, given):
    objects = world.api.objects
    if words[1] == "node":
        world.api.nodes.pop(words[2], None)
    elif words[1] == "pods":
        world.note("rollout", "", "CoreDNS" if "k8s-app=kube-dns" in words else "kube-proxy")
        if "k8s-app=kube-proxy" in words:
            objects["daemonset/kube-proxy"]["settings"] = objects["configmap/kube-proxy"][
                "settings"
            ]
    elif words[1] == "runtimeclasses":
        kept = re.findall(r"!=([\w-]+)", words[-1])
        for name in fnmatch.filter(objects, "runtimeclass/*"):
            if name.partition("/")[2] not in kept:
                del objects[name]
    elif keys := given or named_objects(world.api, words):
        hosts_objects.delete(world, *keys)
    else:
        objects.pop(f"{words[1]}/{words[2]}", None)


def documents_in(text):
    return {each["kind"]: each for each in map(json.loads, text.split("---\n"))}


def patches_in(configuration):
    return configuration.get("patches", {}).get("directory")


def write_manifests(machine, cluster, pods, patches):
    """As kubeadm does, give each pod only those parts of the configuration that are its own.

    `patches` is the folder that kubeadm was given, if any.
    """
    version, etcd = cluster["kubernetesVersion"], cluster["etcd"]
    parts = {
        API_SERVER: [version, {**cluster["apiServer"], "certSANs": None}, etcd.get("external")],
        CONTROL_PLANE[1]: [version, cluster["controllerManager"], cluster["clusterName"]],
        CONTROL_PLANE[2]: [version, cluster["scheduler"]],
        "etcd": etcd.get("local"),
    }
    for pod in filter(parts.get, pods):
        more = [] if pod == "etcd" else [cluster["imageRepository"]]
        if patches and (patch := machine.read(f"{patches}/{pod}+strategic.json")):
            more.append(json.loads(patch))
        machine.write(f"{MANIFESTS}/{pod}.yaml", json.dumps([parts[pod], *more]), 0o600)


def fetch_kubelet_config(machine):
    machine.write(KUBELET_CONFIG, json.dumps(machine.world.api.objects["configmap/kubelet-config"]))


def authority_files(name, number):
    own = f"{name} {number}"
    return {f"{PKI}/{name}.key": private_key(own), f"{PKI}/{name}.crt": certificate(own)}


def signature(machine, name):
    """As kubeadm does, sign with the first certificate in the CA's file, which needs its key."""
    ca = "etcd/ca" if "etcd" in name else "front-proxy-ca" if "proxy" in name else "ca"
    first, key = (names_in(machine.read(f"{PKI}/{ca}.{kind}"))[:1] for kind in ("crt", "key"))
    is_real = not re.fullmatch(r"[\w/-]+ \d+", "".join(first))
    require(key and (first == key or is_real), f"the key of {ca} does not fit its certificate")
    return f"signed by {first[0]}\n"


def signer_of(machine, path):
    found = re.search(r"signed by (.*)", machine.read(path) or "")
    return found and found[1]


def sign_anew(machine, path):
    unsigned = re.sub(r"signed by .*\n", "", cat(machine, path))
    machine.write(path, unsigned + signature(machine, path), machine.files[path][1])


def issue(machine, *names):
    for name in names:
        key, signed = f"{PKI}/{name}.key", f"{PKI}/{name}.crt"
        if name in AUTHORITIES:
            files = authority_files(name, 0)
        else:
            files = {key: f"the text of {key}\n", signed: signature(machine, name)}
        for path, text in files.items():
            if path not in machine.files:
                machine.write(path, text, 0o600 if path == key else 0o644)


def issue_serving_certificate(machine, cluster):
    names = " ".join(cluster["apiServer"]["certSANs"])
    machine.write(f"{PKI}/apiserver.crt", f"{names}\n{signature(machine, 'apiserver')}")


def start_node(machine, registration, cluster):
    """Do what init and join have in common. `cluster` is None for a worker."""
    world = machine.world
    machine.write(KUBELET_CONF, "credentials")
    if not machine.has(f"{PKI}/ca.crt"):
        machine.write(f"{PKI}/ca.crt", world.api.published_ca)
    if not machine.has(KUBELET_CLIENT):
        machine.write(KUBELET_CLIENT, f"signed by {names_in(world.api.published_ca)[0]}\n", 0o600)
    world.register(machine, registration["nodeRegistration"]["taints"])
    if cluster:
        world.api.nodes[machine.name]["labels"]["node-role.kubernetes.io/control-plane"] = ""
        machine.write(ADMIN_CONF, ADMIN_TEXT)
        issue(machine, "apiserver", "apiserver-kubelet-client", "front-proxy-client")
        issue_serving_certificate(machine, cluster)
        write_manifests(machine, cluster, [*CONTROL_PLANE, "etcd"], patches_in(registration))
        if "local" in cluster["etcd"]:
            issue(machine, "etcd/server", "etcd/peer", "etcd/healthcheck-client")
            issue(machine, "apiserver-etcd-client")
            world.members[machine.name] = "voter"
    fetch_kubelet_config(machine)
    require(machine.start("kubelet"), "the kubelet is not healthy")


def kubeadm_init(machine):
    for part in ("kubeadm", "kubelet"):
        kubeadm(machine, "init", "phase", "upload-config", part)
    for path in (f"{PKI}/sa.key", f"{PKI}/sa.pub"):
        if path not in machine.files:
            machine.write(path, f"the text of {path}\n", 0o600 if "key" in path else 0o644)
    api = machine.world.api
    api.published_ca = api.client_cas = certificates_in(machine.read(f"{PKI}/ca.crt"))[0]
    documents = documents_in(machine.read(KUBEADM_CONFIG))
    start_node(machine, documents["InitConfiguration"], documents["ClusterConfiguration"])


def kubeadm_join(machine, configuration):
    cluster = machine.world.api.objects["configmap/kubeadm-config"]
    start_node(machine, configuration, cluster if "controlPlane" in configuration else None)


def apply_addon(world, name, documents):
    cluster, objects = documents["ClusterConfiguration"], world.api.objects
    objects[f"serviceaccount/{name}"] = {}
    if name == "coredns":
        objects["service/kube-dns"] = {}
        objects.setdefault("configmap/coredns", {"data": {"Corefile": "kubeadm's"}})
        return store(world, "deployment/coredns", cluster["dns"])
    settings = documents["KubeProxyConfiguration"]
    image = f"{cluster['imageRepository']}/kube-proxy:{cluster['kubernetesVersion']}"
    objects.setdefault("configmap/kube-proxy", {})["settings"] = settings
    if "daemonset/kube-proxy" not in objects:
        world.api.proxy_template = {}
    if world.api.proxy_template:  # kubeadm replaces the template, and with it the pods
        world.api.proxy_template = {}
        objects.pop("daemonset/kube-proxy", None)
        world.note("rollout", "", "kube-proxy")
    present = objects.get("daemonset/kube-proxy", {"args": [], "settings": settings})
    return store(world, "daemonset/kube-proxy", {**present, "image": image})


def kubeadm_upgrade(machine, patches):
    """The last control plane to move also upgrades kube-proxy and CoreDNS."""
    world = machine.world
    cluster = world.api.objects["configmap/kubeadm-config"]
    write_manifests(machine, cluster, [*CONTROL_PLANE, "etcd"], patches)
    fetch_kubelet_config(machine)
    require(not machine.crashed, "a static pod keeps crashing")
    version = cluster["kubernetesVersion"]
    if all(version in text for text in world.seen_by(API_SERVER).values()):
        proxy = world.api.objects.get("configmap/kube-proxy", {}).get("settings")
        documents = {"ClusterConfiguration": cluster, "KubeProxyConfiguration": proxy}
        for name in ["coredns"] if "proxy" in cluster else ["coredns", "kube-proxy"]:
            apply_addon(world, name, documents)


def kubeadm(machine, *words):
    if words[0] == "upgrade":
        return kubeadm_upgrade(machine, option(words, "--patches"))
    path = option(words, "--config", KUBEADM_CONFIG)
    documents = documents_in(cat(machine, KUBEADM_CONFIG if "patched" in path else path))
    cluster, objects = documents["ClusterConfiguration"], machine.world.api.objects
    if words[:2] == ("certs", "renew"):
        signed = f"{PKI}/{re.sub('^etcd-', 'etcd/', words[2])}.crt"
        return None if words[2].endswith(".conf") else sign_anew(machine, signed)
    if words[:2] == ("kubeconfig", "user"):
        return ADMIN_TEXT
    phase, part = words[2:4]
    if (phase, part) == ("upload-config", "kubeadm"):
        objects["configmap/kubeadm-config"] = cluster
    elif phase == "upload-config":
        objects["configmap/kubelet-config"] = documents["KubeletConfiguration"]
    elif phase == "kubelet-start":
        machine.write(KUBELET_CONFIG, json.dumps(documents["KubeletConfiguration"]))
        machine.start("kubelet")
    elif phase == "addon":
        apply_addon(machine.world, part, documents)
    elif phase in ("control-plane", "etcd"):
        pods = ["etcd"] if phase == "etcd" else CONTROL_PLANE
        write_manifests(machine, cluster, pods, patches_in(documents["InitConfiguration"]))
    else:
        unknown("kubeadm", *words)
    return None


_OTHER_TABLES = [
    "iptables-nft-save",
    "iptables-legacy-save",
    "ip6tables-save",
    "ip6tables-nft-save",
    "ip6tables-legacy-save",
]
PROGRAMS = {
    "systemctl": systemctl,
    "rm": rm,
    "test": test,
    "cat": cat,
    "ctr": ctr,
    "sh": run_script,
    "iptables-save": iptables_save,
    "iptables-restore": lambda machine, _: setattr(machine, "has_stale_rules", False),
    **dict.fromkeys(_OTHER_TABLES, lambda _: ""),
    "kubeadm": kubeadm,
    "grep": lambda machine, _, text, path: require(text in (machine.read(path) or "")),
    "false": lambda machine: require(False),
    "exit": lambda machine, status: require(False),
    **dict.fromkeys((":", "true", "sync", "note", "chmod", "ls"), lambda *_: ""),
}
