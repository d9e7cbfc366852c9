"""What holds for every key that may change, and for every command.

1. Whatever a serving daemon reads is written inside its slot.
2. After exit 0 a change has taken effect, or `status` names it.
3. A chore renders nothing from the file.
4. A second run changes nothing, and a key that is taken out leaves nothing behind.
5. `--check` names every restart and drain that the run then makes.

Each key is changed alone by `create` and `create --limit`, and with --long by every command. All
keys are changed together by every command on every shape. The last tests break the product, to
show that each invariant can fail.
"""

import dataclasses
import re

import pytest

import kubexm
from support.hosts import NEXT_VERSION, SHAPES, Site, merged
from support.hosts_keys import CHANGEABLE, FIXED, KEYS, LOCAL_FILES, NO_SETTINGS, nested

CREATE, LIMITED, RESTORE = "create", "create --limit", "restore {here}/backup.tar"
UPGRADE, NEXT_UPGRADE, REMOVE = "upgrade", "upgrade, next version", "remove-node"
COMMANDS = (CREATE, LIMITED, UPGRADE, NEXT_UPGRADE, RESTORE, REMOVE)
CHORES = (
    *("status", "backup -o {here}/chore.tar --force", "kubeconfig", "certs check", "certs renew"),
    *("etcd defrag", "secrets rotate-key", "reboot", "stop", "start", "delete"),
)
HARDENED = {"security": {"profile": "cis"}}
TOGETHER = [key for key in CHANGEABLE if not (key.is_alone or key.is_for_all)]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Give a function that makes a running cluster. All share one folder, with its bundles."""
    folder = tmp_path_factory.mktemp("site")
    for name, text in LOCAL_FILES.items():
        (folder / name).write_text(text)
    return lambda shape, base=(): Site.built(folder, merged(SHAPES[shape], dict(base)))


# The invariants.


def assert_written_in_slots(run, exempt=""):
    """A slot is a host's place in a rolling chain, in which the daemon must also restart."""
    outside = set()
    for number, event in enumerate(run.events):
        for daemon in event.readers:
            if (event.host, daemon) not in run.serving or event.host in exempt:
                continue
            if daemon.startswith(("kubexm-", "systemd-")):  # timers, routes and time serve no pod
                continue
            turns = [
                each
                for each in run.events[number:]
                if each.kind in ("start", "stop") and (each.host, each.what) == (event.host, daemon)
            ]
            is_retired = [each.kind for each in turns] == ["stop"]
            is_read_live = event.what.startswith("/etc/containerd/certs.d/")
            slot = event.job.rolling
            is_taken_up = is_read_live or (turns and turns[0].job.rolling is slot)
            if not (is_retired or (slot and is_taken_up)):
                outside.add(f"{event.job.id} writes {event.what} for {daemon} on {event.host}")
    assert not outside, f"written outside a slot: {sorted(outside)}"


def assert_in_effect_or_named(site, key):
    assert key.is_in_effect(site.world) or site.differences(), (
        f"{key.name} has not taken effect, and status names nothing"
    )


def assert_chores_ignore(site, change, chores):
    """Two copies of a cluster fare alike, though the file of one has changed."""
    edited = site.copy()
    edited.edit(change)
    for chore in chores:
        status = None if chore == "certs check" else 0  # these hosts' certificates have no dates
        site.do(chore, status)
        edited.do(chore, status)
        found = differing(site.world.state(), edited.world.state())
        assert not found, f"`{chore}` renders the file: {found}"


def assert_nothing_more(site, command):
    before, again = site.world.state(), site.do(command)
    found = differing(before, site.world.state())
    if not command.startswith("restore"):  # which stops the cluster every time
        found += [f"{e.kind} {e.host} {e.what}" for e in again.events if e.kind != "write"]
    if command.startswith("create"):
        found += [e.what for e in again.having("write") if e.job.task != "back-up-last"]
    assert not found, f"a second `{command}` changes {found}"


