"""Drains ask first, `stop` ends pods as a kubelet would, and a hook stops at a failing line."""

import json

import pytest

import kubexm as k
from support.history import write_bundle
from support.operating import Site, in_folder, put

SCRATCH = [{"name": "cache", "emptyDir": {}}]


def pod(name, owner="ReplicaSet", volumes=(), node="w", phase="Running", **spec):
    owners = [{"kind": owner, "controller": True}] if owner else []
    return {
        "metadata": {"name": name, "namespace": "shop", "uid": name, "ownerReferences": owners},
        "spec": {"nodeName": node, "volumes": volumes, "containers": [{"name": "main"}], **spec},
        "status": {"phase": phase},
    }


HARMLESS = [
    pod("web"),
    pod("agent", "DaemonSet", SCRATCH),
    pod("static", "Node", SCRATCH),
    pod("done", "", SCRATCH, phase="Succeeded"),
]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def leave(site):
    """Return what the last command's drains may destroy."""
    drains = site.sent(" drain ")
    assert drains
    return {flag for _, script in drains for flag in k.DESTRUCTIVE_DRAIN if flag in script}


@pytest.mark.parametrize("command", ["reboot", "stop --limit w", "remove-node w", "upgrade"])
def test_losses_are_listed_before_anything_changes(site, command):
    if command == "upgrade":
        command += f" --bundle {write_bundle(k, site.folder / 'newer', 'v1.34.4')}"
    site.pods = [*HARMLESS, pod("db", volumes=SCRATCH), pod("bare", "")]
    said = site.refused(command)
    assert (
        "Draining deletes 2 pods with a loss:\n"
        "  shop/db on w loses its emptyDir data (cache)\n"
        "  shop/bare on w has no controller, and will not come back\n"
    ) in said
    site.refused(command, typed="yes\n")
    site.do(command, typed="w\n" if command.startswith("remove-node") else "demo\n")
    assert leave(site) == set(k.DESTRUCTIVE_DRAIN)


def test_only_a_host_that_answers_is_promised_a_cleaning(site):
    assert "erases what kubexm put on it" in site.refused("remove-node w")
    site.down.add("w")
    assert "and leaves its disk alone" in site.refused("remove-node w")


def test_yes_consents_and_still_lists_them(site):
    site.pods = [pod("db", volumes=SCRATCH), pod("elsewhere", "", node="x")]
    said = site.do("reboot --limit w --yes")
    assert "shop/db on w" in said and "elsewhere" not in said
    assert leave(site) == set(k.DESTRUCTIVE_DRAIN)


def test_force_drain_consents_to_no_loss_of_data(site):
    command = f"upgrade --bundle {site.bundle} --force-drain"
    site.pods = [pod("bare", "")]
    site.do(command)
    assert leave(site) == {"--force"}
    site.pods = [pod("bare", "", SCRATCH)]
    assert "shop/bare on w loses its emptyDir data" in site.refused(command)


@pytest.mark.parametrize("answer", [json.dumps({"items": HARMLESS}), k.Reply(1, "", "refused")])
def test_a_pod_that_was_not_listed_is_never_destroyed(site, answer):
    """It may come after the question, or the API server may have been away."""
    site.replies["get pods -A"] = answer
    assert "Draining" not in site.do(f"upgrade --bundle {site.bundle}")
    assert leave(site) == set()


def evictable(name, value="true", **more):
    found = pod(name, volumes=SCRATCH, **more)
    found["metadata"]["annotations"] = {"cluster-autoscaler.kubernetes.io/safe-to-evict": value}
    return found


def test_scratch_that_is_safe_to_evict_goes_without_a_question(site):
    site.pods = [evictable("metrics")]
    assert "Draining" not in site.do(f"upgrade --bundle {site.bundle}")
    assert leave(site) == {"--delete-emptydir-data"}


def test_safe_to_evict_excuses_nothing_else(site):
    site.pods = [evictable("db", "false"), evictable("bare", owner="")]
    assert (
        "  shop/db on w loses its emptyDir data (cache)\n"
        "  shop/bare on w has no controller, and will not come back\n"
    ) in site.refused(f"upgrade --bundle {site.bundle}")


