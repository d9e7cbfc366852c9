"""What a reset removes of a network's routes, and what it steps round in a folder."""

from types import SimpleNamespace

import pytest

import kubexm as k
from support.operating import in_folder, put

PODS = "10.244.0.0/16"


@pytest.mark.parametrize(
    ("ledger", "flushed"),
    [
        ("", []),
        (
            "tree /var/lib/calico",
            [
                "route flush proto bird",
                "route flush proto 80",
                f"address flush dev tunl0 to {PODS}",
            ],
        ),
        ("tree /run/flannel", [f"route flush root {PODS} proto boot"]),
    ],
)
def test_only_the_routes_of_the_clusters_own_network_go(tmp_path, ledger, flushed):
    put(tmp_path, "ledger", f"{ledger}\n")
    script = k._LEDGER + k.sh(k._REMOVE_NETWORK, pods=PODS, links=[], namespaces=[])
    assert in_folder(tmp_path, script, ip='echo "$*"', nft=":").stdout.splitlines() == [
        "route flush proto 107",
        *flushed,
    ]


def emptied(root, complaint):
    """Empty a folder with an rm that cannot remove one of its files, and return the notices."""
    stuck = put(root, "tree/held/stuck")
    put(root, "tree/other/file")
    rm = f"""shift; for path; do
      if [ "$path" != {stuck} ]; then /bin/rm "$path"
      else echo "rm: cannot remove '$path': {complaint}" >&2; failed=1; fi
    done; exit ${{failed:-0}}"""

    def run(script, *_):
        done = in_folder(root, script, rm=rm)
        if done.returncode:
            raise k.CommandError(script, k.Reply(done.returncode, done.stdout, done.stderr))
        return done.stdout

    notices = []
    c = SimpleNamespace(runner=SimpleNamespace(run=run), notice=notices.append)
    k.empty_tree(c, f"{root}/tree", [], f"{root}/backups")
    return notices


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(k, "mounts_below", lambda *_: [])
    return tmp_path


def test_an_immutable_file_is_left_and_named(root):
    [notice] = emptied(root, "Operation not permitted")
    assert notice.startswith(f"{root}/tree/held/stuck: immutable, and left; after `chattr -R -i ")
    assert sorted(path.name for path in (root / "tree").rglob("*")) == ["held", "stuck"]


def test_any_other_failure_to_remove_is_one(root):
    with pytest.raises(k.CommandError, match="Input/output error"):
        emptied(root, "Input/output error")