def assert_nothing_left(site, before, keys):
    found = differing(before, site.world.state())
    found = [name for name in found if not any(k.stays and re.search(k.stays, name) for k in keys)]
    found += [key.name for key in keys if not key.lasts and key.is_in_effect(site.world)]
    assert not found, f"left behind: {found}"


def assert_foretold(run, impact, exempt=""):
    told = {("rollout", "", name) for name in impact["rollouts"]}
    for group in impact["groups"]:
        for host in group["hosts"]:
            told.update(("start", host, name) for name in group["restarts"])
            told.update([("drain", host, "")] if group["drains"] else [])
    made = {(e.kind, e.host, e.what) for e in run.events if e.kind in ("drain", "rollout")}
    made.update(
        ("start", e.host, e.what)
        for e in run.having("start")
        if (e.host, e.what) in run.serving
        and not e.what.startswith(("kubexm-", "systemd-"))
        and e.host not in exempt
    )
    assert made <= told, f"not foretold: {sorted(made - told)}"


def differing(before, after):
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


# Running a command under them.


def prepared(site, command):
    """Get ready for a command before the file is changed, and return it as it is typed."""
    has_three = "c" in site.spec["hosts"]
    if command == RESTORE:
        site.do("backup -o {here}/backup.tar --force")
    if command == NEXT_UPGRADE:
        site.version, site.containerd = NEXT_VERSION, "2.2.0"
    if command == REMOVE and not has_three:  # x is left for the keys that tell two workers apart
        site.edit({"hosts": {"y": {"roles": "worker"}}})
        site.do("create")
    typed = {
        LIMITED: "create --limit w,b" if has_three else "create --limit w",
        NEXT_UPGRADE: "upgrade",
        REMOVE: "remove-node c" if has_three else "remove-node y",
    }
    return typed.get(command, command)


def apply(site, typed, may_refuse=False):
    """Check and then run a command, under the invariants 1, 4 and 5. False if it refuses."""
    check = site.do(f"{typed} --check", None)
    assert not check.events, "--check changes something"
    if check.status == 2 and may_refuse:
        return False
    assert check.status in (0, 3), check.said
    run = site.do(typed)
    leaving = typed[-1] if typed.startswith(REMOVE) else ""
    # A restore stops all control planes together, so none of them is serving.
    assert_written_in_slots(run, exempt="abc" if typed == RESTORE else leaving)
    assert_foretold(run, check.json["impact"], exempt=leaving)
    assert_foretold(run, run.json["impact"], exempt=leaving)
    assert_nothing_more(site, typed)
    site.edit({"hosts": {leaving: None}})
    return True


def change_alone(site, key, command):
    typed = prepared(site, command)
    assert not key.is_in_effect(site.world)
    site.edit(key.change)
    if apply(site, typed, may_refuse=key.is_for_all and command != CREATE):
        assert_in_effect_or_named(site, key)


def change_and_take_out(site, key):
    spec, before = site.spec, site.world.state()
    change_alone(site, key, CREATE)
    assert key.is_in_effect(site.world)
    assert site.differences() == []
    site.spec = merged(spec, nested({key.name: key.off})) if key.off is not None else spec
    run = site.do(CREATE)
    assert_written_in_slots(run)
    assert_foretold(run, run.json["impact"])
    assert_nothing_left(site, before, [key])


def all_of(keys):
    change = {}
    for key in keys:
        change = merged(merged(nested(key.base), change), key.change)
    return change


def shape_for(key, command):
    """Keys take the shapes in turn. Only three control planes let a limit leave one out."""
    shapes = list(SHAPES)
    if command == LIMITED:
        shapes = shapes[2:]
    elif command == CREATE and key in TOGETHER:  # it meets the larger ones with the other keys
        shapes = shapes[:2]
    return shapes[(sum(key.name.encode()) + COMMANDS.index(command)) % len(shapes)]


