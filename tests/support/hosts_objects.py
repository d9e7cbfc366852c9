"""The make-believe API server's objects: who manages them, what goes with them, and releases.

An object is kept under KIND/NAME, followed by " in NAMESPACE" outside default and kube-system.
"""

import base64
import gzip
import json
import re

import yaml

from .hosts_state import KUBE_ROUTER, require

# The names by which a check announces that a workload's pods are replaced.
WORKLOADS = {
    "daemonset/kube-proxy": "kube-proxy",
    "deployment/coredns": "CoreDNS",
    "daemonset/calico-node": "calico",
    "daemonset/kube-flannel-ds": "flannel",
    KUBE_ROUTER: "kube-router",
}
_WITHOUT_NAMESPACE = "Namespace|PersistentVolume|CustomResourceDefinition|.*Class|Cluster.*|Valid.*"
_CUSTOM_GROUP = "example.com"  # its kinds are served only as a CustomResourceDefinition says
RELEASE_NAME, RELEASE_NAMESPACE = "meta.helm.sh/release-name", "meta.helm.sh/release-namespace"


def key_of(name, namespace):
    return name if namespace in (None, "default", "kube-system") else f"{name} in {namespace}"


def objects_in(text, namespace=""):
    """Return a manifest's objects by their keys, each with the namespace that it would get."""
    found = {}
    for document in [json.loads(text)] if text[0] == "{" else yaml.safe_load_all(text):
        for item in document.get("items", [document]) if document else ():
            metadata = item["metadata"]
            own = metadata.pop("namespace", None)
            if not re.fullmatch(_WITHOUT_NAMESPACE, item["kind"]):
                metadata["namespace"] = own or namespace or "default"
            name = f"{item['kind'].lower()}/{metadata['name']}"
            found[key_of(name, metadata.get("namespace"))] = item
    return found


def having_kind(api, kind):
    return {key: item for key, item in api.objects.items() if key.startswith(f"{kind}/")}


def is_served(api, item):
    group, _, version = item["apiVersion"].partition("/")
    return group != _CUSTOM_GROUP or any(
        each["spec"]["names"]["kind"] == item["kind"]
        and {"name": version} in each["spec"]["versions"]
        for each in having_kind(api, "customresourcedefinition").values()
    )


def store(world, name, content):
    """Keep an object. A workload whose pods' template changes rolls out."""
    if name in WORKLOADS and world.api.objects.get(name, content) != content:
        world.note("rollout", "", WORKLOADS[name])
    world.api.objects[name] = content


def apply(world, objects, manager, is_trial=False):
    api = world.api
    for key, item in objects.items():
        require(is_served(api, item), f"no matches for kind {item['kind']}")
        if item["kind"] == "Job":
            is_alike = api.objects.get(key, item)["spec"] == item["spec"]
            require(is_alike, "spec.template: Invalid value: field is immutable")
        if key == "configmap/kubexm":
            api.markers.update(item["data"])
        elif not is_trial:
            store(world, key, {"data": item["data"]} if key == "configmap/coredns" else item)
            api.managers[key] = sorted({*api.managers.get(key, ()), manager})


def as_read(api, key):
    item, managers = api.objects[key], [{"manager": each} for each in api.managers.get(key, ())]
    metadata = {**item["metadata"], "uid": key, "managedFields": managers}
    return {"status": {}, **item, "metadata": metadata}


def get(api, objects):
    """As kubectl does, print those that exist, even if the kinds of others are unknown."""
    unknown = [item["kind"] for item in objects.values() if not is_served(api, item)]
    keys = [key for key, item in objects.items() if key in api.objects and is_served(api, item)]
    said = json.dumps({"kind": "List", "items": [as_read(api, key) for key in keys]})
    require(not unknown, f"error: resource mapping not found: no matches for kind {unknown}", said)
    return said


def delete(world, *keys):
    """A Namespace takes what is in it, and a CustomResourceDefinition all of its kind."""
    api = world.api
    for key in filter(api.objects.__contains__, keys):
        item, (kind, _, name) = api.objects.pop(key), key.partition("/")
        api.managers.pop(key, None)
        if key == KUBE_ROUTER:
            for node in api.nodes:
                world.machines[node].has_stale_rules = True
        elif kind == "namespace":
            delete(world, *[each for each in api.objects if each.endswith(f" in {name}")])
        elif kind == "customresourcedefinition":
            delete(world, *having_kind(api, item["spec"]["names"]["kind"].lower()))
        world.note("delete", "", key)


def _release_key(name, namespace):
    return key_of(f"secret/sh.helm.release.v1.{name}.v1", namespace)


def selected_releases(api, namespace, selector):
    """List the keys of the Secrets that a selector of helm's finds. No revision is ever pending."""
    name = re.search(r"owner=helm,name=([\w-]+)", selector)
    key = name and "pending" not in selector and _release_key(name[1], namespace)
    return [key] if key in api.objects else []


def release_manifest(api, name, namespace):
    secret = api.objects.get(_release_key(name, namespace))
    require(secret, "(NotFound)")
    packed = base64.b64decode(base64.b64decode(secret["data"]["release"]))
    return json.loads(gzip.decompress(packed))["manifest"]


def install_release(world, name, namespace, manifest):
    """A chart of these tests is the manifest that it renders. helm adopts only what is marked."""
    owner = {RELEASE_NAME: name, RELEASE_NAMESPACE: namespace}
    objects = objects_in(manifest, namespace)
    for key, item in objects.items():
        item["metadata"].setdefault("annotations", {}).update(owner)
        notes = world.api.objects.get(key, item)["metadata"].get("annotations", {})
        require(owner.items() <= notes.items(), f"{key} exists and cannot be imported")
    packed = gzip.compress(json.dumps({"manifest": manifest}).encode(), mtime=0)
    data = {"release": base64.b64encode(base64.b64encode(packed)).decode()}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {}, "data": data}
    apply(world, {**objects, _release_key(name, namespace): secret}, "helm")
