"""A Service of two replicas, and probes that count what fails while the cluster changes."""

from __future__ import annotations

import contextlib
import subprocess
from dataclasses import dataclass
from typing import Any, Iterator

from . import stock
from .bastion import Operator, eventually

_LOOP = """while [ ! -e /run/probe.stop ]; do
  if said=$({probe} 2>&1 >/dev/null); then echo ok; else echo $(date +%T) $said; fi; sleep 0.5
done; rm /run/probe.stop"""


def deploy_web(operator: Operator, spare: int = 1, apart: bool = False) -> str:
    """Return the Service's address. Its disruption budget keeps `spare` replicas.

    With `apart` they run on two nodes, which may be control planes. A kubelet that restarts reports
    its pods as not Ready for a moment, so two replicas on one node do not outlast that.
    """
    labels = {"app": "web"}
    container = {
        "name": "web",
        "image": stock.BUSYBOX_IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/bin/sh", "-c", "echo hello >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
    }
    # httpd ignores SIGTERM as process 1, so it serves on while its endpoint is withdrawn.
    pod: dict[str, Any] = {"containers": [container], "terminationGracePeriodSeconds": 4}
    if apart:
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": labels},
        }
        pod["topologySpreadConstraints"] = [spread]
        pod["tolerations"] = [{"key": "node-role.kubernetes.io/control-plane"}]
    operator.apply(
        _item(
            "apps/v1",
            "Deployment",
            replicas=2,
            selector={"matchLabels": labels},
            template={"metadata": {"labels": labels}, "spec": pod},
        ),
        _item("v1", "Service", selector=labels, ports=[{"port": 80, "targetPort": 8080}]),
        _item(
            "policy/v1", "PodDisruptionBudget", minAvailable=spare, selector={"matchLabels": labels}
        ),
    )
    eventually(lambda: operator.get("deployment/web")["status"].get("readyReplicas") == 2)
    return str(operator.get("service/web")["spec"]["clusterIP"])


def _item(version: str, kind: str, **spec: Any) -> dict[str, Any]:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "web"}, "spec": spec}


@dataclass
class Tally:
    passed: int = 0
    failed: tuple[str, ...] = ()


@contextlib.contextmanager
def probing(operator: Operator, host: str, url: str) -> Iterator[Tally]:
    """Fetch `url` from `host` twice a second. The tally is filled in when the block ends."""
    probe, tally = f"curl -fksSm 5 {url}", Tally()
    stop = f"/run/probe-{id(tally)}.stop"
    eventually(lambda: operator.lab.sh(host, probe))
    loop = _LOOP.format(probe=probe).replace("/run/probe.stop", stop)
    with subprocess.Popen(
        operator.lab.host_command(host, "sh", "-c", loop), text=True, stdout=subprocess.PIPE
    ) as process:
        try:
            yield tally
        finally:
            operator.lab.sh(host, f"touch {stop}")
            lines = process.communicate(timeout=30)[0].splitlines()
    tally.passed, tally.failed = lines.count("ok"), tuple(line for line in lines if line != "ok")
    print(f"{url} from {host}: {tally.passed} probes passed, failed: {tally.failed}", flush=True)
