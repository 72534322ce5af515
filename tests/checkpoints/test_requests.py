"""What each request does to one disk."""

import errno
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.node.checkpoints.disk import handlers, space
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import (
    Claim,
    MakeRoom,
    MarkSafe,
    Pin,
    Release,
    ReopenStore,
    Rotate,
    Scan,
    StoreManifest,
)
from orchestrator.node.protocol.commands import Container
from orchestrator.node.protocol.copying import BeginAttempt, Pointer, Rollback, Tenant
from orchestrator.node.protocol.legacy_checkpoints import TrainingRecord
from orchestrator.node.runtime import ownership
from orchestrator.node.supervise import store
from tests.checkpoints.kit import SECOND, SERIES, START, TRAINING, WHOLE, Folder, file, files, manifest_of

SAVE = manifest_of("step-1")
TENANT = Tenant("run", 10, "a")
BEGIN = BeginAttempt(Tenant("run", 11, "a"), replace(START, attempt=2, epoch=11), aside="aside")


class Disk(Folder):
    def ask(self, request):
        return handlers.answer(self.series, request)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A disk on which the job of `START` has failed at second 200."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    folder = Disk(tmp_path)
    folder.backups.set_tenant(TENANT)
    folder.backups.set_start(replace(START, run_began_ns=7))
    folder.write(folder.backups.folder, {"failed": file(0, at=200)})
    return folder


def test_a_look_has_only_the_manifests_that_are_wanted_and_news(folder):
    ids = [folder.saved(f"step-{step}") for step in (1, 2, 3, 4)]
    os.unlink(folder.backups.path(ids[2], "manifest-0.json"))
    scan = folder.ask(Scan(3, known={ids[3]: 0}))
    assert ([each.id for each in scan.manifests], list(scan.notes)) == ([ids[1]], [ids[1], ids[3]])
    assert list(folder.ask(Scan(1, writing="step-1")).found) == ["step-1", "step-4"]


@pytest.mark.parametrize(("rank", "paths"), [(0, ["new", "old"]), (None, ["new"])])
def test_leftovers_are_hidden_unless_the_save_is_in_place(folder, rank, paths):
    folder.backups.set_start(replace(START, leftovers={"step-1": 150 * SECOND}))
    folder.write("step-1", {"old": file(), "new": file(at=151)})
    folder.record(SAVE, rank=rank)
    folder.saved("step-2")
    scan = folder.ask(Scan(0))
    assert (sorted(scan.found["step-1"].files), scan.start) == (paths, START)


def test_final_weights_count_only_for_a_template_and_the_old_record_only_before_a_new_job(folder):
    folder.write(".", files("model.safetensors", "notes"))
    store.write(str(folder.path / ".orch-training.json"), TrainingRecord(TRAINING))
    assert (folder.ask(Scan(0)).weights, folder.ask(Scan(0)).old_training) == ([], {})
    folder.backups.set_start(replace(START, run=""))
    scan = handlers.scan_disk(replace(folder.series, layout="trainer"), Scan(0))
    assert (scan.weights, scan.old_training) == (["model.safetensors"], TRAINING)


@pytest.mark.parametrize(("now", "is_busy"), [(153 * SECOND - 1, True), (153 * SECOND, False)])
def test_a_tenant_is_busy_for_three_seconds_after_a_sign_of_life(folder, monkeypatch, now, is_busy):
    monkeypatch.setattr(handlers, "time", SimpleNamespace(time_ns=lambda: now))
    folder.write(folder.backups.folder, files("tenant-alive"))
    assert folder.ask(Scan(0)).is_busy is is_busy


@pytest.mark.parametrize(
    ("node", "epoch", "is_running", "signs"),
    [
        ("a", 10, True, ["alive", "tenant-alive"]),
        ("a", 10, False, ["tenant-alive"]),
        ("b", 10, True, []),
        ("a", 9, True, []),
    ],
)
def test_only_the_tenant_shows_life(folder, node, epoch, is_running, signs):
    handlers.heartbeat(folder.series, node, epoch, is_running)
    assert sorted(name for name in os.listdir(folder.backups.folder) if "alive" in name) == signs


def test_a_claim_in_the_tenants_own_epoch_leaves_the_tenant(folder):
    folder.ask(Claim(10, "run", "b"))
    assert folder.backups.tenant() == TENANT


def test_a_store_notes_the_writer_only_for_a_revision_that_is_news(folder):
    later = replace(SAVE, revision=1)
    folder.ask(StoreManifest(10, later))
    folder.ask(StoreManifest(10, SAVE, rank=0))
    assert folder.backups.note(SAVE.id).rank is None
    folder.ask(StoreManifest(10, later, rank=1))
    note = folder.backups.note(SAVE.id)
    assert (note.rank, note.wrote, note.checked_revision) == (1, True, 1)
    folder.backups.set_note(SAVE.id, replace(note, rank=None))
    folder.ask(StoreManifest(10, later, rank=0))
    assert folder.backups.note(SAVE.id).rank is None


