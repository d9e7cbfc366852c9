"""Our edits to the Calico and flannel manifests, and finding the images that manifests name."""

from __future__ import annotations

import json
from pathlib import Path

import pytest
import yaml

import kubexm
from kubexm import InputError, manifest_documents, manifest_images

FIXTURES = Path(__file__).parents[1] / "support/fixtures"
PODS = "10.50.0.0/16"
# Only the places that kubexm edits.
SKETCHES = {
    "calico": """
kind: ConfigMap
metadata: {name: calico-config}
data: {calico_backend: bird, veth_mtu: "0"}
---
kind: DaemonSet
metadata: {name: calico-node}
spec:
  template:
    spec:
      initContainers: [{name: first, image: "quay.io/calico/cni:v1"}]
      containers:
      - name: calico-node
        image: quay.io/calico/node:v1
        env:
        - {name: IP, value: autodetect}
        - {name: CALICO_IPV4POOL_IPIP, value: Always}
        - {name: CALICO_IPV4POOL_VXLAN, value: Never}
        livenessProbe: {exec: {command: [probe, -felix-live, -bird-live]}}
        readinessProbe: {exec: {command: [probe, -felix-ready, -bird-ready]}}
""",
    "flannel": """
kind: ConfigMap
metadata: {name: kube-flannel-cfg}
data:
  net-conf.json: '{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}'
---
kind: DaemonSet
metadata: {name: kube-flannel-ds}
spec:
  template:
    spec:
      containers:
      - {name: kube-flannel, image: "ghcr.io/flannel-io/flannel:v1", args: [--ip-masq], env: []}
""",
}


def stand_in(plugin):
    return (FIXTURES / f"{plugin}.yaml").read_text(encoding="utf-8")


@pytest.fixture(params=[SKETCHES.get, stand_in], ids=["sketch", "stand-in"])
def text_of(request):
    return request.param


@pytest.fixture
def edit(tmp_path):
    def edited(plugin, text, registry=None, **options):
        path = tmp_path / "cluster.json"
        path.write_text(
            json.dumps(
                {
                    "metadata": {"name": "test"},
                    "spec": {
                        "hosts": [
                            {"name": "a", "address": "192.0.2.11", "roles": ["control-plane"]}
                        ],
                        "registry": registry or {},
                        "network": {"plugin": plugin, "kubePodsCIDR": PODS, plugin: options},
                    },
                }
            )
        )
        model = kubexm.make_model(kubexm.load_cluster(path), {})
        return kubexm.Installation(model).network.documents(text)

    return edited


def parts(documents):
    """The ConfigMap's data, the daemon's container and its environment."""
    kinds = {each["kind"]: each for each in documents}
    (daemon,) = kinds["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each.get("value", each.get("valueFrom")) for each in daemon["env"]}
    assert len(env) == len(daemon["env"])
    return kinds["ConfigMap"]["data"], daemon, env


def test_calico_with_ipip(edit, text_of):
    data, daemon, env = parts(edit("calico", text_of("calico"), vethMTU=1400))
    assert (data["veth_mtu"], data["calico_backend"]) == ("1400", "bird")
    assert env["CALICO_IPV4POOL_CIDR"] == PODS
    assert env["IP_AUTODETECTION_METHOD"] == "kubernetes-internal-ip"
    assert (env["CALICO_IPV4POOL_IPIP"], env["CALICO_IPV4POOL_VXLAN"]) == ("Always", "Never")
    assert "-bird-ready" in daemon["readinessProbe"]["exec"]["command"]


def test_calico_with_vxlan_runs_no_bgp(edit, text_of):
    data, daemon, env = parts(
        edit(
            "calico",
            text_of("calico"),
            vxlanMode="CrossSubnet",
            ipAutoDetectionMethod="interface=eth1",
        )
    )
    assert data["calico_backend"] == "vxlan"
    assert (env["CALICO_IPV4POOL_IPIP"], env["CALICO_IPV4POOL_VXLAN"]) == ("Never", "CrossSubnet")
    assert env["IP_AUTODETECTION_METHOD"] == "interface=eth1"
    assert daemon["livenessProbe"]["exec"]["command"][1:] == ["-felix-live"]
    assert daemon["readinessProbe"]["exec"]["command"][1:] == ["-felix-ready"]


def test_from_calico_3_33_the_probes_have_two_dashes(edit):
    text = SKETCHES["calico"].replace(", -felix", ", --felix").replace(", -bird", ", --bird")
    _, daemon, _ = parts(edit("calico", text, vxlanMode="Always"))
    assert daemon["livenessProbe"]["exec"]["command"] == ["probe", "--felix-live"]
    assert daemon["readinessProbe"]["exec"]["command"] == ["probe", "--felix-ready"]


@pytest.mark.parametrize("flag", ["-bird-live", "-bird-ready"])
def test_an_edit_of_a_probe_that_matches_nothing_fails(edit, flag):
    text = SKETCHES["calico"].replace(flag, "--check=bgp")
    assert parts(edit("calico", text))[0]["calico_backend"] == "bird"
    with pytest.raises(InputError, match=r"calico\.yaml has no probe of BIRD"):
        edit("calico", text, vxlanMode="Always")


def test_flannel_may_write_its_hosts_files_under_selinux(edit, text_of):
    (daemons,) = (d for d in edit("flannel", text_of("flannel")) if d["kind"] == "DaemonSet")
    context = daemons["spec"]["template"]["spec"]["securityContext"]
    assert context["seLinuxOptions"] == {"type": "spc_t"}


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({"backendMode": "host-gw"}, {"Type": "host-gw"}),
        ({"directRouting": True}, {"Type": "vxlan", "DirectRouting": True}),
    ],
)
def test_flannel(edit, text_of, options, backend):
    data, daemon, env = parts(edit("flannel", text_of("flannel"), **options))
    net = json.loads(data["net-conf.json"])
    assert (net["Network"], net["Backend"]) == (PODS, backend)
    assert daemon["args"][-1] == "--iface=$(KUBEXM_NODE_IP)"
    assert env["KUBEXM_NODE_IP"] == {"fieldRef": {"fieldPath": "status.hostIP"}}


