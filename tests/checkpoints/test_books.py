"""The books beside the checkpoints, those of the last release, and the room that copies may take."""

import os
from dataclasses import replace

import pytest

from orchestrator.node.checkpoints import books, old_books, room
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import Manifest, Note, Start, Tenant
from orchestrator.node.protocol.old_books import OldStart, Seal, TrainingRecord
from orchestrator.node.supervise import store
from tests.checkpoints.kit import SECOND, START, TRAINING, WHOLE, Folder, file, files, manifest_of

SAVE = manifest_of("step-1")
PART = 18_000  # the bytes of `WHOLE`


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_a_touch_makes_a_private_file_and_renews_its_time(tmp_path):
    place = tmp_path / "alive"
    books.touch(str(place))
    os.utime(place, ns=(1, 1))
    assert books.touch(str(place)) == place.stat().st_mtime_ns > 1
    assert place.stat().st_mode & 0o777 == 0o600


def test_what_a_restart_depends_on_outlasts_a_loss_of_power(folder, monkeypatch):
    synced = []
    monkeypatch.setattr(store, "sync_folder", synced.append)
    folder.books.set_tenant(Tenant())
    folder.books.set_start(START)
    folder.books.add(SAVE)
    assert synced == [folder.books.folder] * 2 + [folder.books.path(SAVE.id)] * 2


def test_a_claim_removes_only_earlier_claims(folder):
    for name in ("claim-4-ab/x", "claim-6/x", "claim-x", "saves-1"):
        os.makedirs(folder.books.path(name))
    assert [folder.books.claim(5, node) for node in "ab"] == ["a", "a"]
    assert sorted(os.listdir(folder.books.folder)) == ["claim-5", "claim-6", "claim-x", "saves-1"]


@pytest.mark.parametrize(
    ("seconds", "start", "outcome", "ended"),
    [
        ({}, START, "", None),
        ({"alive": 100}, START, "", None),
        ({"alive": 101}, START, "", 106 * SECOND),
        ({"alive": 101}, None, "", None),
        ({"alive": 101}, replace(START, run=""), "", None),
        ({"alive": 190, "failed": 150, "succeeded": 160}, START, "failed", 160 * SECOND),
    ],
)
def test_a_job_ends_with_its_last_node_or_five_seconds_after_its_last_sign_of_life(
    folder, seconds, start, outcome, ended
):
    folder.write(folder.books.folder, {name: file(0, at) for name, at in seconds.items()})
    assert folder.books.job_end(start) == (outcome, ended)


def test_a_new_start_wipes_out_the_last_jobs_outcome(folder):
    folder.write(folder.books.folder, files("failed", "succeeded", "start.json"))
    folder.books.set_start(START)
    assert os.listdir(folder.books.folder) == ["attempt.json"]


def test_only_a_later_revision_replaces_a_manifest(folder):
    folder.record(SAVE, rank=1)
    grown = replace(SAVE, revision=2, markers=2)
    note = Note("step-1", revision=2, rank=1)
    assert [folder.books.add(each) for each in (grown, replace(grown, markers=3), SAVE)] == [note] * 3
    assert folder.books.manifest(SAVE.id) == grown
    assert sorted(os.listdir(folder.books.path(SAVE.id))) == ["manifest-2.json", "note.json"]


def test_a_manifest_that_is_gone_is_refused_until_it_is_stored_again(folder):
    place = folder.books.path(folder.record(SAVE), "manifest-0.json")
    os.unlink(place)
    for save_id in (SAVE.id, "unknown"):
        with pytest.raises(Refusal, match="its books in /out lack a save"):
            folder.books.manifest(save_id)
    for markers in (1, 2):
        folder.books.add(replace(SAVE, markers=markers))
        assert folder.books.manifest(SAVE.id).markers == markers
        os.unlink(place)


# The last release's books.


def write_old_start(folder, rank):
    stale = {"step-2": {"step-2/a": (1, 7, 0), "step-2/b": (1, 9, 0)}, "step-3": {}}
    store.write(folder.books.path("start.json"), OldStart(50.5, rank, (0, 1), stale))


def write_seal(folder, is_final=False):
    os.makedirs(folder.books.path("step-1"))
    parts = {0: {"step-1/sub/w": (9000, 150, 0o644), "step-1/done": (9000, 150, 0o644)}}
    store.write(folder.books.path("step-1", "seal.json"), Seal("step-1", parts, 1, is_final))


