"""The cluster is the truth, not the file: who is who, who is missing, and who was left out."""

import json

import pytest
from test_backup import snapshot as snapshot_of

import kubexm as k
from support.operating import THREE_AND_TWO, Site, in_folder, put
from support.planning import prepare, running, write_cluster

MISSING = "part of the cluster and running, but not in"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def three(tmp_path):
    return Site(tmp_path, THREE_AND_TWO)


def changing_commands(site):
    backup = k.automatic_backups(site.cluster.work_dir)[-1]
    return [
        *(f"{name} --bundle {site.bundle} --yes" for name in ("create", "upgrade")),
        *(f"restore {backup} --yes", "reboot --yes", "stop --yes", "start"),
        *("certs renew", "etcd defrag", "secrets rotate-key", "remove-node x --yes"),
    ]


def test_a_restore_of_the_first_member_alone_is_refused_while_another_answers(three):
    backup = three.folder / "backup.tar"
    three.do(f"backup -o {backup}")
    three.unlist("b", "c")
    assert f"b, c: {MISSING}" in three.refused(f"restore {backup} --yes")
    three.down = {"b"}
    assert f" c: {MISSING}" in three.refused(f"restore {backup} --yes")
    three.down = {"b", "c"}
    three.do(f"restore {backup} --yes")


def test_with_the_api_gone_the_members_are_those_that_a_host_last_saw(three):
    [backup] = k.automatic_backups(three.cluster.work_dir)
    three.unlist("b", "c")
    three.probes["a"] = {"serving": "", "fellows": "https://192.0.2.2:2379"}
    assert f"192.0.2.2: {MISSING}" in three.refused(f"restore {backup} --yes")


def test_on_fresh_hosts_the_members_are_those_in_the_snapshot(three):
    [backup] = k.automatic_backups(three.cluster.work_dir)
    authority = k.Backup.open(backup).texts[f"{k.PKI}/ca.crt"].encode()
    body = authority + b'{"id":3,"peerURLs":["https://192.0.2.3:2380"]}'
    (snapshot := three.folder / "s.db").write_bytes(snapshot_of(body))
    three.unlist("b", "c")
    three.disks.clear()
    said = three.refused(f"restore {backup} --snapshot {snapshot} --bundle {three.bundle} --yes")
    assert f"192.0.2.3: {MISSING}" in said


def test_no_command_changes_a_cluster_whose_file_lacks_a_control_plane(three):
    three.unlist("c")
    for command in [*changing_commands(three), "delete --yes"]:
        assert f"c: {MISSING}" in three.refused(command), command
    three.do("remove-node c --yes")


def test_two_workers_whose_addresses_are_swapped(site):
    with site.editing() as spec:
        _, w, x = spec["hosts"]
        w["address"], x["address"] = x["address"], w["address"]
    site.disks["w"], site.disks["x"] = site.disks["x"], site.disks["w"]
    commands = [each for each in changing_commands(site) if not each.startswith("remove-node")]
    for command in ["stop --limit x --yes", "reboot --limit x --yes", *commands]:
        assert "x (192.0.2.2) joined as w (192.0.2.2)" in site.refused(command), command
    assert "w (192.0.2.3) joined as x" in site.refused("remove-node x --yes")
    assert "x (192.0.2.2), which joined as w" in site.refused("delete")
    site.do("exec true")


def test_a_worker_that_was_dropped_from_the_file(site):
    site.unlist("x")
    whole = ["stop --yes", "reboot --yes", "delete --yes", f"upgrade --bundle {site.bundle}"]
    for command in [*whole, "stop --limit a,w --yes"]:
        said = site.refused(command)
        assert f"x: {MISSING}" in said and "may be shut down" not in said, command
    # These do not affect it.
    site.do("reboot --limit w --yes")
    site.do(f"create --bundle {site.bundle}")
    site.down = {"x"}
    assert "may be shut down" in site.do("stop --yes")


def test_the_check_of_members_can_be_waived(site):
    site.unlist("x")
    with site.editing() as spec:
        spec["preflight"] = {"skip": ["members"]}
    site.do("stop --yes")