# The table.


def keys_of_the_file():
    def leaves(kind, prefix=""):
        schema = kubexm.Schema(kind)
        return {prefix + name for name in schema.spellings if name.lower() in schema.leaves}

    own = leaves(kubexm.Cluster) - {"hostSpecs", "pools"}
    return own | leaves(kubexm.HostSpec, "hosts.") | leaves(kubexm.Pool, "pools.")


def test_every_key_of_the_file_is_in_one_table():
    names = keys_of_the_file()
    others = [[name for name in names if re.fullmatch(each, name)] for each in NO_SETTINGS]
    assert all(others)
    listed = [*(key.name for key in CHANGEABLE), *FIXED, *(n for each in others for n in each)]
    assert sorted(listed) == sorted(names)


@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_key_is_refused_by_every_command(build, name):
    site = build("one, kubexm")
    prepared(site, RESTORE)
    site.edit(nested({name: FIXED[name]}))
    for typed in (CREATE, "create --limit w", UPGRADE, RESTORE, "remove-node x"):
        run = site.do(typed, status=2)
        assert f"spec.{name} " in run.said
        assert not run.events


# One key at a time.


@pytest.mark.parametrize("key", CHANGEABLE, ids=KEYS)
def test_create_applies_a_key_and_takes_it_out(build, key):
    change_and_take_out(build(shape_for(key, CREATE), nested(key.base)), key)


@pytest.mark.parametrize("key", CHANGEABLE, ids=KEYS)
def test_status_names_a_key_that_a_limit_leaves(build, key):
    site = build(shape_for(key, LIMITED), nested(key.base))
    site.edit(key.change)
    run = site.do(prepared(site, LIMITED), None)
    assert run.status == 0 or (key.is_for_all and run.status == 2 and not run.events), run.said
    assert_written_in_slots(run)
    assert_in_effect_or_named(site, key)


@pytest.mark.long
@pytest.mark.parametrize("command", COMMANDS[1:])
@pytest.mark.parametrize("key", CHANGEABLE, ids=KEYS)
def test_each_key_alone_with_each_command(build, key, command):
    if command == RESTORE and key.name.startswith("etcd.external"):
        pytest.skip("an external etcd is its owner's to restore")
    if command == RESTORE and "backup.recipients" in key.base:
        # No test holds the recipient's private key, so the backup is taken before that is set.
        key = dataclasses.replace(key, base={}, also=key.base)
    change_alone(build(shape_for(key, command), nested(key.base)), key, command)


@pytest.mark.parametrize("command", COMMANDS[2:])
@pytest.mark.parametrize("name", ["security.encryptSecrets", "security.kubeletServingCertificates"])
def test_a_key_for_all_hosts_is_applied_whole_or_refused(build, name, command):
    site, key = build("three, kubexm"), KEYS[name]
    typed = prepared(site, command)
    site.edit(key.change)
    if not apply(site, typed, may_refuse=command in (UPGRADE, NEXT_UPGRADE)):
        return
    assert key.is_in_effect(site.world)
    if name == "security.encryptSecrets":
        assert site.world.api.secrets_key.startswith("kubexm-")
    else:
        assert len(site.world.seen_by("/var/lib/kubelet/pki/kubelet-server-current.pem")) == len(
            site.world.api.nodes
        )


# All keys at once.


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_applies_all_keys_at_once(build, command, shape):
    is_hardened = shape in ("one, kubeadm", "three, kubexm")
    site = build(shape, HARDENED if is_hardened else {})
    typed = prepared(site, command)
    site.edit(all_of(TOGETHER))
    apply(site, typed)
    left = [key.name for key in TOGETHER if not key.is_in_effect(site.world)]
    assert bool(site.differences()) == bool(left), left
    if left:
        site.do(CREATE)
    assert [key.name for key in TOGETHER if not key.is_in_effect(site.world)] == []
    assert site.differences() == []