def test_an_old_start_names_its_leftovers_to_the_end_of_their_second(folder):
    assert folder.books.start() is None
    write_old_start(folder, rank=1)
    assert folder.books.start() == Start(epoch=50, disks=(0, 1), rank=1, leftovers={"step-2": 10 * SECOND - 1})


def test_an_old_seal_is_a_manifest(folder):
    write_seal(folder)
    assert (folder.books.manifest("step-1").epoch, folder.books.note("step-1").was_safe) == (0, False)
    write_old_start(folder, rank=0)
    store.write(str(folder.path / ".orch-training.json"), TrainingRecord(TRAINING))
    books.touch(folder.books.path("step-1", "safe"))
    assert old_books.save(folder.series.folder, "step-1") == (
        Manifest("step-1", "step-1", {0: files("sub/w", "done")}, revision=2, training=TRAINING, epoch=50, markers=1),
        Note("step-1", revision=2, rank=0, checked_revision=2, wrote=True, was_safe=True),
    )


@pytest.mark.parametrize(("is_final", "rank"), [(False, None), (True, 1)])
def test_a_rank_without_a_part_has_an_old_save_only_if_it_resumed_from_it(folder, is_final, rank):
    write_old_start(folder, rank=1)
    write_seal(folder, is_final)
    assert (folder.books.note("step-1").rank, folder.books.note("step-1").wrote) == (rank, False)


# Room.


@pytest.fixture
def filled(folder, monkeypatch):
    """Gives the folder a job, copies of three safe saves, and so many free bytes beside a margin of 2,000."""

    def fill(free, total=100_000):
        folder.books.set_start(START)
        folder.books.set_tenant(Tenant("run", START.epoch))
        for step in (1, 2, 3):
            folder.record(manifest_of(f"step-{step}"), copies=[0], was_safe=True)
        monkeypatch.setattr(room, "free_and_total", lambda _: (free + 2000 + PART * (3 - len(folder.copied())), total))
        return folder

    return fill


def test_the_room_is_that_of_the_real_disk(tmp_path):
    free, total = room.free_and_total(str(tmp_path))
    assert 0 < free <= total


def test_a_fourth_save_pushes_out_one_that_never_was_safe(filled):
    folder = filled(-5000)
    folder.record(manifest_of("step-2"), was_safe=False)
    room.make_room(folder.series, "save-step-3", 0, is_needed=False)
    assert len(folder.copied()) == 3
    room.make_room(folder.series, "new", 0, is_needed=False)
    assert folder.copied() == ["step-1", "step-3"]


@pytest.mark.parametrize(("spare", "left"), [(0, 2), (-1, 1), (-PART, 1)])
def test_a_copy_leaves_room_for_the_jobs_next_save(filled, spare, left):
    folder = filled(500 + spare)
    room.make_room(folder.series, "new", 500, is_needed=False)
    assert folder.copied() == ["step-2", "step-3"][-left:]


def test_the_last_safe_copy_makes_way_only_for_files_that_the_job_needs(filled):
    folder = filled(0)
    with pytest.raises(OSError, match="No space left for a copy"):
        room.make_room(folder.series, "new", PART + 1, is_needed=False)
    room.make_room(folder.series, "new", 2 * PART + 2000, is_needed=True)
    assert folder.copied() == ["step-3"]
    room.make_room(folder.series, "new", 99 * PART, is_needed=True)
    assert folder.copied() == []


@pytest.mark.parametrize(("free", "left"), [(2 * PART, 3), (2 * PART - 1, 2), (-PART, 1), (-PART - 1, 0)])
def test_older_copies_leave_room_for_two_saves_and_the_last_for_one(filled, free, left):
    folder = filled(free)
    room.give_way(folder.series)
    assert len(folder.copied()) == left


@pytest.mark.parametrize(("large", "left"), [("step-1", 3), ("step-2", 2), ("step-3", 2)])
def test_the_next_save_is_taken_to_be_as_large_as_the_larger_of_the_last_two(filled, large, left):
    folder = filled(2 * PART)
    folder.record(manifest_of(large, WHOLE | files("more", size=1), revision=1))
    room.give_way(folder.series)
    assert len(folder.copied()) == left


@pytest.mark.parametrize(("free", "total", "left"), [(0, 100_000, 3), (-1, 100_000, 2), (1 << 30, 1 << 50, 3)])
def test_a_spare_keeps_only_a_margin_free(filled, free, total, left):
    folder = filled(free, total)
    folder.books.set_tenant(Tenant("run", START.epoch + 1))
    room.give_way(folder.series)
    assert len(folder.copied()) == left
