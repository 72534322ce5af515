import filecmp
import os

import pytest

from orchestrator.errors import InputError, NotReady
from tests.transfer.trees import harvest, job, plant, put_aside, sent, sync


def test_files_modes_and_links_arrive_and_nothing_is_deleted(fleet_in, tmp_path):
    files = {"run.sh": "x", "a b/é\n$x": "", "link": "-> a b", "dangling": "-> /absent", os.fsdecode(b"\xff"): "y"}
    source = plant(tmp_path / "source", files)
    (source / "run.sh").chmod(0o750)
    (source / "empty").mkdir(mode=0o710)
    os.mkfifo(source / "pipe")
    old, new = plant(tmp_path / "old", {"results/loss": "1", "run.sh": "older"}), tmp_path / "not/yet"
    sync(fleet_in(old, new), job(source))
    assert harvest(new) == files and harvest(old) == {**files, "results/loss": "1"}
    assert put_aside(old) == {"run.sh": "older"}
    assert [(new / name).stat().st_mode & 0o777 for name in ("run.sh", "empty")] == [0o750, 0o710]


def test_only_what_changed_is_sent(fleet_in, tmp_path):
    source = plant(tmp_path / "source", dict.fromkeys(["same", "touched", "edited", "mode", "spoiled"], "one"))
    fleet = fleet_in(tmp_path / "node")
    sync(fleet, job(source))
    assert sync(fleet, job(source))["a"].paths == ()
    plant(source, {"edited": "two"})
    plant(tmp_path / "node", {"spoiled": "bad"})
    for path in (source / "touched", source / "edited", tmp_path / "node/spoiled"):
        os.utime(path, (5, 5))
    (source / "mode").chmod(0o755)
    assert sync(fleet, job(source))["a"].paths == ("edited", "spoiled")
    assert harvest(tmp_path / "node") == harvest(source) and os.access(tmp_path / "node/mode", os.X_OK)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["src"], {"src/a"}),
        (["src/"], {"a"}),
        (["src/."], {"a"}),
        (["./src/a", "top"], {"a", "top"}),
        (["src/.."], {"src/a", "top", ".gitignore"}),
        (["data"], {"data/big"}),
    ],
)
def test_a_last_slash_means_what_it_does_in_rsync(tmp_path, paths, expected):
    plant(tmp_path, {"src/a": "", "src/a.o": "", "top": "", "data/big": "", ".gitignore": "data/\n*.o", ".git/x": ""})
    assert sent(tmp_path, *paths) == expected


def test_a_shared_folder_is_written_once(fleet_in, tmp_path):
    source = plant(tmp_path / "source", {"f": "text"})
    (tmp_path / "shared").mkdir()
    (tmp_path / "mounted").symlink_to("shared")
    written = sync(fleet_in(tmp_path / "shared", tmp_path / "mounted", tmp_path / "own"), job(source))
    assert {name: each.paths for name, each in written.items()} == {"a": ("f",), "c": ("f",)}
    assert harvest(tmp_path / "shared") == harvest(tmp_path / "own") == {"f": "text"}


def test_the_users_folders_and_links_to_other_disks_are_kept(fleet_in, tmp_path):
    source = plant(tmp_path / "source", {"data": "-> /mnt/data", "out/keep": ""})
    (tmp_path / "disk").mkdir()
    node = plant(tmp_path / "node", {"data/set": "precious", "out": "-> ../disk"})
    assert sync(fleet_in(node), job(source))["a"].kept == ("data",)
    assert harvest(node) == {"data/set": "precious", "out": "-> ../disk"} and harvest(tmp_path / "disk") == {"keep": ""}


@pytest.mark.parametrize("there", [{"file/inside": "mine"}, {"folder": "mine"}, {"folder": "-> own", "own/f": "mine"}])
def test_something_in_the_way_stops_the_sync_before_it_writes_on_any_node(fleet_in, tmp_path, there):
    source, node = plant(tmp_path / "source", {"a": "", "file": "", "folder/f": ""}), plant(tmp_path / "node", there)
    with pytest.raises(NotReady) as refusal:
        sync(fleet_in(node, tmp_path / "other"), job(source))
    assert harvest(tmp_path / "other") == {}
    assert "deletes nothing" in refusal.value.problems[0].fix and harvest(node) == there


def test_a_missing_path_is_bad_input_and_touches_no_node(fleet_in, tmp_path):
    with pytest.raises(InputError, match="typo does not exist"):
        sync(fleet_in(tmp_path / "node"), job(tmp_path, "typo"))
    assert not (tmp_path / "node").exists()


@pytest.mark.namespaces
def test_a_full_disk_keeps_the_old_file_and_starts_nothing(make_cluster):
    cluster = make_cluster(2)
    small = cluster["gpu02"].small_disk(cluster["gpu02"].home / "w")
    (small / "big").write_text("old")
    cluster.write("src/big", "").write_bytes(os.urandom(6 << 20))
    cluster.inventory(job={"sync": ["src/"], "workdir": "w"})
    stderr = cluster.orch("exec", "--sync", "--", "touch ran").expect(3).stderr
    assert "gpu02" in stderr and "w/big: No space left" in stderr
    assert (small / "big").read_text() == "old" and not [path for path in small.iterdir() if path.stat().st_size > 3]
    assert filecmp.cmp(cluster.cwd / "src/big", cluster["gpu01"].home / "w/big", shallow=False)
    assert not (cluster["gpu01"].home / "ran").exists()
