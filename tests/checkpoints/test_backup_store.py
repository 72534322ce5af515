"""The books beside the checkpoints, those of the last release, and the room that copies may take."""

import os
from dataclasses import replace

import pytest

from orchestrator.node.checkpoints.disk import backup_store, legacy_store, space
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import LocalState, Manifest
from orchestrator.node.protocol.copying import AttemptStart, Tenant
from orchestrator.node.protocol.legacy_checkpoints import LegacyManifest, LegacyStart, TrainingRecord
from orchestrator.node.supervise import store
from tests.checkpoints.kit import SECOND, START, TRAINING, WHOLE, Folder, file, files, manifest_of

SAVE = manifest_of("step-1")
PART = 18_000  # the bytes of `WHOLE`


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_a_touch_makes_a_private_file_and_renews_its_time(tmp_path):
    place = tmp_path / "alive"
    backup_store.touch(str(place))
    os.utime(place, ns=(1, 1))
    assert backup_store.touch(str(place)) == place.stat().st_mtime_ns > 1
    assert place.stat().st_mode & 0o777 == 0o600


def test_what_a_restart_depends_on_outlasts_a_loss_of_power(folder, monkeypatch):
    synced = []
    monkeypatch.setattr(store, "sync_folder", synced.append)
    folder.backups.set_tenant(Tenant())
    folder.backups.set_start(START)
    folder.backups.add(SAVE)
    assert synced == [folder.backups.folder] * 2 + [folder.backups.path(SAVE.id)] * 2


def test_a_claim_removes_only_earlier_claims(folder):
    for name in ("claim-4-ab/x", "claim-6/x", "claim-x", "saves-1"):
        os.makedirs(folder.backups.path(name))
    assert [folder.backups.claim(5, node) for node in "ab"] == ["a", "a"]
    assert sorted(os.listdir(folder.backups.folder)) == ["claim-5", "claim-6", "claim-x", "saves-1"]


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
    folder.write(folder.backups.folder, {name: file(0, at) for name, at in seconds.items()})
    assert folder.backups.job_end(start) == (outcome, ended)


def test_a_new_start_wipes_out_the_last_jobs_outcome(folder):
    folder.write(folder.backups.folder, files("failed", "succeeded", "start.json"))
    folder.backups.set_start(START)
    assert os.listdir(folder.backups.folder) == ["attempt.json"]


def test_only_a_later_revision_replaces_a_manifest(folder):
    folder.record(SAVE, rank=1)
    grown = replace(SAVE, revision=2, markers=2)
    note = LocalState("step-1", revision=2, rank=1)
    assert [folder.backups.add(each) for each in (grown, replace(grown, markers=3), SAVE)] == [note] * 3
    assert folder.backups.manifest(SAVE.id) == grown
    assert sorted(os.listdir(folder.backups.path(SAVE.id))) == ["manifest-2.json", "note.json"]


def test_a_manifest_that_is_gone_is_refused_until_it_is_stored_again(folder):
    place = folder.backups.path(folder.record(SAVE), "manifest-0.json")
    os.unlink(place)
    for save_id in (SAVE.id, "unknown"):
        with pytest.raises(Refusal, match="its backup store in /out lacks a save"):
            folder.backups.manifest(save_id)
    for markers in (1, 2):
        folder.backups.add(replace(SAVE, markers=markers))
        assert folder.backups.manifest(SAVE.id).markers == markers
        os.unlink(place)


# The last release's books.


def write_old_start(folder, rank):
    stale = {"step-2": {"step-2/a": (1, 7, 0), "step-2/b": (1, 9, 0)}, "step-3": {}}
    store.write(folder.backups.path("start.json"), LegacyStart(50.5, rank, (0, 1), stale))


def write_seal(folder, is_final=False):
    os.makedirs(folder.backups.path("step-1"))
    parts = {0: {"step-1/sub/w": (9000, 150, 0o644), "step-1/done": (9000, 150, 0o644)}}
    store.write(folder.backups.path("step-1", "seal.json"), LegacyManifest("step-1", parts, 1, is_final))


def test_an_old_start_names_its_leftovers_to_the_end_of_their_second(folder):
    assert folder.backups.start() is None
    write_old_start(folder, rank=1)
    assert folder.backups.start() == AttemptStart(epoch=50, disks=(0, 1), rank=1, leftovers={"step-2": 10 * SECOND - 1})


