"""There is always something to restore, and a host that leaves holds no secret."""

import pytest
from test_backup import snapshot

import kubexm as k
from support.certificates import certificate
from support.history import write_bundle
from support.operating import THREE_AND_TWO, Site, in_folder, put


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def backups(site):
    return k.automatic_backups(site.cluster.work_dir)


def occasions(site):
    return [path.name.rsplit("-", 2)[0] for path in backups(site)]


def test_create_ends_with_a_backup_that_has_the_keys(site):
    [path] = backups(site)
    assert occasions(site) == ["after-create"] and path.stat().st_mode & 0o777 == 0o600
    assert k.Backup.open(path).keyring == site.disks["a"][k.KEYRING]


def test_a_create_that_changes_nothing_takes_one_only_if_there_is_none(site):
    """These hosts skip the proof, as unchanged ones do."""
    [first] = backups(site)
    site.do(f"create --bundle {site.bundle}")
    assert backups(site) == [first]
    first.write_bytes(first.read_bytes()[:600])
    site.do(f"create --bundle {site.bundle}")
    assert k.Backup.open(backups(site)[1])


def test_an_upgrade_has_one_of_each_version(site):
    site.version = "v1.35.1"
    site.do(f"upgrade --bundle {write_bundle(k, site.folder / 'newer', site.version)}")
    found = {
        path.name.rsplit("-", 2)[0]: k.Backup.open(path).record.running.version
        for path in backups(site)
    }
    assert found == {
        "after-create": "v1.34.3",
        "before-v1.35.1": "v1.34.3",
        "after-v1.35.1": "v1.35.1",
    }


def test_three_of_a_kind_are_kept_and_no_other_file_is_touched(site):
    others = ["mine.tar", "before-defrag-mine.tar", "before-stop-20200101-000000.tar"]
    others += [f"before-delete-20200101-00000{n}.tar" for n in range(4)]
    old = [f"before-defrag-20200101-00000{n}.tar" for n in range(4)]
    for name in [*others, *old]:
        put(site.cluster.work_dir, name)
    site.do("etcd defrag")
    site.do("delete --yes")
    left = {path.name for path in site.cluster.work_dir.glob("*2020*")}
    left |= {path.name for path in site.cluster.work_dir.glob("*mine*")}
    assert left == {*others, *old[2:]} and occasions(site).count("before-defrag") == 3


def test_the_backups_of_upgrades_are_one_kind_whatever_the_version(site):
    for minor in (31, 32, 33):
        put(site.cluster.work_dir, f"before-v1.{minor}.0-20200101-0000{minor}.tar")
    site.do(f"upgrade --bundle {site.bundle}")
    kept = [each for each in occasions(site) if each.startswith("before")]
    assert kept == ["before-v1.32.0", "before-v1.33.0", "before-v1.34.3"]


def timers_snapshot(site, version="v1.34.3", authority="ca 0"):
    settings = f"/registry/configmaps/kube-system/kubeadm-config\n kubernetesVersion: {version}\n"
    path = site.folder / "snapshot.db"
    path.write_bytes(snapshot(f"{certificate(authority)}{settings}".encode()))
    return path


def test_a_snapshot_alone_takes_the_keys_from_a_surviving_host(site):
    path = timers_snapshot(site)
    site.do(f"restore --snapshot {path} --yes")
    assert f"upload {k.HOST_SNAPSHOT} 600 {k.Source.of(path).sha256[:16]}" in site.facts
    assert site.disks["a"][f"{k.PKI}/ca.key"] == f"the text of {k.PKI}/ca.key\n"


def test_but_not_another_clusters_and_not_with_no_survivor(site):
    foreign = timers_snapshot(site, authority="ca 1")
    assert "of another cluster" in site.refused(f"restore --snapshot {foreign} --yes")
    assert "name the BACKUP" in site.refused("restore --yes")
    site.disks.clear()
    rest = f"--snapshot {timers_snapshot(site)} --bundle {site.bundle} --yes"
    assert "no control plane still has the keys" in site.refused(f"restore {rest}")
    site.do(f"restore {backups(site)[-1]} {rest}")


def test_a_snapshot_must_be_of_the_bundles_minor(site):
    command = f"restore {backups(site)[-1]} --bundle {site.bundle} --yes --snapshot"
    said = site.refused(f"{command} {timers_snapshot(site, 'v1.35.1')}")
    assert "snapshot.db is of v1.35.1, not v1.34.3" in said
    site.do(f"{command} {timers_snapshot(site, 'v1.34.9')}")


def test_delete_saves_the_keys_first_and_names_them_and_the_snapshots(site):
    said = site.do("delete --yes")
    path = backups(site)[-1]
    assert occasions(site)[-1] == "before-delete" and k.Backup.open(path).keyring
    assert f"stay in {site.cluster.etcd.backup_dir} on a. Their keys are in {path}." in said
    resets = [node for node in site.graph.nodes if node.task == "reset-hosts"]
    assert "back-up-before-delete.take-a-backup" in resets[0].dependencies


def test_a_cluster_that_cannot_give_a_backup_is_still_deleted(site):
    site.replies["kubeadm-config --keys-only"] = k.Reply(1, "", "no quorum")
    said = site.do("delete --yes")
    assert occasions(site) == ["after-create"] and f"keys are in {backups(site)[0]}." in said


# What a member's disk holds after it has left.

OURS = ["snapshot-20270101T000000.1Z.db", ".draft", ".draft.part"]
THEIRS = ["snapshot-20200101T000000.1Z.db", "notes.txt"]  # such as a deleted cluster's


def left_on_c(tmp_path, command, filesystem="ext2/ext3", **edits):
    """Run the scripts that name the snapshots' list or etcd's earlier data."""
    site = Site(tmp_path, THREE_AND_TWO, etcd={"backupDir": "/srv/snapshots"})
    root = tmp_path / "c"
    for name in [*OURS, *THEIRS]:
        put(root, f"/srv/snapshots/{name}")
    put(root, "/srv/snapshots/.kubexm-snapshots", f"/srv/snapshots/{OURS[0]}\n")
    earlier = put(root, "/var/lib/etcd/member.before-20270101/snap/db")
    site.replies[f"cat {k.STATE_DIR}/ledger"] = "+snapshots /srv/snapshots\n"
    with site.editing() as spec:
        spec["etcd"].update(edits)
    site.do(command)
    for host, script in [*site.sent(".kubexm-snapshots"), *site.sent("member.before-")]:
        if host == "c":
            paths = ["/srv/", "/var/lib/"]
            done = in_folder(root, script, paths=paths, stat=f"echo {filesystem}")
            assert done.returncode == 0, done.stderr
    return {path.name for path in (root / "srv/snapshots").iterdir()}, earlier.exists()


@pytest.mark.parametrize("edits", [{}, {"backupDir": "/srv/moved"}], ids=["same", "moved"])
def test_remove_node_erases_the_clusters_snapshots_and_only_those(tmp_path, edits):
    assert left_on_c(tmp_path, "remove-node c --yes", **edits) == ({*THEIRS}, False)


def test_on_a_network_volume_they_are_the_other_members_too(tmp_path):
    left, _ = left_on_c(tmp_path, "remove-node c --yes", "nfs")
    assert left == {*OURS, *THEIRS, ".kubexm-snapshots"}


def test_delete_keeps_them_out_of_a_later_timers_reach(tmp_path):
    assert left_on_c(tmp_path, "delete --yes")[0] == {*OURS, *THEIRS}