def test_safe_scratch_gives_no_leave_for_a_pod_that_came_after_the_question(site):
    site.pods = [evictable("metrics")]
    on_the_node = json.dumps({"items": [*site.pods, pod("db", volumes=SCRATCH)]})
    site.replies["get pods -A --field-selector"] = on_the_node
    assert "Draining" not in site.do(f"upgrade --bundle {site.bundle}")
    assert leave(site) == set()


def test_reboot_asks_even_with_nothing_to_lose(site):
    assert "This reboots a, w, x, in turn." in site.refused("reboot")
    site.do("reboot", typed="demo\n")
    assert leave(site) == set()


# Stopping. A container here is its folder, which a signal removes unless it is "deaf".

TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
CTR = f"""\
shift 3
case $1 in
  exec) shift 3; echo "exec $*" >>"$ROOT/log"; shift; "$@" ;;
  kill) echo "$3 $4" >>"$ROOT/log"
        [ "$3 $4" = "TERM deaf" ] || rm -r "$ROOT{TASKS}/$4" ;;
esac"""


def stop(site, pods, command="stop --yes"):
    """Run what w is sent. Return what befell its containers, and what the script said."""
    site.pods, root = pods, site.folder
    for each in pods:
        for container in [*each["spec"]["containers"], *each["spec"].get("initContainers", ())]:
            notes = {
                "container-type": "container",
                "container-name": container["name"],
                "sandbox-name": each["metadata"]["name"],
                "sandbox-uid": each["metadata"]["uid"],
            }
            spec = {f"io.kubernetes.cri.{key}": value for key, value in notes.items()}
            put(root, f"{TASKS}/{container['name']}/config.json", json.dumps(spec, separators=",:"))
    site.do(command)
    script = next(script for host, script in site.sent("end_task") if host == "w")
    done = in_folder(root, script, paths=["/run/containerd"], ctr=CTR, systemctl=":")
    assert done.returncode == 0, done.stderr
    return (root / "log").read_text().splitlines(), done.stdout.splitlines()


def with_hook(name, *command):
    return {"name": name, "lifecycle": {"preStop": {"exec": {"command": command}}}}


def test_the_hook_runs_before_the_signal_and_sidecars_end_last(site):
    sidecars = [{"name": name, "restartPolicy": "Always"} for name in ("first", "second")]
    db = pod("db", containers=[with_hook("main", "echo", "it's $HOME")], initContainers=sidecars)
    log = ["exec main echo it's $HOME", "TERM main", "TERM second", "TERM first"]
    assert stop(site, [db]) == (log, [])


def test_a_hook_that_fails_is_named_and_holds_nothing_up(site):
    db = pod("db", containers=[with_hook("main", "false")])
    assert stop(site, [db]) == (["exec main false", "TERM main"], ["the preStop hook of db failed"])


def test_a_container_is_killed_after_its_own_pods_grace(site):
    db = pod("db", containers=[{"name": "deaf"}], terminationGracePeriodSeconds=1)
    killed = "db did not end within its grace period, and was killed"
    assert stop(site, [db]) == (["TERM deaf", "KILL deaf"], [killed])


@pytest.mark.parametrize(("flag", "seconds"), [("", 900), ("--grace 5", 5)])
def test_a_long_grace_period_is_cut_short_only_by_the_flag(site, flag, seconds):
    site.pods = [pod("db", terminationGracePeriodSeconds=900)]
    site.do(f"stop --yes {flag}")
    assert site.sent(f"uid=db last=$(($(date +%s) + {seconds}))")


def test_the_other_kinds_of_hook():
    def words(hook):
        container = {"lifecycle": {"preStop": hook}, "ports": [{"name": "w", "containerPort": 80}]}
        return k.pre_stop_words({"status": {"podIP": "10.244.1.2"}}, container)

    assert words({"sleep": {"seconds": 7}}) == ["pause", "7"]
    request = "GET /quit HTTP/1.0\r\nHost: 10.244.1.2:80\r\n\r\n"
    wanted = ["request", "HTTP", "10.244.1.2", "80", request]
    assert words({"httpGet": {"port": "w", "path": "/quit"}}) == wanted


def test_a_hook_of_the_file_stops_at_a_failing_line(tmp_path):
    script = k.sh(k._RUN_HOOK, folder=str(tmp_path / "hook"), text="echo one\nfalse\necho two")
    done = in_folder(tmp_path, script)
    assert (done.returncode, done.stdout) == (1, "one\n")