def test_an_old_seal_is_a_manifest(folder):
    write_seal(folder)
    assert (folder.backups.manifest("step-1").epoch, folder.backups.note("step-1").was_safe) == (0, False)
    write_old_start(folder, rank=0)
    store.write(str(folder.path / ".orch-training.json"), TrainingRecord(TRAINING))
    backup_store.touch(folder.backups.path("step-1", "safe"))
    assert legacy_store.save(folder.series.folder, "step-1") == (
        Manifest("step-1", "step-1", {0: files("sub/w", "done")}, revision=2, training=TRAINING, epoch=50, markers=1),
        LocalState("step-1", revision=2, rank=0, checked_revision=2, wrote=True, was_safe=True),
    )


@pytest.mark.parametrize(("is_final", "rank"), [(False, None), (True, 1)])
def test_a_rank_without_a_part_has_an_old_save_only_if_it_resumed_from_it(folder, is_final, rank):
    write_old_start(folder, rank=1)
    write_seal(folder, is_final)
    assert (folder.backups.note("step-1").rank, folder.backups.note("step-1").wrote) == (rank, False)


# Room.


@pytest.fixture
def filled(folder, monkeypatch):
    """Gives the folder a job, copies of three safe saves, and so many free bytes beside a margin of 2,000."""

    def fill(free, total=100_000):
        folder.backups.set_start(START)
        folder.backups.set_tenant(Tenant("run", START.epoch))
        for step in (1, 2, 3):
            folder.record(manifest_of(f"step-{step}"), copies=[0], was_safe=True)
        monkeypatch.setattr(space, "free_and_total", lambda _: (free + 2000 + PART * (3 - len(folder.copied())), total))
        return folder

    return fill


def test_the_room_is_that_of_the_real_disk(tmp_path):
    free, total = space.free_and_total(str(tmp_path))
    assert 0 < free <= total


def test_a_fourth_save_pushes_out_one_that_never_was_safe(filled):
    folder = filled(-5000)
    folder.record(manifest_of("step-2"), was_safe=False)
    space.make_room(folder.series, "save-step-3", 0, is_needed=False)
    assert len(folder.copied()) == 3
    space.make_room(folder.series, "new", 0, is_needed=False)
    assert folder.copied() == ["step-1", "step-3"]


@pytest.mark.parametrize(("spare", "left"), [(0, 2), (-1, 1), (-PART, 1)])
def test_a_copy_leaves_room_for_the_jobs_next_save(filled, spare, left):
    folder = filled(500 + spare)
    space.make_room(folder.series, "new", 500, is_needed=False)
    assert folder.copied() == ["step-2", "step-3"][-left:]


def test_the_last_safe_copy_makes_way_only_for_files_that_the_job_needs(filled):
    folder = filled(0)
    with pytest.raises(OSError, match="No space left for a copy"):
        space.make_room(folder.series, "new", PART + 1, is_needed=False)
    space.make_room(folder.series, "new", 2 * PART + 2000, is_needed=True)
    assert folder.copied() == ["step-3"]
    space.make_room(folder.series, "new", 99 * PART, is_needed=True)
    assert folder.copied() == []


@pytest.mark.parametrize(("free", "left"), [(2 * PART, 3), (2 * PART - 1, 2), (-PART, 1), (-PART - 1, 0)])
def test_older_copies_leave_room_for_two_saves_and_the_last_for_one(filled, free, left):
    folder = filled(free)
    space.free_space_for_job(folder.series)
    assert len(folder.copied()) == left


@pytest.mark.parametrize(("large", "left"), [("step-1", 3), ("step-2", 2), ("step-3", 2)])
def test_the_next_save_is_taken_to_be_as_large_as_the_larger_of_the_last_two(filled, large, left):
    folder = filled(2 * PART)
    folder.record(manifest_of(large, WHOLE | files("more", size=1), revision=1))
    space.free_space_for_job(folder.series)
    assert len(folder.copied()) == left


@pytest.mark.parametrize(("free", "total", "left"), [(0, 100_000, 3), (-1, 100_000, 2), (1 << 30, 1 << 50, 3)])
def test_a_spare_keeps_only_a_margin_free(filled, free, total, left):
    folder = filled(free, total)
    folder.backups.set_tenant(Tenant("run", START.epoch + 1))
    space.free_space_for_job(folder.series)
    assert len(folder.copied()) == left
