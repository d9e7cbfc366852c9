"""The configuration that kubexm writes, judged by each real kubeadm."""

from __future__ import annotations

import json
import subprocess

import pytest

import kubexm
from lab import stock

pytestmark = pytest.mark.lab
MINORS = [f"1.{minor}" for minor in range(29, 35)]
TUNED = {
    "featureGates": {"RotateKubeletServerCertificate": True},
    "apiserverCertExtraSans": ["*.example.com", "203.0.113.5", "2001:db8::1"],
    "apiserverArgs": ["service-node-port-range=20000-40000", "oidc-username-prefix=$(a) 'b': #"],
    "controllerManagerArgs": {"v": 2},
    "schedulerArgs": ["profiling=false"],
    "kubeletConfiguration": {"systemReserved": {"cpu": "100m"}},
    "kubeProxyConfiguration": {"ipvs": {"strictARP": True}},
    "certificateValidity": "17520h",
    "proxyMode": "ipvs",
    "masqueradeAll": True,
    "maxPods": 100,
    "nodeCidrMaskSize": 25,
}
EXTERNAL = {"endpoints": ["https://192.0.2.9:2379"], "caFile": "a", "certFile": "b", "keyFile": "c"}
SPECS = {
    "systemd": {},
    "stacked": {
        "etcd": {"type": "kubeadm", "dataDir": "/data/etcd", "snapshotCount": 5000},
        "kubernetes": TUNED,
        "registry": {"privateRegistry": "hub.example.com:5000/k8s"},
    },
    "external": {
        "etcd": {"type": "external", "external": EXTERNAL},
        "kubernetes": {"disableKubeProxy": True},
        "controlPlaneEndpoint": {"address": "192.0.2.10", "port": 443},
    },
}
HOSTS = [
    {"name": "a", "address": "192.0.2.11", "roles": ["control-plane"]},
    {"name": "b.example.com", "address": "192.0.2.12", "roles": ["control-plane", "worker"]},
    {"name": "c", "address": "192.0.2.13", "roles": ["worker"], "taints": [{"key": "x"}]},
]


def validate(minor, path, text):
    path.write_text(text)
    command = ["unshare", "-n", stock.kubeadm(minor), "config", "validate", "--config", path]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("minor", MINORS)
def test_kubeadm_accepts_it(tmp_path, monkeypatch, minor, name):
    monkeypatch.setattr(kubexm, "DISCOVERY_CONF", str(tmp_path / "discovery.conf"))
    (tmp_path / "discovery.conf").touch()  # kubeadm wants it to exist
    path = tmp_path / "cluster.json"
    path.write_text(
        json.dumps({"metadata": {"name": "A"}, "spec": {**SPECS[name], "hosts": HOSTS}})
    )
    cluster = kubexm.load_cluster(path)
    model, facts = kubexm.make_model(cluster, {}, None, f"v{minor}.1"), kubexm.Facts()
    install = kubexm.Installation(model)
    configs = [install.control_plane.kubeadm_config(model.primary, facts)]
    if name == "systemd":
        configs.append(install.etcd.pki_configuration(model.primary, facts))
    for host in cluster.hosts[1:]:
        join = kubexm.Kubeadm(model).join_configuration(host, "abcdef.0123456789abcdef")
        configs.append(json.dumps(join))
    for text in configs:
        done = validate(minor, tmp_path / "kubeadm.yaml", text)
        assert (done.returncode, done.stdout.strip()) == (0, "ok"), done.stderr
        assert "unknown field" not in done.stderr
    wrong = configs[0].replace("podSubnet", "podRange")
    assert name != "systemd" or validate(minor, tmp_path / "wrong.yaml", wrong).returncode
