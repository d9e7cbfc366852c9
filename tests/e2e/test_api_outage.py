"""The only API server goes away just when a command has need of it."""

import contextlib
import json
import signal

import pytest

from lab.bastion import eventually, shape
from lab.traffic import pod

pytestmark = [pytest.mark.lab, pytest.mark.long]
CRASH = "systemctl stop kubelet; pkill -9 -x kube-apiserver"  # its kubelet would start another
RETURN = "systemd-run --on-active=15 --timer-property=AccuracySec=1 systemctl start kubelet"
LEFT = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "left"}}


@contextlib.contextmanager
def started(op, *command):
    with op.start(*command) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, text):
    assert any(text in line for line in process.stdout), f"it never said {text!r}"


def after_reading_the_states(op, process, script):
    """The warning about the version comes between the hosts' states and the API's objects."""
    read_until(process, "end of life")
    process.send_signal(signal.SIGSTOP)
    op.lab.sh("node1", script)
    process.send_signal(signal.SIGCONT)


def assert_succeeds(op, process):
    said = process.communicate(timeout=op.patience)[0]
    assert process.returncode == 0, said


@pytest.mark.long(minutes=4)
class TestTheOnlyApiServer:
    def test_a_drain_begins_again_once_it_is_back(self, shared):
        op = shared
        op.boot(shape(1, 2))
        (op.folder / "left.json").write_text(json.dumps(LEFT))
        op.spec["addons"] = [{"name": "left", "sources": {"yaml": {"path": ["left.json"]}}}]
        op.run("create")
        slow = pod("slow", "node3", "trap '' TERM; while :; do sleep 1; done")
        slow["spec"]["terminationGracePeriodSeconds"] = 20
        op.apply(slow)
        op.kubectl("wait", "--for=condition=Ready", "pod/slow")

        with started(op, "remove-node", "node3", "--yes") as process:
            eventually(lambda: op.get("pod/slow")["metadata"].get("deletionTimestamp"))
            op.lab.sh("node1", f"{CRASH}; {RETURN}")
            assert_succeeds(op, process)
        del op.spec["hosts"][2]
        assert [node["metadata"]["name"] for node in op.get("nodes")["items"]] == ["node1", "node2"]

    def test_a_run_that_found_it_ready_waits_for_it(self, shared):
        with started(shared, "create") as process:
            after_reading_the_states(shared, process, f"{CRASH}; {RETURN}")
            read_until(process, "Waiting up to")
            assert_succeeds(shared, process)

    def test_a_run_that_finds_it_down_repairs_it_and_names_the_addon_that_is_left(self, shared):
        op = shared
        op.spec["addons"] = []
        with started(op, "create", "--yes") as process:
            manifest = "/etc/kubernetes/manifests/kube-apiserver.yaml"
            after_reading_the_states(op, process, f"rm {manifest}; {CRASH}; {RETURN}")
            read_until(process, "Waiting up to")
        assert "addons (left) is still in the cluster" in op.run("create", "--yes")
        [difference] = op.run_json("status", status=None)["differences"]
        assert difference.endswith("addons")
        op.run("create", "--yes")
        assert op.kubectl("get", "configmap/left", "--ignore-not-found") == ""
        assert op.status()["differences"] == []