@pytest.mark.parametrize("shape", ["three, kubexm", "three, kubeadm"])
@pytest.mark.parametrize(
    "command", [CREATE, *(pytest.param(each, marks=pytest.mark.long) for each in COMMANDS[1:3])]
)
def test_all_keys_taken_out_at_once_leave_nothing(build, command, shape):
    site = build(shape)
    spec, before = site.spec, site.world.state()
    site.edit(all_of(TOGETHER))
    site.do(CREATE)
    site.spec = merged(spec, nested({key.name: key.off for key in TOGETHER if key.off}))
    apply(site, prepared(site, command))
    site.do(CREATE)
    assert_nothing_left(site, before, TOGETHER)


@pytest.mark.long
@pytest.mark.parametrize("shape", ["one, kubexm", "three, kubeadm"])
@pytest.mark.parametrize("command", [CREATE, NEXT_UPGRADE, RESTORE, REMOVE])
def test_a_run_that_is_killed_at_any_step_ends_alike(build, command, shape):
    """The run that resumes it is held to the invariants too."""
    start = build(shape)
    typed = prepared(start, command)
    start.edit(all_of(TOGETHER))
    whole = start.copy()
    last_hosts = {each.job.step.name: each.host for each in whole.do(typed).events if each.host}
    for step, host in last_hosts.items():
        site = start.copy()
        site.kill(step, host, at="change")
        site.do(typed, None)
        assert site.is_killed or step == list(last_hosts)[-1], step
        run = site.do(typed)
        assert_foretold(run, run.json["impact"], exempt="cy" if command == REMOVE else "")
        assert differing(whole.world.state(), site.world.state()) == [], (step, host)


@pytest.mark.parametrize("command", COMMANDS[2:])
def test_status_names_each_key_that_a_command_leaves(build, command):
    """With all keys at once, one that `status` names would hide another that it does not."""
    start = build("one, kubexm")
    typed = prepared(start, command)
    site, unnamed = start.copy(), []
    site.edit(all_of(TOGETHER))
    site.do(typed)
    left = [key for key in TOGETHER if not key.is_in_effect(site.world)]
    for key in left:
        site = start.copy()
        site.edit(all_of([key]))
        site.do(typed)
        site.edit({"hosts": {"y": None}})
        unnamed += [] if key.is_in_effect(site.world) or site.differences() else [key.name]
    assert unnamed == []


@pytest.mark.parametrize("shape", SHAPES)
def test_chores_render_nothing_from_the_file(build, shape):
    """`certs renew` is documented to take the certificates' validity from the file."""
    keys = [key for key in TOGETHER if key.name != "kubernetes.certificateValidity"]
    keys += [KEYS["controlPlaneEndpoint.internalLoadbalancer"], KEYS["network.bridge.mode"]]
    assert_chores_ignore(build(shape, HARDENED), all_of(keys), CHORES)


@pytest.mark.parametrize("shape", ["one, kubexm", "three, kubeadm"])
@pytest.mark.parametrize("chore", ["certs renew", "secrets rotate-key", "etcd defrag"])
def test_a_chore_announces_its_restarts(build, chore, shape):
    run = build(shape, HARDENED).do(chore)
    assert_written_in_slots(run)
    assert_foretold(run, run.json["impact"])


def test_a_new_containerd_alone_is_announced_as_a_drain(build):
    site = build("three, kubeadm")
    site.containerd = "2.2.0"
    apply(site, UPGRADE)
    assert all("containerd 2.2.0" in text for text in site.world.seen_by("containerd").values())


# Each invariant fails on the fault that it guards against.


