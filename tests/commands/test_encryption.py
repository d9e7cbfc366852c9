"""Encrypted Secrets: the keys' files, and the real steps against make-believe API servers."""

import base64
import contextlib
import itertools
import json
import random
import re
import tarfile
from dataclasses import dataclass, field, replace
from functools import lru_cache

import pytest
import test_backup
import yaml

import kubexm as k
from kubexm import IDENTITY, KeyChange, KeyUse
from support.fleet import Fleet
from support.history import write_bundle
from support.planning import prepare, running, write_cluster

KEYS = k.with_new_key(k.with_new_key({}))
OLD, NEW = sorted(KEYS)
FLAG = "encryption-provider-config=/etc/kubernetes/encryption/config.yaml"
UNSAID = {"profile": "none"}  # the profile would turn it on
ON, OFF = {**UNSAID, "encryptSecrets": True}, {**UNSAID, "encryptSecrets": False}


def revealed(keys):
    return {name: key.reveal() for name, key in keys.items()}


@lru_cache(maxsize=None)
def providers(config):
    """As an API server reads them: (name, key), of which the first writes."""
    [resources] = yaml.load(config, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["resources"]
    assert resources["resources"] == ["secrets"]
    plain = {"keys": [{"name": IDENTITY, "secret": ""}]}
    boxes = [each.get("secretbox", plain) for each in resources["providers"]]
    return tuple((key["name"], key["secret"]) for box in boxes for key in box["keys"])


@pytest.mark.parametrize(
    "order", [[IDENTITY], [NEW, IDENTITY], *map(list, itertools.permutations([OLD, NEW, IDENTITY]))]
)
def test_a_configuration_gives_back_its_order_and_its_keys(order):
    config, keys = k.encryption_config(order, KEYS), revealed(KEYS)
    assert providers(config) == tuple((name, keys.get(name, "")) for name in order)
    assert k.key_order(config) == order
    assert revealed(k.keys_in(config)) == {name: keys[name] for name in order if name in keys}


def test_a_keyring_that_is_cut_short_gives_only_its_whole_keys():
    text = k.keyring_text(KEYS)
    assert revealed(k.keys_in(text)) == revealed(KEYS)
    cut = text[: text.index(KEYS[NEW].reveal()) + 40]
    assert revealed(k.keys_in(cut)) == {OLD: KEYS[OLD].reveal()}
    with pytest.raises(k.InputError, match="newer kubexm"):
        k.keys_in(text.replace('"format": 1', '"format": 2'))


def test_the_newest_key_sorts_last():
    keys = {}
    for _ in range(12):
        keys = k.with_new_key(keys)
    assert list(keys) == sorted(keys) and len(set(revealed(keys).values())) == 12


def settled(key):
    order = k.unique([key, IDENTITY])
    return KeyUse(order, order, key)


@pytest.mark.parametrize(
    ("target", "uses", "is_empty", "phases"),
    [
        (NEW, {}, True, "new plain | new plain | new plain"),
        (NEW, {}, False, "new old plain | new old plain | new plain"),  # a restore
        (OLD, {"a": KeyUse()}, False, "plain new old | old new plain | old plain"),
        (NEW, {"a": settled(NEW)}, False, "new plain | new plain | new plain"),
        (NEW, {"a": settled(OLD)}, False, "old new plain | new old plain | new plain"),
        (NEW, {"b": settled(OLD)}, False, "old new plain | new old plain | new plain"),  # a joins
    ],
    ids=itertools.count(),
)
def test_the_phases_of_a_change(target, uses, is_empty, phases):
    change, host = KeyChange.towards(target, KEYS, uses, is_empty), k.Host("a")
    words = {OLD: "old", NEW: "new", IDENTITY: "plain"}
    orders = [phase(host) for phase in (change.reading, change.writing, change.final)]
    assert " | ".join(" ".join(map(words.get, order)) for order in orders) == phases


def test_secrets_count_as_rewritten_only_if_every_host_says_so():
    uses = {"a": settled(NEW), "b": replace(settled(NEW), rewritten_with="")}
    assert not KeyChange.towards(NEW, KEYS, uses, False).is_rewritten
    assert KeyChange.towards(NEW, KEYS, {**uses, "b": settled(NEW)}, False).is_rewritten


# Records, backups and refusals.


def states_of(cluster, secrets, flags=(FLAG,), **fields):
    return {
        name: replace(s, record=replace(s.record, secrets=secrets), path_flags=flags, **fields)
        for name, s in running(cluster).items()
    }


@pytest.mark.parametrize(
    ("security", "before", "after"),
    [
        (UNSAID, "", ""),
        (OFF, "", ""),
        (ON, "", "encrypted"),
        (OFF, "encrypted", "plain"),
        (UNSAID, "plain", "plain"),
    ],
)
def test_a_record_speaks_of_secrets_only_once_they_were_encrypted(
    tmp_path, security, before, after
):
    cluster = write_cluster(tmp_path, security=security)
    install = prepare("create", cluster, states_of(cluster, before, [FLAG] if before else []))
    record = install.record_of(cluster.hosts[0]).to_json()
    assert (record["format"], record.get("secrets", "")) == (3, after)
    assert k.HostRecord.from_json(record).secrets == after
    assert bool(install.find(k.Encryption)) == bool(after)


@pytest.mark.parametrize("security", [UNSAID, ON], ids=["plain", "encrypted"])
def test_a_backup_has_keys_only_if_secrets_are_encrypted(tmp_path, monkeypatch, security):
    monkeypatch.chdir(tmp_path)
    spec = {"global": {"skipPreflight": True}, "security": security}
    cluster = write_cluster(tmp_path, {"a": "master"}, **spec)
    fleet = Fleet(k, cluster, "v1.34.3")
    assert fleet.run("create", "--bundle", write_bundle(k, tmp_path / "b", "v1.34.3")) == 0
    keyring = fleet.disks["a"].get(k.KEYRING, "")
    assert bool(k.keys_in(keyring)) == (security is ON)
    assert fleet.run("backup", "-o", "backup.tar") == 0
    with tarfile.open("backup.tar") as tar:
        assert json.load(tar.extractfile("backup.json"))["format"] == 2
    backup = k.Backup.open(tmp_path / "backup.tar")
    assert (backup.keyring, backup.record.secrets) == (keyring, "encrypted" if keyring else "")


@pytest.mark.parametrize("holder", ["backup", "hosts", "nobody"])
def test_a_snapshot_is_restored_only_if_its_keys_are_somewhere(tmp_path, monkeypatch, holder):
    """The key's name lies across two chunks."""
    cluster = write_cluster(tmp_path, security=ON)
    states = states_of(cluster, "encrypted", key_names=[NEW if holder == "hosts" else OLD])
    body = bytes(k.CHUNK - 30) + f"k8s:enc:secretbox:v1:{NEW}:".encode()
    keyring = k.keyring_text(KEYS if holder == "backup" else {OLD: KEYS[OLD]})
    monkeypatch.setitem(test_backup.FILES, "snapshot.db", test_backup.snapshot(body))
    monkeypatch.setitem(test_backup.FILES, k.KEYRING[1:], keyring.encode())
    path = tmp_path / "backup.tar"
    path.write_bytes(test_backup.archive(format=2, cluster=states["a"].record.to_json()))
    backup, refusal = k.Backup.open(path), pytest.raises(k.InputError, match=f"in the key {NEW}")
    assert backup.keys_in_use() == {NEW}
    with refusal if holder == "nobody" else contextlib.nullcontext():
        prepare("restore", cluster, states, backup=backup, archive=path)


OWN = {"apiserverArgs": {"encryption-provider-config": "/etc/kubernetes/pki/own.yaml"}}
OWN_FLAG = "encryption-provider-config=/etc/kubernetes/pki/own.yaml"


@pytest.mark.parametrize(
    ("command", "spec", "secrets", "fields", "said"),
    [
        ("create", {"security": UNSAID}, "encrypted", {}, "the file no longer says so"),
        ("create", {"security": ON, "kubernetes": OWN}, "", {"flags": []}, "the site's own"),
        ("create", {"security": ON}, "", {"flags": [OWN_FLAG]}, "the site's own"),
        ("upgrade", {"security": ON}, "", {"flags": []}, "run `create` first"),
        ("upgrade", {"security": OFF}, "encrypted", {}, "run `create` first"),
        ("upgrade", {"security": ON}, "encrypted", {"is_changing_keys": True}, "`create` first"),
        ("secrets rotate-key", {"security": UNSAID}, "", {"flags": []}, "asks for no encryption"),
        ("secrets rotate-key", {"security": OFF}, "encrypted", {}, "asks for no encryption"),
        ("secrets rotate-key", {"security": ON}, "", {"flags": []}, "does not encrypt yet"),
    ],
)
def test_refusals(tmp_path, command, spec, secrets, fields, said):
    cluster = write_cluster(tmp_path, **spec)
    with pytest.raises(k.InputError, match=said):
        prepare(command, cluster, states_of(cluster, secrets, **fields))


def test_a_key_is_not_rotated_while_a_control_plane_is_away(tmp_path):
    cluster = write_cluster(tmp_path, security=ON)
    states = states_of(cluster, "encrypted")
    assert prepare("secrets rotate-key", cluster, states, down="w").changes.rotates_key
    with pytest.raises(k.InitializationError):
        prepare("secrets rotate-key", cluster, states, down="c")


# The steps.

PLAIN_TEXT = ((IDENTITY, ""),)
PIPELINE = k.Pipeline("keys", k.Module("keys", k.place_keys, k.change_keys))


class Killed(BaseException):
    pass


@dataclass
class Plane:
    """A control plane, and the Runner that acts on it."""

    world: "World"
    files: dict = field(default_factory=dict)
    live: tuple = PLAIN_TEXT  # the running API server's providers; none before it joins
    has_flag: bool = False

    def next_providers(self):
        return providers(self.files[k.ENCRYPTION_CONFIG]) if self.has_flag else self.live

    def start(self):
        self.live = self.next_providers()

    def read(self, path):
        return self.files.get(path)

    def holds(self, path, content, mode=0o644):
        return self.files.get(path) == content

    def write(self, path, content, mode=0o644):
        assert mode == 0o600 or not k.keys_in(content)
        if self.holds(path, content):
            return False
        self.world.tick()
        self.files[path] = content
        return True

    def record_loaded(self, script):
        self.write(k.LOADED_KEYS, re.search(r"echo (.*) >\S+/loaded-keys", script)[1])

    def run(self, script):
        if script.startswith("rm -f"):
            for path in script.partition(";")[0].split()[2:]:
                self.world.tick()
                self.files.pop(path, None)
        elif f"cat {k.LOADED_KEYS}" in script:
            return self.files.get(k.LOADED_KEYS, "") if self.has_flag else ""
        elif "NRestarts" in script:  # the watch for crashes
            return "NRestarts=0"
        elif "grep -vcF" in script:
            return str(sum(not is_counted_in(script, name) for name, _ in self.world.stored))
        elif not (self.has_flag and self.live):
            self.record_loaded(script)
        return ""

    def start_job(self, name, script, _):
        self.world.tick()
        if name == "restart-the-api-server":
            self.start()
            self.record_loaded(script)
        elif name == "rewrite-every-secret":
            for number in range(len(self.world.stored)):
                self.world.store(number)
                self.world.tick()
        else:
            assert name == "defragment-the-member"

    def job_result(self, _):
        return k.Reply(0, "", "")

    def job_log(self, _):
        return ""


def is_counted_in(script, key):
    start = b"k8s\0\n" if key == IDENTITY else f"k8s:enc:secretbox:v1:{key}:data".encode()
    wanted = re.search(r"""-e '"value":"([^']+)'""", script)[1]
    return base64.b64encode(start).decode().startswith(wanted)


class World:
    """Between any two changes a server may restart, a client may write, and the run may break."""

    def __init__(self, clusters, seed=0):
        self.clusters, self.random = clusters, random.Random(seed)
        self.planes = {host.name: Plane(self) for host in clusters["on"].hosts}
        self.stored, self.recorded = list(PLAIN_TEXT * 4), ""
        self.ticks, self.faults = 0, {}

    def serving(self):
        return [plane for plane in self.planes.values() if plane.live]

    def store(self, number):
        self.stored[number] = self.random.choice(self.serving()).live[0]

    def check(self):
        for plane in self.serving():
            others = [each.next_providers()[0] for each in self.serving() if each is not plane]
            needed = {*self.stored, *others, *(each.live[0] for each in self.serving())}
            assert needed <= set(plane.live) and needed <= set(plane.next_providers())

    def tick(self):
        self.check()
        if self.random.random() < 0.1:
            self.random.choice(self.serving()).start()
        self.store(0)
        self.ticks += 1
        if self.ticks in self.faults:
            raise self.faults[self.ticks]("broken")

    def states(self, cluster):
        states = states_of(cluster, self.recorded)
        for name, plane in self.planes.items():
            state = replace(states[name], path_flags=[FLAG] if plane.has_flag else [])
            states[name] = state if plane.live else k.HostState()
        return states

    def apply_settings(self, plane):
        """What `create` does between the two Tasks. Without the file it would be taken back."""
        if not plane.has_flag and k.ENCRYPTION_CONFIG in plane.files:
            self.tick()
            plane.has_flag = True
            plane.start()

    def run(self, intent, faults=None):
        """The errors. Steps go on after one, as they may with global.ignoreErr."""
        cluster, self.ticks, self.faults = self.clusters[intent], 0, faults or {}
        command = "secrets rotate-key" if intent == "rotate" else "create"
        install = prepare(command, cluster, self.states(cluster))
        self.recorded, self.errors, cache = install.model.secrets, [], k.Cache()
        runtime = cluster.runtime_builder().offline().with_config(install)

        def take(step, host):
            c = k.StepContext(
                *(install, host, cluster.work_dir, lambda each: self.planes[each.name]),
                *(lambda _: cache, lambda *_, **__: None, None),
            )
            with self.noting_errors():
                step.precheck(c) or step.run(c)

        nodes = PIPELINE.plan(runtime.task_context()).validate()
        for _, group in itertools.groupby(nodes, lambda node: node.rolling or node.id):
            chain = [node for node in group if node.step.changes]
            if chain[0].step.step_id == "back-up-the-key":
                for plane in self.planes.values():
                    with self.noting_errors():
                        self.apply_settings(plane)
            for host in self.random.sample(list(chain[0].hosts), len(chain[0].hosts)):
                for node in chain:
                    take(node.step, host)
        self.check()
        return self.errors

    @contextlib.contextmanager
    def noting_errors(self):
        try:
            yield
        except k.KubexmError as error:
            self.errors.append(str(error))

    def only_key(self):
        """That which all Secrets are in, if no server or file has another."""
        [key] = set(self.stored)
        for plane in self.planes.values():
            assert plane.live == plane.next_providers() == tuple(k.unique([key, *PLAIN_TEXT]))
        return key[0]


@pytest.fixture
def make_world(tmp_path, monkeypatch):
    for name in ("compact_history", "back_up_here"):
        monkeypatch.setattr(k, name, lambda *_: None)
    monkeypatch.setattr(k.Etcd, "require_quorum_without", lambda *_: None)
    monkeypatch.setattr(k.Etcd, "health_step", lambda _: None)
    monkeypatch.setattr(k.KubernetesApi, "snapshot", lambda *_: k.ApiSnapshot({}))

    def make_world(size, seed=0):
        roles = dict.fromkeys("abc"[:size], "master")
        spec = {"preflight": {"skip": ["redundancy"]}}
        on, off = (write_cluster(tmp_path, roles, security=each, **spec) for each in (ON, OFF))
        return World({"on": on, "rotate": on, "off": off}, seed)

    return make_world


@pytest.mark.parametrize("size", [1, 2, 3])
def test_on_rotate_and_off_each_leave_one_key_and_the_keyring_keeps_all(make_world, size):
    world, keys = make_world(size), []
    for intent in ("on", "rotate", "rotate", "off", "on"):
        assert world.run(intent) == []
        keys.append(world.only_key())
        assert world.run("off" if intent == "off" else "on") == [] and world.ticks == 0
    assert [key[:11] for key in keys[:4]] == ["kubexm-0001", "kubexm-0002", "kubexm-0003", IDENTITY]
    for plane in world.planes.values():
        assert set(k.keys_in(plane.files[k.KEYRING])) == set(keys) - {IDENTITY}


# 324 turns it off before any key exists; 970 leaves one host with a stale mark of a rewriting.
@pytest.mark.parametrize("seed", [*range(60), 324, 970])
def test_every_server_reads_every_secret_however_runs_are_broken_off(make_world, seed):
    size = seed % 3 + 1
    world = make_world(size, seed)
    draw = world.random
    for intent in ["on", *draw.choices(["on", "rotate", "rotate", "off"], k=6)]:
        if intent == "on" and len(world.serving()) > 1 and draw.random() < 0.3:
            world.planes[draw.choice(list(world.planes))] = Plane(world, live=())
        points = draw.sample(range(1, 25 * size), 2)
        with contextlib.suppress(Killed, k.InputError):
            world.run(intent, {point: draw.choice([Killed, k.KubexmError]) for point in points})
        world.check()
    intent = draw.choice(["on", "off"])
    assert world.run(intent) == []
    newest = max(k.keys_in(world.planes["a"].files[k.KEYRING]), default="")
    assert world.only_key() == (newest if intent == "on" else IDENTITY)


def test_a_rotation_that_was_killed_is_finished_with_the_same_key(make_world):
    for point in range(2, 34, 3):
        world = make_world(2)
        world.run("on")
        with pytest.raises(Killed):
            world.run("rotate", {point: Killed})
        assert world.run("rotate") == []
        assert world.only_key().startswith("kubexm-0002")


def test_a_lost_keyring_is_made_anew_but_lost_keys_are_not(make_world):
    world = make_world(1)
    world.run("on")
    key, files = world.only_key(), world.planes["a"].files
    del files[k.KEYRING]
    assert world.run("on") == [] and list(k.keys_in(files[k.KEYRING])) == [key]
    files.clear()
    world.check = lambda: None
    assert "keys are gone" in world.run("on")[0] and not files


def test_no_server_writes_with_a_key_that_an_unlisted_control_plane_lacks(make_world, monkeypatch):
    stray = k.Node("stray", labels={"node-role.kubernetes.io/control-plane": ""})
    monkeypatch.setattr(k.KubernetesApi, "snapshot", lambda *_: k.ApiSnapshot({"stray": stray}))
    world = make_world(2)
    assert "stray is not in the file" in world.run("on")[0]
    assert {plane.live[0] for plane in world.serving()} == set(world.stored) == set(PLAIN_TEXT)