@pytest.mark.parametrize("plugin", SKETCHES)
def test_every_image_moves_to_the_private_registry(edit, text_of, plugin):
    before = manifest_images(manifest_documents(text_of(plugin), plugin))
    after = manifest_images(edit(plugin, text_of(plugin), {"privateRegistry": "hub.example/k"}))
    assert before
    assert after == ["hub.example/k/" + image.partition("/")[2] for image in before]


@pytest.mark.parametrize("plugin", SKETCHES)
def test_the_rest_is_as_a_yaml_1_1_reader_has_it(edit, plugin):
    def untouched(documents):
        return [each for each in documents if each["kind"] not in ("ConfigMap", "DaemonSet")]

    text = stand_in(plugin)
    theirs = list(filter(None, yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))))
    assert manifest_documents(text, plugin) == theirs
    assert untouched(edit(plugin, text)) == untouched(theirs)


@pytest.mark.parametrize(
    ("plugin", "place"),
    [
        *(
            ("calico", place)
            for place in (
                "calico-config",
                "veth_mtu",
                "DaemonSet",
                "env",
                "CALICO_IPV4POOL_IPIP",
                "CALICO_IPV4POOL_VXLAN",
            )
        ),
        *(
            ("flannel", place)
            for place in (
                "kube-flannel-cfg",
                "net-conf.json",
                "Network",
                "Backend",
                "kube-flannel-ds",
                "args",
            )
        ),
    ],
)
def test_a_lacking_place_is_named(edit, plugin, place):
    with pytest.raises(InputError, match=f"manifests/{plugin}.yaml has no .*{place}"):
        edit(plugin, SKETCHES[plugin].replace(place, "other"))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<html>Not found</html>",
        "a: [",
        "- 1",
        SKETCHES["calico"],
        SKETCHES["flannel"].replace('{"Network', ""),
    ],
)
def test_other_text_is_refused(edit, text):
    with pytest.raises(InputError, match=r"manifests/flannel\.yaml"):
        edit("flannel", text)


def test_scalars_are_read_as_kubernetes_reads_them():
    text = "kind: A\nmode: 0644\ntext: '0644'\nzero: 0\nflag: yes\nword: 'no'\nblock: |-\n  no\n"
    assert manifest_documents(text, "a") == [yaml.safe_load(text)]


def test_images_are_found_in_pods_at_any_depth_and_nowhere_else():
    pod = {"initContainers": [{"image": "busybox"}], "containers": [{"image": "a.example/b:1"}]}
    cron_job = {"spec": {"jobTemplate": {"spec": {"template": {"spec": pod}}}}}
    assert manifest_images(
        [
            {"kind": "List", "items": [cron_job]},
            {"kind": "Pod", "spec": pod},
            {"kind": "ConfigMap", "data": {"image": "cat.png", "containers": "3"}},
        ]
    ) == ["docker.io/library/busybox:latest", "a.example/b:1"]
