"""An addon's life after its first run: changed Jobs, and what goes or stays when it leaves."""

import json
from types import SimpleNamespace

import pytest

import kubexm as k
from support import hosts_objects
from support.hosts import SHAPES, Site
from support.planning import write_cluster

VERSIONS = {
    "ClusterRoleBinding": "rbac.authorization.k8s.io/v1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Job": "batch/v1",
    "Widget": "example.com/v1",
}
PASSWORD = "bWFkZS11cC1wYXNzd29yZA=="


def item(kind, name, version="", namespace=None, annotations=None, **body):
    metadata = {"name": name, **k.given(annotations=annotations)}
    metadata.update({} if namespace is None else {"namespace": namespace})
    return k.api_object(metadata, version or VERSIONS.get(kind, "v1"), kind, **body)


def definition(*versions):
    spec = {"names": {"kind": "Widget"}, "versions": [{"name": name} for name in versions]}
    return item("CustomResourceDefinition", "widgets", spec={"group": "example.com", **spec})


MAP, OTHER_MAP = item("ConfigMap", "settings"), item("ConfigMap", "other")
CLAIM = item("PersistentVolumeClaim", "data")
WHOLE = [
    definition("v1"),
    item("Widget", "one"),
    item("ClusterRoleBinding", "admin"),
    item("Secret", "login", data={"password": PASSWORD}),
    item("PersistentVolume", "disk"),
    CLAIM,
]
HOLDING_DATA = {
    *("customresourcedefinition/widgets", "namespace/shop"),
    *("persistentvolume/disk", "persistentvolumeclaim/data in shop"),
}
HOLDING_NONE = {"widget/one in shop", "clusterrolebinding/admin", "secret/login in shop"}


class Shop(Site):
    def manifest(self, name, *items):
        (self.folder / name).write_text(json.dumps(k.api_list(items)))
        return name

    def addon(self, name, *items, namespace="shop", as_chart=False):
        sources = {"yaml": {"path": [self.manifest(f"{name}.yaml", *items)]}}
        if as_chart:
            sources = {"chart": {"path": self.manifest(f"{name}.tgz", *items)}}
        return {"name": name, "sources": sources, **k.given(namespace=namespace)}

    def having(self, *addons, command="create", status=0):
        self.edit({"addons": list(addons)})
        return self.do(command, status)

    def make(self, manager, *items):
        """Apply objects as somebody else."""
        objects = hosts_objects.objects_in(json.dumps(k.api_list(items)), "shop")
        hosts_objects.apply(self.world, objects, manager)
        self.world.events.clear()

    @property
    def objects(self):
        """Those that the bare cluster lacked."""
        return self.world.api.objects.keys() - self.bare


@pytest.fixture
def site(tmp_path):
    site = Shop.built(tmp_path, SHAPES["one, kubexm"])
    site.bare = set(site.world.api.objects)
    return site


def deleted(run):
    return [each.what for each in run.having("delete")]


# A whole addon.


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_run_that_finds_the_api_down_says_what_it_has_not_removed(site, is_whole):
    site.having(site.addon("web", MAP, OTHER_MAP))
    staying = [] if is_whole else [site.addon("web", OTHER_MAP)]
    site["a"].says["serving"] = ""
    run = site.having(*staying)
    assert "addons (web) is still in the cluster" in run.said and not deleted(run)
    del site["a"].says["serving"]
    assert site.differences() == ["no `create` for all hosts has applied the file's present addons"]
    assert "configmap/settings in shop" in deleted(site.having(*staying))
    assert site.differences() == []


def test_a_run_that_finds_the_api_down_has_applied_addons_that_lose_nothing(site):
    site["a"].says["serving"] = ""
    assert "still in the cluster" not in site.having(site.addon("web", MAP)).said
    del site["a"].says["serving"]
    assert site.differences() == []


def test_a_check_shows_what_goes_and_what_stays(site):
    site.having(site.addon("web", *WHOLE))
    run = site.having(command="create --check", status=3)
    assert not run.events
    for line in ("deletes ClusterRoleBinding admin", "deletes Secret shop/login"):
        assert line in run.said
    assert "keeps PersistentVolumeClaim shop/data, unless this run has --purge" in run.said
    assert PASSWORD not in run.said + json.dumps(run.json)


@pytest.mark.parametrize("answer", ["", "yes\n"])
def test_nothing_goes_without_consent(site, answer):
    site.having(site.addon("web", *WHOLE))
    site.answer = answer
    run = site.having(status=2)
    assert "web: Widget shop/one, ClusterRoleBinding admin, Secret shop/login\n" in run.said
    assert not run.events
    site.do("create --yes")
    assert site.objects == HOLDING_DATA