def test_1_fails_if_files_go_to_every_node_before_the_rollout(build, monkeypatch):
    site, converge = build("three, kubexm"), kubexm.converge

    def write_first(c, plan, daemons, hosts, **options):
        for host in hosts:
            plan.each_host([host], *(file.step() for each in daemons(host) for file in each.files))
        return converge(c, plan, daemons, hosts, **options)

    monkeypatch.setattr(kubexm, "converge", write_first)
    with pytest.raises(AssertionError, match=r"outside a slot.*kubelet\.service"):
        change_alone(site, KEYS["kubernetes.kubeletArgs"], CREATE)


def test_1_fails_if_all_nodes_restart_at_once(build, monkeypatch):
    site = build("three, kubexm")
    monkeypatch.setattr(kubexm, "a_tenth_of", lambda hosts: kubexm.ALL_AT_ONCE)
    with pytest.raises(AssertionError, match=r"outside a slot.*config\.toml"):
        change_alone(site, KEYS["containerd.config"], CREATE)


def test_2_fails_if_status_reads_only_what_was_uploaded(build, monkeypatch):
    site = build("three, kubexm")
    monkeypatch.setattr(kubexm, "daemon_differences", lambda *_: [])
    with pytest.raises(AssertionError, match="status names nothing"):
        change_alone(site, KEYS["kubernetes.apiserverArgs"], LIMITED)


def test_2_fails_if_a_daemon_is_recorded_without_a_restart(build, monkeypatch):
    site = build("one, kubexm")
    monkeypatch.setattr(kubexm.Difference, "needs_restart", False)
    site.edit(KEYS["kubernetes.maxPods"].change)
    site.do(CREATE)
    with pytest.raises(AssertionError, match="status names nothing"):
        assert_in_effect_or_named(site, KEYS["kubernetes.maxPods"])


def test_3_fails_if_a_chore_writes_kubeadms_configuration(build, monkeypatch):
    site, modules = build("one, kubexm"), kubexm.RenewCertificates.pipeline.modules
    faulty = kubexm.Pipeline("faulty", kubexm.Module("kubeadm", kubexm.configure_kubeadm), *modules)
    monkeypatch.setattr(kubexm.RenewCertificates, "pipeline", faulty)
    with pytest.raises(AssertionError, match=r"renders the file.*kubeadm\.yaml"):
        assert_chores_ignore(site, KEYS["kubernetes.apiserverArgs"].change, ["certs renew"])


def test_4_fails_if_a_change_is_not_recorded(build, monkeypatch):
    site = build("one, kubexm")
    monkeypatch.setattr(kubexm, "record_script", lambda daemon: kubexm.NOTHING)
    with pytest.raises(AssertionError, match=r"second `create` changes.*start w kubelet"):
        change_alone(site, KEYS["kubernetes.maxPods"], CREATE)


def test_4_fails_if_a_dropped_file_goes_unnoticed(build, monkeypatch):
    site, difference_of = build("one, kubexm"), kubexm.difference_of
    monkeypatch.setattr(
        kubexm, "difference_of", lambda *all: dataclasses.replace(difference_of(*all), dropped=())
    )
    with pytest.raises(AssertionError, match=r"left behind.*docker\.io/hosts\.toml"):
        change_and_take_out(site, KEYS["registry.registryMirrors"])


def test_5_fails_if_a_restart_is_not_named(build, monkeypatch):
    site = build("one, kubexm")
    monkeypatch.setattr(kubexm.Converge, "disruptions", lambda *_: ())
    with pytest.raises(AssertionError, match=r"not foretold.*'start', 'a', 'etcd'"):
        change_alone(site, KEYS["etcd.extraArgs"], CREATE)


def test_5_fails_if_a_drain_is_not_named(build, monkeypatch):
    site, before = build("one, kubexm"), kubexm.Drain.before

    def unannounced(drain):
        steps = before(drain)
        for step in steps:
            step.disrupts = ()
        return steps

    monkeypatch.setattr(kubexm.Drain, "before", unannounced)
    site.containerd = "2.2.0"
    with pytest.raises(AssertionError, match=r"not foretold.*'drain', 'w'"):
        apply(site, UPGRADE)
