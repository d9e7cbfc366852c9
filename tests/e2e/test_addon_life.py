"""An addon from its arrival to its removal, and NetworkPolicies where nothing enforces them."""

import json

import pytest

from lab import LabError
from lab.bastion import eventually, shape
from lab.traffic import pod

pytestmark = pytest.mark.lab
POLICY = {
    "apiVersion": "networking.k8s.io/v1",
    "kind": "NetworkPolicy",
    "metadata": {"name": "deny"},
    "spec": {"podSelector": {}},
}


def item(version, kind, name, **body):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def write_addon(op, word, *more):
    spec = {**pod("", "node1", f"echo {word}")["spec"], "restartPolicy": "Never"}
    rbac = "rbac.authorization.k8s.io"
    admin = {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    items = [
        item(f"{rbac}/v1", "ClusterRoleBinding", "tool", roleRef=admin),
        item("v1", "PersistentVolumeClaim", "data", spec=claim),
        item("v1", "ConfigMap", "theirs", data={"added": "by the addon"}),
        item("batch/v1", "Job", "setup", spec={"template": {"spec": spec}}),
        *more,
    ]
    folder = op.folder / "tool"
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
    for number, each in enumerate(items):
        (folder / f"{number}.json").write_text(json.dumps(each))


def objects(op):
    kinds = "clusterrolebindings,persistentvolumeclaims,configmaps,jobs"
    names = op.kubectl("get", kinds, "-n", "tools", "-o", "name").split()
    return {name.partition("/")[2] for name in names} & {"tool", "data", "theirs", "setup", "old"}


class TestAnAddonsLife:
    def test_a_policy_is_refused_where_nothing_enforces_it(self, shared):
        shared.boot(shape(1, 0))
        assert "nothing enforces NetworkPolicies" in shared.run("create")
        with pytest.raises(LabError, match=r"set network\.policy to enforce"):
            shared.kubectl("create", "-f", "-", input=json.dumps(POLICY))

    def test_a_folder_of_manifests_is_applied(self, shared):
        shared.kubectl("create", "namespace", "tools")
        shared.kubectl("create", "configmap", "-n", "tools", "theirs")
        write_addon(shared, "one", item("v1", "ConfigMap", "old"))
        sources = {"yaml": {"path": ["tool"]}}
        shared.spec["addons"] = [{"name": "tool", "namespace": "tools", "sources": sources}]
        shared.spec["network"]["policy"] = "ignore"
        shared.run("create", "--no-verify")
        assert objects(shared) == {"tool", "data", "theirs", "setup", "old"}

    def test_an_ignored_policy_is_accepted_and_named(self, shared):
        shared.apply(POLICY)
        assert shared.status()["unenforcedPolicies"] == ["default/deny"]

    def test_a_changed_job_runs_again_and_a_dropped_object_goes(self, shared):
        write_addon(shared, "two")
        shared.run("create", "--no-verify", "--yes")
        assert eventually(lambda: shared.kubectl("logs", "-n", "tools", "job/setup")) == "two"
        assert objects(shared) == {"tool", "data", "theirs", "setup"}

    def test_it_is_removed_after_asking_but_for_data_and_what_others_made(self, shared):
        shared.spec["addons"] = []
        said = shared.run("create", "--check", status=3)
        assert "deletes ClusterRoleBinding tool" in said
        assert "keeps PersistentVolumeClaim tools/data" in said
        assert "not confirmed" in shared.run("create", status=2)
        assert "tool" in objects(shared)
        shared.run("create", "--no-verify", "--yes")
        assert objects(shared) == {"data", "theirs"}
        assert "Nothing would change" in shared.run("create", "--check")