def test_a_removal_keeps_what_holds_data_and_nothing_of_kubexms_own(site):
    markers = set(site.world.api.markers)
    site.having(site.addon("web", *WHOLE))
    assert site.objects == HOLDING_DATA | HOLDING_NONE
    run = site.having()
    assert site.objects == HOLDING_DATA
    assert deleted(run)[0] == "widget/one in shop", "its controller must still run"
    assert "PersistentVolumeClaim shop/data stayed" in run.said
    assert set(site.world.api.markers) == markers
    assert not site["a"].has("/var/lib/kubexm/addons/web")
    site.do("create --check")


def test_purge_asks_about_the_rest_too_and_deletes_it(site):
    site.having(site.addon("web", *WHOLE))
    said = site.having(command="create --purge").said
    assert "PersistentVolumeClaim shop/data" in said.partition("Type demo to go on")[0]
    assert site.objects == set()


def test_a_disabled_addon_has_left(site):
    site.having(web := site.addon("web", MAP))
    assert deleted(site.having({**web, "enabled": False})) == ["configmap/settings in shop"]


@pytest.mark.parametrize("command", ["create --limit a,w", "upgrade", "remove-node x"])
def test_only_a_whole_create_removes(site, command):
    site.having(site.addon("web", MAP))
    assert deleted(site.having(command=command)) == []
    assert site.differences()


def test_an_addon_whose_file_is_missing_loses_nothing(site):
    site.having(site.addon("web", MAP))
    (site.folder / "web.yaml").unlink()
    run = site.do("create --yes", status=1)
    assert "lacks addons/web/0.yaml" in run.said and not run.events


def test_a_killed_removal_is_finished_by_the_next_run(site):
    site.having(site.addon("web", *WHOLE))
    site.edit({"addons": []})
    killed = site.copy()
    site.do("create")
    killed.kill("remove the addon web", "", at="change")
    killed.do("create", None)
    assert killed.is_killed and HOLDING_DATA < killed.objects < HOLDING_DATA | HOLDING_NONE
    killed.do("create")
    assert killed.world.state() == site.world.state()
    assert killed.world.api.markers == site.world.api.markers


def test_an_addon_that_was_applied_in_part_can_be_removed(site):
    site.having(site.addon("web", MAP, item("Widget", "of-no-kind")), status=1)
    assert deleted(site.having()) == ["configmap/settings in shop"]


def test_a_newer_inventory_is_refused(site):
    site.having(site.addon("web", MAP))
    site.world.api.markers["objects-of-web"] = json.dumps({"format": 2})
    run = site.having(status=2)
    assert "managed by a newer kubexm" in run.said and not run.events


def test_an_addon_that_an_earlier_release_applied_is_named_until_it_is_listed_once(site):
    site.having(web := site.addon("web", MAP))
    del site.world.api.markers["objects-of-web"]
    run = site.having()
    assert "web left the file under an earlier release" in run.said and not deleted(run)
    site.having(web)
    assert deleted(site.having()) == ["configmap/settings in shop"]


# Single objects.


def test_an_object_that_leaves_goes_after_its_successor_has_come(site):
    site.having(site.addon("web", MAP, CLAIM))
    seen = []
    site.world.watcher = lambda world: (
        world.events[-1].kind == "delete" and seen.append(site.objects)
    )
    site.having(site.addon("web", OTHER_MAP))
    assert seen == [
        {"namespace/shop", "configmap/other in shop", "persistentvolumeclaim/data in shop"}
    ]
    site.do("create --check")


def test_a_claim_that_leaves_alone_stays_without_a_question(site):
    site.having(site.addon("web", MAP, CLAIM))
    site.answer = ""
    run = site.having(site.addon("web", MAP))
    assert "PersistentVolumeClaim shop/data stayed" in run.said and not deleted(run)


def test_another_namespace_moves_only_what_has_one(site):
    binding = item("ClusterRoleBinding", "admin")
    site.having(site.addon("web", MAP, binding))
    run = site.having(site.addon("web", MAP, binding, namespace="mall"))
    assert deleted(run) == ["configmap/settings in shop"]
    assert set(deleted(site.having())) == {"configmap/settings in mall", "clusterrolebinding/admin"}


@pytest.mark.parametrize("served", [["v1", "v2"], ["v1"]], ids=["served", "new in this run"])
def test_an_object_that_moves_to_another_api_version_stays(site, served):
    site.having(site.addon("web", definition(*served), item("Widget", "one")))
    moved = site.addon("web", definition("v1", "v2"), item("Widget", "one", "example.com/v2"))
    assert deleted(site.having(moved)) == []


def test_an_empty_namespace_is_the_addons(site):
    site.having(site.addon("web", item("ConfigMap", "settings", namespace="")))
    site.make("kubectl-create", item("ConfigMap", "settings", namespace="default"))
    assert deleted(site.having()) == ["configmap/settings in shop"]


def test_a_manifest_that_serves_two_namespaces_is_listed_in_both(site):
    twice, once = site.manifest("twice.yaml", MAP), site.manifest("once.yaml", OTHER_MAP)
    places = {"one": twice, "two": twice, "three": once}
    sources = [{"namespace": name, "yaml": {"path": [path]}} for name, path in places.items()]
    site.having({"name": "web", "sources": sources})
    site.make("kubectl-create", item("ConfigMap", "other", namespace="two"))
    assert set(deleted(site.having())) == {
        *("configmap/settings in one", "configmap/settings in two", "configmap/other in three")
    }


