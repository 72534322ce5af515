"""What the watcher records, where the copies go, and how they give way."""

import io
import os
import pickle
import zipfile
from dataclasses import replace
from glob import glob

import pytest

from orchestrator.node.checkpoints.disk import handlers, listing, unmatched
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import Release
from orchestrator.node.protocol.series import Series
from tests.checkpoints.savers import content

PART = {"w": "x" * 1000, "done": ""}


def copies(cluster, node):
    found = glob(f"{cluster.folders[node]}/.orch-sync-copies/*/[0-9]/*")
    return sorted("/".join(path.split("/")[-2:]) for path in found)


def save_and_secure(cluster, *steps):
    for step in steps:
        cluster.save(f"step-{step}", PART)
        safe = cluster.replicate()
    return safe


def test_the_last_two_are_kept_on_the_next_node(disks):
    cluster = disks("abc")
    for step in (1, 2, 3):
        cluster.save(f"step-{step}", PART, ["b"], ["c"])
        assert cluster.replicate() == f"step-{step}"
    assert copies(cluster, "a") == ["0/step-2", "0/step-3", "2/step-2", "2/step-3"]
    assert (cluster.replicator.safe.kept, cluster.replicator.is_replicated) == ("copied", True)


def test_a_spare_takes_one_part(disks):
    cluster = disks("abc", members="ab")
    cluster.save("step-1", PART, ["b"])
    cluster.replicate()
    assert [copies(cluster, node) for node in "abc"] == [["0/step-1", "1/step-1"], ["1/step-1"], ["0/step-1"]]


@pytest.mark.parametrize("members", ["sb", "as"])
def test_a_spare_is_fed_while_it_stands_by_and_does_not_fetch_that_part_when_it_steps_in(disks, members):
    cluster = disks("abs", members="ab")
    for step in (1, 2):
        cluster.save(f"step-{step}", {"weights": f"of {step}", "done": ""}, ["rng_state_1"])
        cluster.replicate()
    (fed,) = glob(f"{cluster.folders['s']}/.orch-sync-copies/*/0/step-2/weights")
    inode = os.stat(fed).st_ino
    cluster.end()
    cluster.away = set("ab") - set(members)
    cluster.members = list(members)
    assert cluster.restart() == "step-2"
    assert cluster.contents("s", "step-2") == {"weights": b"of 2", "done": b"", "rng_state_1": b"x"}
    assert os.stat(f"{cluster.folders['s']}/step-2/weights").st_ino == inode