@pytest.mark.parametrize(("change", "checked"), [(files("more"), 1), (files("w", at=300), 0)])
def test_a_new_revision_is_checked_against_the_files_that_are_in_place(folder, change, checked):
    folder.write("step-1", WHOLE)
    folder.record(SAVE, rank=1, checked_revision=0)
    folder.ask(StoreManifest(10, manifest_of("step-1", WHOLE | change, revision=1), rank=0))
    note = folder.backups.note(SAVE.id)
    assert (note.rank, note.wrote, note.checked_revision) == (1, False, checked)


def test_only_a_save_that_was_written_here_displaces_another_of_its_name(folder):
    first = folder.saved("step-1", id="first")
    folder.ask(StoreManifest(10, SAVE))
    assert folder.backups.note(first).rank == 0
    folder.ask(StoreManifest(10, SAVE, rank=0))
    assert folder.backups.note(first).rank is None


def test_a_tidy_without_a_limit_only_sets_pointers(folder):
    folder.saved("step-1")
    folder.ask(Rotate(10, "run", {"latest": Pointer("step-1")}))
    assert folder.paths() == ["latest", "step-1/done", "step-1/w"]


def test_a_pin_takes_only_this_ranks_unchanged_files(folder):
    folder.saved("step-1")
    folder.ask(Pin(10, SAVE.id, 1, may_copy=True))
    assert folder.copied() == []
    folder.write("step-1", files("w", at=151))
    folder.ask(Pin(10, SAVE.id, 0, may_copy=True))
    assert folder.ask(Scan(0)).copies == {SAVE.id: {0: files("done")}}


def test_a_pin_that_must_copy_needs_room_and_copies_nothing_twice(folder, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(space, "free_and_total", lambda _: (26_999, 0))
    folder.saved("step-1")
    with pytest.raises(OSError, match="No space left"):
        folder.ask(Pin(10, SAVE.id, 0, may_copy=True))
    with pytest.raises(OSError, match="no links"):
        folder.ask(Pin(10, SAVE.id, 0, may_copy=False))
    for free in (27_000, 0):
        monkeypatch.setattr(space, "free_and_total", lambda _, free=free: (free, 0))
        folder.ask(Pin(10, SAVE.id, 0, may_copy=True))
    assert folder.ask(Scan(0)).copies == {SAVE.id: {0: WHOLE}}


def test_no_room_is_made_for_a_save_that_the_books_lack(folder):
    with pytest.raises(Refusal, match="lacks a save"):
        folder.ask(MakeRoom(10, SAVE.id, 0, is_needed=True))


def test_a_safe_save_keeps_only_its_own_copies_those_of_the_last_safe_one_and_later_ones(folder):
    folder.saved("step-1", copies=[0], was_safe=True)
    folder.write("step-2", WHOLE)
    folder.record(manifest_of("step-2"), copies=[0])
    folder.record(manifest_of("step-3"), copies=[0], rank=0)
    for step, was_safe in [(4, True), (5, False), (6, False), (7, True)]:
        folder.record(manifest_of(f"step-{step}"), copies=[0], was_safe=was_safe)
    folder.record(manifest_of("step-6", id="first"), copies=[0], was_safe=True)
    folder.ask(MarkSafe(10, "save-step-6"))
    assert folder.copied() == ["step-4", "step-6", "step-7"]
    assert folder.recorded() == ["step-1", "step-4", "step-5", "step-6", "step-7"]
    assert folder.backups.note("save-step-6").was_safe


def test_a_job_forgets_the_saves_that_are_void_abandoned_or_newer_but_never_its_base(folder):
    for step in (1, 2, 3, 4, 5):
        folder.saved(f"step-{step}", copies=[0], epoch=1 if step in (3, 4) else 10)
    begin = replace(
        BEGIN,
        tenant=Tenant("run", 11, "a", (Rollback(2, ""),)),
        start=replace(BEGIN.start, base="save-step-4"),
        name="step-4",
        abandoned=("step-2",),
        rescued=("save-step-5",),
    )
    folder.ask(begin)
    assert folder.recorded() == folder.copied() == ["step-1", "step-4"]
    assert sorted(os.listdir(folder.path / "aside")) == [".orch-sync-copies", "step-2"]
    assert os.listdir(folder.path / "aside/.orch-sync-copies") == ["save-step-5"]
    assert folder.backups.tenant() == begin.tenant


def test_a_save_without_copies_has_nothing_to_rescue(folder):
    folder.ask(replace(BEGIN, rescued=(folder.record(SAVE),)))
    assert folder.recorded() == [] and not (folder.path / "aside").exists()


def test_a_spare_drops_only_void_copies_and_keeps_its_own_job(folder):
    folder.saved("step-1", copies=[0], epoch=1)
    folder.saved("step-2", copies=[0])
    folder.ask(BeginAttempt(Tenant("other", 11, "a", (Rollback(2, ""),))))
    assert (folder.recorded(), folder.copied()) == (["step-1", "step-2"], ["step-2"])
    assert (folder.backups.tenant().run, folder.backups.start().run) == ("other", "run")


def test_an_attempt_begins_once_on_a_shared_disk_and_never_after_a_later_one(folder):
    folder.ask(BEGIN)
    folder.saved("step-1")
    folder.ask(replace(BEGIN, abandoned=("step-1",)))
    assert folder.recorded() == ["step-1"] and folder.paths() == ["step-1/done", "step-1/w"]
    with pytest.raises(Refusal, match="a later attempt"):
        folder.ask(BeginAttempt(TENANT))


@pytest.mark.parametrize("run", ["run", "other"])
def test_a_run_began_with_its_first_attempt(folder, run):
    folder.ask(replace(BEGIN, start=replace(BEGIN.start, run=run)))
    start = folder.backups.start()
    assert start.began_ns == folder.backups.time_of("alive")
    assert start.run_began_ns == (7 if run == "run" else start.began_ns)


def test_leftovers_are_what_jobs_began_here_and_never_finished(folder):
    folder.saved("step-1")
    folder.record(manifest_of("step-2"))
    for name, at in [("step-2", 150), ("step-3", 300), ("step-4", 300)]:
        folder.write(name, files("w", at=at))
    folder.backups.set_start(replace(START, leftovers={"step-3": 5}))
    folder.write(folder.backups.folder, {"failed": file(0, at=200)})
    folder.ask(replace(BEGIN, name="step-5"))
    assert folder.backups.start().leftovers == {"step-2": 150 * SECOND, "step-3": 5}


@pytest.mark.parametrize(("tenant", "is_released"), [("run", True), ("", True), ("later", False)])
def test_a_release_keeps_the_manifests_of_checkpoints_that_are_still_there(folder, tenant, is_released):
    folder.backups.set_tenant(Tenant(tenant))
    folder.saved("step-1", copies=[0])
    folder.record(manifest_of("step-2"), copies=[0])
    folder.ask(Release("run"))
    both = ["step-1", "step-2"]
    assert (folder.recorded(), folder.copied()) == ((["step-1"], []) if is_released else (both, both))


def test_a_first_claim_makes_the_books(tmp_path):
    series = replace(SERIES, folder=str(tmp_path / "new/out"))
    assert handlers.answer(series, Claim(1, "run", "a")) == "a"
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="cannot create .*/file/.orch-sync-copies: Not a directory"):
        handlers.answer(replace(series, folder=str(tmp_path / "file")), Claim(1, "run", "a"))


