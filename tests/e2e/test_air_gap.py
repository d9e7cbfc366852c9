"""Bundles made from stand-ins for the upstream sites, and what rides along."""

import json
import subprocess
from pathlib import Path

import pytest
from scenarios import upstream_for

import kubexm
from lab import check_traffic, stock
from lab.bastion import VERSION, shape

pytestmark = [pytest.mark.lab, pytest.mark.long]
FIXTURES = Path(__file__).parents[1] / "support/fixtures"
FILES = {
    "chart/Chart.yaml": "apiVersion: v2\nname: greeter\nversion: 1.0.0\n",
    "chart/values.yaml": "greeting: {text: default, times: 1}\nimage: busybox:lab\n",
    "chart/templates/map.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: greeter}\n"
    "data: {said: '{{ .Values.greeting.text }} "
    "{{ add .Values.greeting.times 1 }}'}\n",
    "plain.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: plain}\n",
    "two.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: own}\n---\n"
    "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other, namespace: kube-system}\n"
    "data:\n  ? port\n  : !!str 80\n  text: 'one\n  two'\n",
    "chart/templates/pod.yaml": "apiVersion: v1\nkind: Pod\nmetadata: {name: greeter}\nspec:\n"
    "  containers: [{name: main, image: '{{ .Values.image }}', command: [sleep, 1h]}]\n",
    "note.txt": "from the materials\n",
    "deb/DEBIAN/control": "Package: rider\nVersion: 1\nArchitecture: all\nMaintainer: nobody\n"
    "Description: rides in the bundle\n",
    "deb/usr/share/rider": "here\n",
}


def use(op, upstream):
    del op.spec["global"]["bundle"]
    op.spec.update(upstream.settings())
    op.spec["kubernetes"]["version"] = VERSION
    op.spec["network"]["policy"] = "none"  # the lab has no kube-router to publish
    op.spec["artifacts"]["images"] = [stock.BUSYBOX_IMAGE]


@pytest.mark.long(minutes=3)
def test_a_built_bundle_carries_a_cluster_and_its_extras(op):
    op.boot(shape(1, 1))
    for host in shape(1, 1):
        op.lab.install(host, "tzdata")
    for name, text in FILES.items():
        (op.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (op.folder / name).write_text(text)
    (op.folder / "debs").mkdir()
    subprocess.run(["dpkg-deb", "-b", op.folder / "deb", op.folder / "debs/rider.deb"], check=True)
    op.spec["addons"] = [
        {
            "name": "greeter",
            "namespace": "extras",
            "sources": {
                "chart": {"path": "chart", "values": ["greeting.text=planted", "greeting.times=2"]}
            },
        },
        {"name": "plain", "sources": {"yaml": {"path": ["plain.yaml"]}}},
        {"name": "two", "namespace": "extras", "sources": {"yaml": {"path": ["two.yaml"]}}},
    ]
    op.spec["system"] = {
        "timezone": "Asia/Tokyo",
        "debs": ["rider"],
        "modules": ["overlay"],
        "sysctlParams": {"net.ipv4.ip_local_port_range": "20000 29999"},
        "preInstall": [
            {"bash": "cat note.txt >>/root/hook", "role": "worker", "materials": ["note.txt"]}
        ],
        "postInstall": ["[[ -e /etc/kubernetes/kubelet.conf ]] && echo after >>/root/hook"],
    }
    helm = stock.conda_program("kubernetes-helm", "helm")
    with upstream_for(op, stock.bundle_folder(VERSION), helm=helm) as upstream:
        use(op, upstream)
        del op.spec["artifacts"]["images"]  # the chart names the only one
        op.spec["artifacts"]["packages"] = {"amd64/debian-12": "debs"}
        op.run("bundle", "build", "-o", "bundle.tar")
    del op.spec["artifacts"], op.spec["registry"]
    subprocess.run(
        ["rm", "-r", "chart", "plain.yaml", "two.yaml", "debs", ".kubexm", "kubexm.pyz"],
        cwd=op.folder,
        check=True,
    )
    subprocess.run(["tar", "-xf", "bundle.tar", "kubexm.pyz"], cwd=op.folder, check=True)

    op.run("create")
    assert check_traffic(op.kubectl, "node1", "node2") == "hello from node1"
    assert op.get("configmap/greeter", "-n", "extras")["data"] == {"said": "planted 3"}
    assert op.get("configmap/plain") and op.get("configmap/own", "-n", "extras")
    assert op.get("configmap/other", "-nkube-system")["data"] == {"port": "80", "text": "one two"}
    assert op.lab.sh("node1", "ls /var/lib/kubexm").count("addon-") == 0
    assert op.lab.sh("node2", "cat /usr/share/rider; date +%Z").split() == ["here", "JST"]
    port_range = op.lab.sh("node2", "sysctl -n net.ipv4.ip_local_port_range")
    assert port_range.split() == ["20000", "29999"]
    assert not any("planted" in log.read_text() for log in op.work_dir.glob("runs/*"))
    op.run("create")
    assert op.changes() == {}
    assert op.lab.sh("node1", "cat /root/hook") == "after"
    assert op.lab.sh("node2", "cat /root/hook") == "from the materials\nafter"


@pytest.mark.long(minutes=2)
def test_create_fetches_for_itself_and_without_a_network_plugin_says_so(op):
    op.boot(shape(1, 1))
    op.spec["network"]["plugin"] = "none"
    with upstream_for(op, stock.bundle_folder(VERSION)) as upstream:
        use(op, upstream)
        assert "Type download" in op.run("create", status=2)
        output = op.run("create", "--yes")
    assert "become Ready once you install a network" in output
    assert "the proof leaves out pod traffic, DNS and Services" in output
    assert op.proved() == ["node1", "node2"]
    assert len(op.get("nodes")["items"]) == 2
    assert op.ready_nodes() == []

    plugins = {"calico": {"vxlanMode": "Always"}, "flannel": {"backendMode": "host-gw"}}
    for plugin, settings in plugins.items():
        op.spec["network"] = {"plugin": plugin, "kubePodsCIDR": "10.77.0.0/16", plugin: settings}
        op.spec["registry"]["privateRegistry"] = "registry.example.test/mirror"
        op.run("validate")
        stand_in = (FIXTURES / f"{plugin}.yaml").read_text(encoding="utf-8")
        model = kubexm.make_model(kubexm.load_cluster(op.folder / op.file), {})
        items = kubexm.Installation(model).network.documents(stand_in)
        op.kubectl(
            "apply",
            "--server-side",
            "--validate=strict",
            "-f-",
            input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}),
        )
        assert_holds_the_settings(op, plugin)


def assert_holds_the_settings(op, plugin):
    place = (
        ("daemonset/calico-node", "-nkube-system")
        if plugin == "calico"
        else ("daemonset/kube-flannel-ds", "-nkube-flannel")
    )
    container = op.get(*place)["spec"]["template"]["spec"]["containers"][0]
    assert container["image"].startswith("registry.example.test/mirror/")
    if plugin == "calico":
        variables = {each["name"]: each.get("value") for each in container["env"]}
        assert variables["CALICO_IPV4POOL_CIDR"] == "10.77.0.0/16"
        assert variables["CALICO_IPV4POOL_VXLAN"] == "Always"
        assert variables["CALICO_IPV4POOL_IPIP"] == "Never"
    else:
        config = op.get("configmap/kube-flannel-cfg", place[1])
        settings = json.loads(config["data"]["net-conf.json"])
        assert (settings["Network"], settings["Backend"]["Type"]) == ("10.77.0.0/16", "host-gw")