def zero_shard(state):
    """Return a file as `torch.save` writes it."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(state, protocol=2))
    return data.getvalue()


@pytest.mark.parametrize(
    ("state", "travels"),
    [
        ({"ds_config": {"zero_optimization": {"stage": 2}}}, False),
        ({"ds_config": {"zero_optimization": {"elastic_checkpoint": False, "overlap_comm": True}}}, False),
        ({"ds_config": {"zero_optimization": {"elastic_checkpoint": True}}}, True),
        ({"ds_config": "ds.json", "optimizer_state_dict": {"base_optimizer_state": [{}]}}, True),
        ({"ds_config": "ds.json", "optimizer_state_dict": {"base_optimizer_state": {"state": {}}}}, False),
    ],
)
def test_a_rank_gets_the_other_optimizer_shards_only_if_it_will_read_them(disks, state, travels):
    cluster = disks("abs", members="ab")
    first, second = (f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))
    shard = zero_shard(state)
    cluster.save("step-1", {first: shard, "done": ""}, {second: shard})
    cluster.replicate()
    cluster.end()
    cluster.away = {"b"}
    cluster.members = ["a", "s"]
    assert cluster.restart() == "step-1"
    foreign = shard if travels else b"-> /dev/null"
    assert cluster.contents("a", "step-1") == {first: shard, second: foreign, "done": b""}
    assert cluster.contents("s", "step-1") == {first: foreign, second: shard, "done": b""}


def test_safe_ends_with_the_spare_and_comes_back_with_another_copy(disks):
    cluster = disks("abc", members="ab")
    save_and_secure(cluster, 1)
    cluster.away = {"c"}
    cluster.look()
    assert not cluster.replicator.safe
    assert cluster.replicate() == "step-1" and copies(cluster, "b") == ["0/step-1"]
    cluster.away = set()
    cluster.replicator.enlist_spares()
    assert save_and_secure(cluster, 2) == "step-2" and "0/step-2" in copies(cluster, "c")


def test_nothing_is_safe_while_a_member_cannot_be_seen(disks):
    cluster = disks()
    save_and_secure(cluster, 1)
    cluster.away = {"b"}
    with pytest.raises(Refusal, match="b: it cannot be reached"):
        cluster.look()
    assert not cluster.replicator.safe


@pytest.mark.parametrize(("nodes", "kept"), [("a", "alone"), ("ab", "shared")])
def test_one_disk_keeps_the_last_two_by_hard_links(disks, nodes, kept):
    cluster = disks(nodes, shared=True)
    save_and_secure(cluster, 1, 2)
    assert cluster.replicator.safe.kept == kept and copies(cluster, "a") == ["0/step-1", "0/step-2"]
    cluster.remove("a", "step-1")
    cluster.end()
    assert cluster.restart(rejected="step-2") == "step-1"


def test_a_full_node_is_passed_by(disks):
    cluster = disks("abc")
    cluster.capacities[cluster.folders["b"]] = 1010
    with pytest.raises(Refusal, match="b: .*No space left"):
        save_and_secure(cluster, 1)
    assert cluster.replicate() == "step-1" and copies(cluster, "c") == ["0/step-1"]


def test_failing_copies_pin_three_at_most_and_the_last_safe_one_stays(disks):
    cluster = disks()
    save_and_secure(cluster, 1)
    cluster.capacities[cluster.folders["b"]] = 1500
    for step in range(2, 7):
        with pytest.raises(Refusal):
            save_and_secure(cluster, step)
    assert copies(cluster, "a") == ["0/step-1", "0/step-5", "0/step-6"] and copies(cluster, "b") == ["0/step-1"]
    assert cluster.replicator.safe.path.endswith("step-1")


def test_the_older_copy_makes_room_for_a_new_one(disks):
    cluster = disks()
    save_and_secure(cluster, 1, 2)
    cluster.capacities[cluster.folders["b"]] = 2500
    assert save_and_secure(cluster, 3) == "step-3"


@pytest.mark.parametrize(("capacity", "left"), [(4200, [1, 2]), (4000, [2]), (2100, [2]), (2000, [])])
def test_copies_give_way_to_the_jobs_next_save(disks, capacity, left):
    cluster = disks()
    save_and_secure(cluster, 1, 2)
    cluster.remove("a", "step-1"), cluster.remove("a", "step-2")
    cluster.capacities[cluster.folders["a"]] = capacity
    cluster.look()
    assert copies(cluster, "a") == [f"0/step-{step}" for step in left]


def test_second_names_of_the_jobs_files_take_no_room(disks):
    cluster = disks()
    save_and_secure(cluster, 1)
    cluster.capacities[cluster.folders["a"]] = 1000
    cluster.look()
    assert copies(cluster, "a") == ["0/step-1"]


def test_a_save_becomes_safe_though_the_job_deletes_it_during_the_copy(disks):
    cluster = disks()
    cluster.during_copy = lambda: (cluster.save("step-2", PART), cluster.remove("a", "step-1"))
    assert save_and_secure(cluster, 1) == "step-1"


@pytest.mark.parametrize(
    ("files", "needs"),
    [({"w": "x"}, 10), ({"": "x"}, 1), ({"": content("", "")}, 0.3), ({"trainer_state.json": "{}"}, 0.3)],
)
def test_how_long_a_first_save_without_done_must_rest(disks, files, needs):
    cluster = disks(done="", pattern="*.ckpt")
    cluster.save("1.ckpt", files)
    assert not cluster.replicate(quiet_seconds=needs * 0.9)
    assert cluster.replicate(quiet_seconds=needs * 0.2) == "1.ckpt"


def test_a_job_that_keeps_only_its_latest_folder_is_known_by_the_one_that_it_deleted(disks):
    cluster = disks(done="")
    cluster.save("step-1", ["w"])
    cluster.look()
    cluster.save("step-2", ["w"])
    cluster.remove("a", "step-1")
    assert cluster.replicate(quiet_seconds=1) == "step-2" and cluster.replicator.has_seen_save


def test_a_trainers_first_save_waits_for_its_state(disks):
    cluster = disks(done="")
    cluster.save("step-1", ["training_args.bin"])
    assert not cluster.replicate(quiet_seconds=100)


def test_a_save_with_an_open_file_is_not_recorded(disks):
    cluster = disks()
    cluster.open_files = {f"{cluster.folders['a']}/step-1/w"}
    assert not save_and_secure(cluster, 1)
    cluster.open_files = set()
    assert cluster.replicate() == "step-1"


def test_a_smaller_save_counts_once_it_has_rested(disks):
    cluster = disks()
    save_and_secure(cluster, 1)
    cluster.save("step-2", ["w", "done"])
    assert (cluster.replicate(quiet_seconds=9), cluster.replicate(quiet_seconds=1)) == ("step-1", "step-2")


def test_keep_removes_only_this_runs_older_checkpoints_from_every_node(disks):
    cluster = disks(keep=2)
    cluster.save("step-1", PART, ["b"])
    cluster.end(succeeded=True)
    cluster.up()
    for step in range(2, 9):
        cluster.save(f"step-{step}", PART, ["b"])
        if step in (2, 8):
            cluster.replicate()
    cluster.save("step-9", ["w"])
    cluster.look()
    for node in "ab":
        assert listing.checkpoint_names(cluster.series[node])[:3] == ["step-1", "step-7", "step-8"]


def test_clean_removes_the_copies_unless_a_later_run_has_them(disks):
    cluster = disks()
    save_and_secure(cluster, 1)
    cluster.end()
    cluster.ask(dict.fromkeys("ab", Release("another")))
    assert copies(cluster, "b")
    cluster.ask(dict.fromkeys("ab", Release("run1")))
    assert not copies(cluster, "a") and not glob(f"{cluster.folders['b']}/.orch-sync-copies/save-*")
    assert glob(f"{cluster.folders['a']}/.orch-sync-copies/save-*/manifest*") and cluster.up() == "step-1"


def test_an_earlier_attempts_watcher_changes_nothing(disks):
    cluster = disks()
    cluster.save("step-1", PART)
    cluster.look(), cluster.look()
    old = cluster.replicator
    cluster.end()
    cluster.up(fresh=True)
    with pytest.raises(Refusal):
        old.replicate()
    with pytest.raises(Refusal, match="run run2 has begun"):
        old.record(0)
    assert old.is_superseded and not copies(cluster, "b")


def test_this_machine_shows_renames_and_open_files(tmp_path):
    series = Series(str(tmp_path), "", "step-*")
    top = str(tmp_path / "step-1")
    with open(top, "w") as file:
        files = listing.files_under(series, top)
        assert listing.is_being_written(top, files) and not listing.was_renamed(top, files)
    with open(top) as file:
        assert not listing.is_being_written(top, files) and not file.read()
    os.utime(top, (1, 1))
    assert listing.was_renamed(top, listing.files_under(series, top))
    assert handlers.decode("Release", {"run": "a"}) == Release("a")


@pytest.mark.parametrize(
    ("saved", "is_stray"),
    [
        ("out/v0/checkpoint-1", True),
        ("other/a.ckpt", True),
        ("out/ck-1", False),
        ("out/step1.log", False),
        ("../b/ck-1", False),
    ],
)
def test_a_save_that_the_path_misses_is_found(tmp_path, saved, is_stray):
    workdir = tmp_path / "a"
    (workdir / "out").mkdir(parents=True)
    (workdir / saved).mkdir(parents=True)
    series = Series(str(workdir / "out"), "", "ck-*", workdir=str(workdir))
    assert unmatched.find(series, since_ns=0) == (str(workdir / saved) if is_stray else "")
    assert not unmatched.find(replace(series, folder=str(workdir)), since_ns=2**62)