def test_books_that_the_job_deleted_begin_anew_with_its_first_save(tmp_path):
    folder = Disk(tmp_path / "out")
    os.rmdir(folder.backups.folder)
    for step, at in [(1, 50), (2, 150), (3, 160)]:
        folder.write(f"step-{step}", files("w", at=at))
    for start in (START, BEGIN.start):
        folder.ask(ReopenStore(TENANT, start, "step-1"))
    assert folder.backups.start() == replace(START, began_ns=150 * SECOND, run_began_ns=150 * SECOND)
    assert folder.backups.tenant() == TENANT


@pytest.mark.parametrize(("epoch", "is_reopened"), [(10, True), (11, False)])
def test_books_are_not_reopened_under_a_later_tenant(tmp_path, epoch, is_reopened):
    folder = Disk(tmp_path)
    folder.backups.set_tenant(Tenant("run", epoch))
    folder.ask(ReopenStore(TENANT, START, ""))
    assert bool(folder.backups.start()) == is_reopened


def test_a_sign_of_life_makes_way_for_the_job(folder, monkeypatch):
    monkeypatch.setattr(space, "free_and_total", lambda _: (0, 0))
    folder.saved("step-1", copies=[0])
    handlers.heartbeat(folder.series, "a", 10, is_job_running=True)
    assert folder.copied() == []


def test_a_pin_needs_no_room_and_leaves_copies_of_three_saves(folder, monkeypatch):
    monkeypatch.setattr(space, "free_and_total", lambda _: (0, 0))
    for step in (1, 2, 3, 4):
        folder.ask(Pin(10, folder.saved(f"step-{step}"), 0, may_copy=False))
    assert folder.copied() == ["step-2", "step-3", "step-4"]


def test_a_claim_takes_back_a_containers_folder_and_a_pin_the_whole_save(tmp_path, monkeypatch):
    taken = []
    monkeypatch.setattr(ownership, "reclaim", lambda _, places, deep: taken.append((*places, deep)))
    folder = Disk(tmp_path, container=Container(image="i"))
    folder.ask(Claim(10, "run", "a"))
    folder.ask(Pin(10, folder.saved("step-1"), 0, may_copy=False))
    assert taken == [(str(tmp_path), False), (str(tmp_path / "step-1"), True)]