def test_status_names_a_split_and_only_restore_mends_it(three):
    assert three.problems() == []
    statuses = [
        {"Endpoint": f"https://192.0.2.{n}:2379", "Status": {"header": {"cluster_id": id}}}
        for n, id in ((1, 7), (2, 8), (3, 8))
    ]
    for each in statuses:
        each["Status"]["header"]["revision"] = 10**15
    three.replies["endpoint status"] = json.dumps(statuses)
    split = "etcd is split into 2 clusters that serve different data (a; b, c)"
    assert [each.partition("; list")[0] for each in three.problems()] == [split]
    assert split in three.refused(f"create --bundle {three.bundle}")
    three.do(f"restore {k.automatic_backups(three.cluster.work_dir)[-1]} --yes")
    three.unlist("b", "c")
    assert any(split in each for each in three.problems())


# The fence, on the member b.

ETCDCTL = """\
while [ "$1" != --endpoints ]; do shift; done
address=${2#https://}; cat "$ROOT/says-${address%:*}" """


def listing(*numbers):
    return "".join(
        f"{n}, started, m{n}, https://192.0.2.{n}:2380, https://192.0.2.{n}:2379, false\n"
        for n in numbers
    )


@pytest.fixture
def fence(tmp_path):
    cluster = write_cluster(tmp_path)
    timer = prepare("create", cluster, running(cluster)).find(k.MemberFence)
    script = timer.script(cluster.hosts[1], k.Facts())
    put(tmp_path, "/var/lib/etcd/member/wal/0")

    def fence(*arguments, **members):
        """Return its exit status, with the hosts named as `a` listing these members."""
        for number, name in enumerate("abc", 1):
            (tmp_path / f"says-192.0.2.{number}").unlink(missing_ok=True)
            if name in members:
                put(tmp_path, f"says-192.0.2.{number}", listing(*members[name]))
        programs = {"etcdctl": ETCDCTL, "systemctl": 'echo "$@" >>"$ROOT/systemctl"'}
        text = f"set +e\n{script}"  # as its unit runs it
        return in_folder(tmp_path, text, *arguments, paths=["/var/lib/etcd"], **programs).returncode

    assert fence(a=[1, 2, 3], b=[1, 2, 3], c=[1, 2, 3]) == 0
    return fence


def test_a_member_whose_fellows_are_down_or_know_it_starts(fence, tmp_path):
    assert fence("start") == fence("start", c=[1, 2, 3]) == fence(b=[1, 2, 3]) == 0
    assert not (tmp_path / "systemctl").exists()


def test_a_member_that_comes_back_after_a_restore_never_starts_again(fence):
    assert fence("start", a=[1], c=[1, 2, 3]) == 1
    assert fence("start") == 1


def test_one_that_was_only_cut_off_is_stopped(fence, tmp_path):
    assert fence(a=[1], b=[1, 2, 3], c=[1, 2, 3]) == 1
    assert (tmp_path / "systemctl").read_text() == "--no-block stop etcd\n"


def test_a_host_that_has_left_is_no_longer_asked(fence):
    assert fence(a=[1, 2], b=[1, 2], c=[3]) == 0


@pytest.mark.parametrize(("kind", "unit"), [("kubexm", "etcd"), ("kubeadm", "kubelet")])
def test_the_fence_runs_before_etcd_can_start(tmp_path, kind, unit):
    disk = Site(tmp_path, THREE_AND_TWO, etcd={"type": kind}).disks["b"]
    before = [line for line in disk[f"{k.UNITS}/{unit}.service"].split("\n") if "StartPre" in line]
    assert any(f"sh {k.FENCE_SCRIPT} start" in line for line in before) and k.FENCE_SCRIPT in disk


def test_create_adds_back_those_that_were_left_out_though_they_are_the_most(tmp_path):
    cluster, left = write_cluster(tmp_path), {"etcd_loss": "left-out"}
    etcd = prepare("create", cluster, running(cluster, b=left, c=left)).etcd
    assert etcd.loss_report().startswith("the cluster was restored without b, c")
    assert etcd.loss_report().endswith("`create` adds it back from the other members")
