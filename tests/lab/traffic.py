"""Proof that a cluster works: one pod fetches a page from another, by Service name."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any, Callable

from . import stock
from .hosts import Lab
from .machine import LabError, checked


class Kubectl:
    """The real kubectl, run on the bastion. Call it for its output; a failure raises."""

    def __init__(self, lab: Lab, program: Path, kubeconfig: Path) -> None:
        self.lab, self.program, self.kubeconfig = lab, program, kubeconfig

    def __call__(self, *arguments: str, **options: Any) -> str:
        # A proxy of this machine is out of the bastion's reach; the cache goes with the lab.
        env = {
            **os.environ,
            "NO_PROXY": "*",
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.lab.folder / "kubectl-cache"),
        }
        return checked(self.lab.run(self.program, *arguments, env=env, **options))


def import_busybox(lab: Lab, host: str) -> None:
    """Give a node the test pods' image, which only the lab's own bundles carry."""
    lab.put(host, stock.busybox_archive(), "/var/tmp/busybox.tar")
    lab.sh(host, "ctr -n k8s.io images import /var/tmp/busybox.tar; rm /var/tmp/busybox.tar")


def check_traffic(kubectl: Kubectl, server: str, client: str, timeout: float = 180) -> str:
    """Put a web pod on the node `server` and a pod on `client`, then `await_answer`.

    The pods stay, and are named after their nodes, so any pair can be checked any number of times.
    """
    objects = json.dumps({"apiVersion": "v1", "kind": "List", "items": _objects(server, client)})
    # A new cluster refuses pods until its default ServiceAccount exists.
    _retry(lambda: kubectl("apply", "--request-timeout=20s", "-f", "-", input=objects), timeout)
    page = await_answer(kubectl, server, client, timeout)
    # `exec` works before the kubelet has reported the pod's address and containers.
    ready = ("wait", "--for=condition=Ready", "--timeout=20s", f"pod/client-{client}")
    _retry(lambda: kubectl(*ready), timeout)
    return page


def await_answer(kubectl: Kubectl, server: str, client: str, timeout: float = 180) -> str:
    """The page, "hello from SERVER", as fetched by the pods of `check_traffic`. Changes nothing."""

    def fetch() -> str:
        # Debian's busybox crashes on `wget -T`.
        page = kubectl(
            "exec",
            "--request-timeout=20s",
            f"client-{client}",
            "--",
            "timeout",
            "5",
            "wget",
            "-qO-",
            f"http://web-{server}",
        )
        if page != f"hello from {server}":
            raise LabError(f"web-{server} answered {page!r}")
        return page

    try:
        return _retry(fetch, timeout)
    except LabError as error:
        pods = kubectl("get", "pods", "--all-namespaces", "-o", "wide", "--request-timeout=20s")
        raise LabError(f"no answer from {server} on {client}: {error}\n{pods}") from None


def _retry(attempt: Callable[[], str], seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except LabError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def _objects(server: str, client: str) -> list[dict[str, Any]]:
    web = f"web-{server}"
    serve = f"echo hello from {server} >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": web},
        "spec": {"selector": {"app": web}, "ports": [{"port": 80, "targetPort": 8080}]},
    }
    return [
        pod(web, server, serve),
        service,
        pod(f"client-{client}", client, "exec sleep 2147483647"),
    ]


def pod(name: str, node: str, script: str) -> dict[str, Any]:
    container = {
        "name": "main",
        "image": stock.BUSYBOX_IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/bin/sh", "-c", script],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "nodeName": node,
            "containers": [container],
            "terminationGracePeriodSeconds": 1,
            # Nothing would recreate the pod if a long power cut evicted it.
            "tolerations": [{"operator": "Exists"}],
        },
    }
