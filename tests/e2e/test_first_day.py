"""examples/first-app, with upstream's own programs for storage, Ingress, metrics and policy."""

import re
from pathlib import Path

import pytest
from scenarios import shorten_shutdowns

import kubexm
from lab import programs, stock
from lab.bastion import PLANE, VERSION, WORKER, eventually
from lab.traffic import pod

pytestmark = [pytest.mark.lab, pytest.mark.long(minutes=7)]
EXAMPLE = Path(__file__).parents[2] / "examples/first-app"
FILES = [
    *programs.binaries("helm"),
    *programs.images("kube-router", "local-path-provisioner", "helper-busybox", "metrics-server"),
    *programs.images("metallb-controller", "metallb-speaker", "traefik"),
    *(f"addons/{name}/0.yaml" for name in ("local-path", "metrics-server", "metallb")),
    "addons/traefik/chart.tgz",
]
HOSTS = {"node1": (*PLANE, *WORKER), "node2": WORKER}


def page(op):
    """Fetch the application's page from the bastion, through the Ingress."""
    curl = ["curl", "--noproxy", "*", "-fsm", "3", "-H", "Host: notes.example", "192.0.2.240"]
    return eventually(lambda: op.lab.run(*curl).stdout, 180)


def strangers_that_get_in(op):
    script = "timeout 4 wget -qO- http://notes.notes.svc.cluster.local. 2>&1 || :"
    said = {h: op.kubectl("exec", f"stranger-{h}", "--", "sh", "-c", script) for h in HOSTS}
    assert all("first started" in text or "refused" in text for text in said.values()), said
    return [host for host, text in said.items() if "first started" in text]


class TestTheFirstApplication:
    def test_create_carries_on_after_it_is_killed_among_the_addons(self, shared):
        for name, version in (("old", "1.33.4"), ("new", VERSION)):
            programs.lay_over(stock.bundle_folder(version), shared.folder / name, *FILES)
        shared.boot(HOSTS, shared.folder / "old")
        shorten_shutdowns(shared, HOSTS)
        [example] = kubexm.parse_yaml((EXAMPLE / "cluster.yaml").read_text())
        shared.spec.update(addons=example["spec"]["addons"], security={})
        shared.kill_at(["create"], "upload the addon metallb", 3)
        shared.run("create")
        assert shared.proved() == list(HOSTS)
        assert "Nothing would change" in shared.run("create", "--check")

    def test_it_is_reached_through_its_ingress(self, shared):
        shared.kubectl("apply", "-f", str(EXAMPLE / "app.yaml"))
        shared.page = page(shared)
        assert shared.page.startswith("first started on")
        status = shared.get("-n", "notes", "ingress/notes")["status"]
        assert status["loadBalancer"]["ingress"][0]["ip"] == "192.0.2.240"

    def test_nodes_have_metrics(self, shared):
        table = eventually(lambda: shared.kubectl("top", "nodes", "--no-headers"))
        assert [line.split()[0] for line in table.splitlines() if "%" in line] == list(HOSTS)

    @pytest.mark.parametrize("mode", ["routed", "vxlan"])
    def test_its_policy_blocks_another_namespace(self, shared, mode):
        shared.spec["network"]["bridge"] = {"mode": mode}
        shared.run("create")
        shared.apply(*(pod(f"stranger-{host}", host, "exec sleep 9999") for host in HOSTS))
        shared.kubectl("wait", "--for=condition=Ready", "pods", "--all")
        assert strangers_that_get_in(shared) == []
        assert page(shared) == shared.page

    def test_enforcement_is_turned_off_and_on(self, shared):
        shared.spec["network"]["policy"] = "ignore"
        shared.run("create")
        assert strangers_that_get_in(shared) == list(HOSTS)
        assert shared.status()["unenforcedPolicies"] == ["notes/only-from-the-ingress"]
        shared.spec["network"]["policy"] = "enforce"
        assert "notes/only-from-the-ingress: all ingress" in shared.run(
            "create", "--check", status=3
        )
        shared.run("create")
        assert strangers_that_get_in(shared) == []
        shared.kubectl("delete", "pods", "--all")

    def test_its_volume_outlasts_a_reboot_and_an_upgrade(self, shared):
        node = shared.get("-n", "notes", "pod/notes-0")["spec"]["nodeName"]
        shared.run("reboot", "--limit", node, "--yes")
        assert page(shared) == shared.page
        shared.spec["global"]["bundle"] = str(shared.folder / "new")
        shared.run("upgrade")  # with no --yes, since no addon has data in an emptyDir
        assert page(shared) == shared.page

    def test_a_release_that_was_cut_off_is_installed_again(self, shared):
        selector = ["-n", "traefik", "-l", "owner=helm"]
        shared.kubectl("delete", "secrets", *selector)
        helm = "helm install traefik /var/lib/kubexm/addons/traefik/chart.tgz -n traefik"
        shared.lab.sh("node1", f"timeout -s KILL 10 {helm} --wait --set image.tag=v3.7.0 || :")
        assert "pending-install" in shared.kubectl("get", "secrets", *selector, "--show-labels")
        shared.spec["addons"][-1]["replicas"] = 2
        shared.run("create")
        assert "status=deployed" in shared.kubectl("get", "secrets", *selector, "--show-labels")

    def test_the_addons_leave_and_the_data_stays(self, shared):
        shared.spec["addons"] = []
        shared.run("create", "--yes")
        kinds = "deployments,daemonsets,clusterrolebindings,services,secrets"
        left = shared.kubectl("get", kinds, "-A", "-o", "name").split()
        assert [
            name for name in left if re.search("traefik|metrics|local-path|metallb", name)
        ] == []
        assert shared.get("crd/ipaddresspools.metallb.io")
        kept = shared.kubectl("exec", "-n", "notes", "notes-0", "--", "cat", "/data/index.html")
        assert kept == shared.page.strip()
        assert "Nothing would change" in shared.run("create", "--check")