# What is somebody else's.


@pytest.mark.parametrize("manager", ["kubectl-create", "helm", "kubeadm", "argocd-controller"])
def test_what_was_there_before_outlives_even_a_purge(site, manager):
    site.make(manager, item("Namespace", "shop"), MAP)
    site.having(site.addon("web", MAP, OTHER_MAP))
    assert deleted(site.having(command="create --purge")) == ["configmap/other in shop"]


@pytest.mark.parametrize("namespace", ["default", "kube-system"])
def test_a_purge_spares_the_clusters_own_namespaces(site, namespace):
    site.make("kubexm-namespaces", item("Namespace", namespace))
    site.having(site.addon("web", MAP, namespace=namespace))
    assert deleted(site.having(command="create --purge")) == ["configmap/settings"]


def test_a_renamed_addon_takes_its_objects_along(site):
    site.having(site.addon("web", *WHOLE))
    site.answer = ""
    assert deleted(site.having(site.addon("app", *WHOLE), command="create --purge")) == []
    site.having(command="create --yes")
    assert site.objects == HOLDING_DATA


def test_a_purge_spares_the_namespace_in_which_another_addon_lives(site):
    db = site.addon("db", item("PersistentVolumeClaim", "data", namespace="shop"), namespace="")
    site.having(site.addon("web", MAP), db)
    assert deleted(site.having(db, command="create --purge")) == ["configmap/settings in shop"]


def test_a_purge_spares_the_kind_that_another_addon_uses(site):
    db = site.addon("db", item("Widget", "one"))
    site.having(site.addon("web", MAP, definition("v1")), db)
    assert deleted(site.having(db, command="create --purge")) == ["configmap/settings in shop"]


# Charts.

RELEASE = "secret/sh.helm.release.v1.web.v1 in shop"


def test_a_chart_goes_by_its_release_but_for_what_helm_would_keep(site):
    kept = item("Secret", "login", annotations={"helm.sh/resource-policy": "keep"})
    site.having(site.addon("web", MAP, CLAIM, kept, as_chart=True))
    site.do("create --check")
    purged = site.copy()
    assert deleted(site.having()) == ["configmap/settings in shop", RELEASE]
    purged.having(command="create --purge")
    assert purged.objects == set()


def test_a_chart_that_becomes_manifests_loses_only_its_release(site):
    site.having(site.addon("web", MAP, as_chart=True))
    assert deleted(site.having(site.addon("web", MAP))) == [RELEASE]


def test_an_object_that_a_chart_has_adopted_stays(site):
    site.having(site.addon("web", MAP))
    owner = {hosts_objects.RELEASE_NAME: "web", hosts_objects.RELEASE_NAMESPACE: "shop"}
    site.make("kubectl-annotate", item("ConfigMap", "settings", annotations=owner))
    assert deleted(site.having(site.addon("web", MAP, as_chart=True))) == []


def test_the_secrets_that_a_removal_reads_stay_out_of_the_log(tmp_path):
    secret = item("Secret", "login", namespace="shop", data={"password": PASSWORD})
    secret["metadata"]["uid"] = "1"
    markers = {"objects-of-web": k.Inventory({k.ObjectName.of(secret): True}).text()}
    host, logged = SimpleNamespace(run=lambda *_, **__: k.Reply(0, json.dumps(secret), "")), []
    runner = k.Runner(host, k.Facts(), emit=lambda *words, **more: logged.append((words, more)))
    addons = k.Installation(k.make_model(write_cluster(tmp_path), {})).addons
    (removal,) = k.AddonObjects(addons).removals(runner, markers, False)
    assert str(removal) == "deletes Secret shop/login"
    assert "read the addons' objects" in str(logged) and PASSWORD not in str(logged)


# Jobs.


def job(name, image):
    return item("Job", name, spec={"template": {"spec": {"containers": [{"image": image}]}}})


def test_only_a_job_that_has_changed_runs_again(site):
    site.having(site.addon("web", job("migrate", "extra:1"), job("seed", "extra:1")))
    site.answer = ""
    changed = site.addon("web", job("migrate", "haproxy:3.2"), job("seed", "extra:1"))
    assert not site.having(changed, command="create --check", status=3).events
    assert deleted(site.do("create")) == ["job/migrate in shop"]
    assert "haproxy:3.2" in json.dumps(site.world.api.objects["job/migrate in shop"])


def test_a_job_that_still_runs_is_not_cut_off(site):
    site.having(site.addon("web", job("migrate", "extra:1")))
    site.world.api.objects["job/migrate in shop"]["status"] = {"active": 1}
    run = site.having(site.addon("web", job("migrate", "haproxy:3.2")), status=1)
    assert "the earlier job/migrate is still running" in run.said and not deleted(run)
