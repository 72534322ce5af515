"""Which saves a name stands for, and whose work a change is."""

from dataclasses import replace

import pytest

from orchestrator.node.checkpoints.chooser.candidates import Candidate, CandidateFinder, LiveHistory
from orchestrator.node.protocol.checkpoints import CheckpointScan
from orchestrator.node.protocol.copying import AttemptStart, Pointer, Rollback, Tenant
from tests.checkpoints.kit import (
    FOLDER,
    LINK,
    NO_DONE,
    SERIES,
    START,
    TRAINING,
    WHOLE,
    catalog_of,
    file,
    files,
    manifest_of,
    noted,
    scan,
    writer_of,
)

SAVE = manifest_of("step-1")
RANK_0, RANK_1 = (replace(START, disks=(0, 1), rank=rank) for rank in (0, 1))
NEXT = replace(START, attempt=2, epoch=11)
POINTED = replace(SERIES, done="../latest")
BARE = files("w")
SMALL = files("w", "done", size=100)
BY_JOB, BY_USER = 170, 300  # seconds


def candidates(name="step-1", series=SERIES, watched=None, members=None, **scans):
    return CandidateFinder(catalog_of(series, members, **scans), watched).candidates(name)


def flaw_of(*arguments, **more):
    [candidate] = candidates(*arguments, **more)
    return candidate.flaw.reason if candidate.flaw else ""


def changed(change, save=SAVE, truncated=(), **more):
    """Return rank 0's disk, on which some files of a recorded save have changed."""
    return noted(
        scan({save.name: CheckpointScan({**save.parts[0], **change}, truncated=truncated)}, **more), save, rank=0
    )


# Saves without a manifest.


def test_a_new_save_gets_a_manifest_of_its_attempt():
    a = scan({"step-1": CheckpointScan(WHOLE, planned_steps=7)}, start=RANK_0, pointers={"latest": Pointer("1", True)})
    b = scan({"step-1": files("v")}, start=RANK_1, pointers={"latest": Pointer("")})
    [found] = candidates(b=b, a=a)
    expected = manifest_of("step-1", WHOLE, files("v"), planned_steps=7, pointers={"latest": Pointer("1", True)})
    assert found == Candidate(replace(expected, id=found.manifest.id))
    assert candidates(a=a, b=b)[0].manifest.id == found.manifest.id


def test_two_attempts_parts_of_one_name_are_two_saves_and_the_later_comes_first():
    found = candidates(a=scan({"step-1": WHOLE}), b=scan({"step-1": WHOLE}, start=NEXT))
    assert [(each.manifest.epoch, each.manifest.writers) for each in found] == [(11, {0: "b"}), (10, {0: "a"})]
    assert found[0].manifest.id != found[1].manifest.id


def test_an_empty_folder_is_the_jobs_and_has_no_part():
    [found] = candidates(a=scan({"step-1": {}}))
    assert (found.manifest.run, found.manifest.parts, found.manifest.planned_steps) == ("run", {}, 0)


def test_a_save_of_an_earlier_release_has_the_training_that_it_recorded():
    old = {"rate": "old"}
    for start, training in [(START, TRAINING), (AttemptStart(disks=(0,)), old), (None, old)]:
        [found] = candidates(a=scan({"step-1": WHOLE}, start=start, old_training=old))
        assert found.manifest.training == training


def test_an_empty_folder_on_a_disk_without_a_job_is_no_attempts():
    [found] = candidates(a=scan({"step-1": {}}, start=None))
    assert (found.manifest.run, found.manifest.parts) == ("", {})


def test_a_missing_shard_is_named_before_what_a_template_lacks():
    disk = scan({"step-1": files("trainer_state.json", "model-1-of-2.bin")})
    assert flaw_of(series=replace(SERIES, layout="trainer"), a=disk) == "it has 1 of the 2 files model-*.bin"


def test_a_frameworks_marker_finishes_a_save_without_done():
    [found] = candidates(series=NO_DONE, a=scan({"step-1": files("w", ".metadata")}))
    assert (found.flaw, found.manifest.markers) == (None, 1)


def test_a_save_that_was_given_up_is_no_candidate():
    assert candidates(a=writer_of(SAVE, tenant=Tenant(cuts=(Rollback(11, ""),)))) == []


@pytest.mark.parametrize(
    ("found", "start", "rank", "count"),
    [
        (files("w", "done", at=BY_USER), NEXT, None, 2),
        ({**WHOLE, "done": file(at=BY_USER)}, NEXT, None, 1),
        (files("w", "done", at=BY_USER), START, None, 1),
        (files("w", "done", at=BY_USER), NEXT, 0, 1),
        ({"link": LINK, "done": file(at=BY_USER)}, None, None, 2),
    ],
    ids=["unrelated", "one same file", "its writer", "in the books", "only a link is the same"],
)
def test_files_are_another_save_unless_something_ties_them_to_the_recorded_one(found, start, rank, count):
    save = manifest_of("step-1", {**WHOLE, "link": LINK})
    assert len(candidates(a=noted(scan({"step-1": found}, start=start), save, rank))) == count


@pytest.mark.parametrize(
    ("outcomes", "quiet_times", "counts"),
    [
        (("succeeded", "succeeded"), None, True),
        (("succeeded", ""), None, False),
        (("", ""), {"step-1": 10}, True),
        (("", ""), {}, False),
        (("", "failed"), {"step-1": 10}, False),
    ],
)
def test_a_save_without_a_marker_needs_success_or_rest_on_every_disk(outcomes, quiet_times, counts):
    a = scan({"step-1": BARE}, start=RANK_0, outcome=outcomes[0])
    b = scan(start=RANK_1, outcome=outcomes[1])
    assert (
        flaw_of(series=NO_DONE, watched=None if quiet_times is None else LiveHistory(quiet_times), a=a, b=b) == ""
    ) == counts


def test_a_save_that_was_not_watched_yet_has_not_rested():
    assert "nothing shows" in flaw_of(watched=LiveHistory({}), a=scan({"step-1": WHOLE}))


def test_a_rank_without_a_part_is_missed_where_the_names_show_it():
    a = scan({"step-1": files("shard-0", "done")}, start=RANK_0)
    assert flaw_of(a=a, b=scan(start=RANK_1)) == "some node's part of it is missing"


def test_only_a_recorded_save_shows_that_a_lost_disk_had_no_part():
    a = scan({"step-1": WHOLE, "step-2": WHOLE}, start=RANK_0)
    reused = scan(start=replace(NEXT, rank=1))
    assert "rank 1's disk is out of reach" in flaw_of("step-2", a=a, b=reused)
    assert flaw_of("step-2", a=noted(a, SAVE, rank=0), b=reused) == ""


def test_success_proves_nothing_while_a_disk_is_out_of_reach():
    a = scan({"step-2": files("w", size=20_000)}, start=RANK_0, outcome="succeeded")
    assert "nothing shows" in flaw_of("step-2", NO_DONE, a=noted(a, manifest_of("step-1", BARE, markers=0)))


@pytest.mark.parametrize(("on_b", "counts"), [("step-3", True), ("step-1", False)])
def test_a_save_is_followed_once_every_writer_has_begun_a_later_one(on_b, counts):
    a = scan({"step-2": BARE, "step-3": BARE, "step-4": BARE}, start=RANK_0)
    b = scan({"step-2": BARE, on_b: files("w", size=1)}, start=RANK_1)
    assert (flaw_of("step-2", NO_DONE, a=a, b=b) == "") == counts


def test_a_first_save_is_compared_with_the_next_that_has_files():
    found = {"step-1": files("w", size=100), "step-2": {}, "step-3": BARE}
    assert "smaller than the one after" in flaw_of(series=NO_DONE, a=scan(found))


@pytest.mark.parametrize(
    ("change", "is_compared"),
    [
        ({}, True),
        ({"run": "other", "attempt": 0}, True),
        ({"epoch": 9}, True),
        ({"epoch": 9, "run": "other"}, False),
        ({"epoch": 9, "attempt": 0}, False),
        ({"epoch": 9, "writers": {}}, False),
        ({"nodes": 3}, False),
        ({"world_size": 8}, False),
        ({"flaw": "truncated"}, False),
        ({"name": "step-3"}, False),
        ({"parts": {0: WHOLE, 1: WHOLE}}, False),
    ],
)
def test_a_save_is_compared_only_with_an_earlier_one_of_its_run_on_as_many_nodes(change, is_compared):
    a = noted(scan({"step-2": SMALL}), replace(SAVE, **change))
    assert flaw_of("step-2", a=a) == ("it is smaller than the one before, so it may be unfinished" * is_compared)


def test_two_saves_of_unknown_runs_are_not_compared():
    a = scan({"step-2": SMALL}, start=replace(START, run=""))
    assert flaw_of("step-2", a=noted(a, replace(SAVE, run="", epoch=9))) == ""


@pytest.mark.parametrize(("first", "second", "counts"), [(WHOLE, SMALL, True), (SMALL, WHOLE, False)])
def test_a_save_is_compared_with_the_one_just_before_it(first, second, counts):
    only_new = scan({"step-3": SMALL})
    recorded = noted(noted(only_new, manifest_of("step-1", first)), manifest_of("step-2", second))
    in_folder = scan({"step-0": first, "step-1": first, "step-2": second, "step-3": SMALL})
    shapes = {f"step-{step}": {0: (2, 2 * each["w"].size)} for step, each in enumerate([first, first, second, SMALL])}
    verdicts = [
        flaw_of("step-3", a=recorded),
        flaw_of("step-3", a=in_folder),
        flaw_of("step-3", watched=LiveHistory({"step-3": 1}, shapes), a=only_new),
    ]
    assert [not verdict for verdict in verdicts] == [counts] * 3


def test_a_save_is_not_compared_with_what_its_attempt_found_there():
    assert flaw_of("step-2", a=scan({"step-1": WHOLE, "step-2": SMALL}, start=replace(START, base="x"))) == ""


def test_a_save_needs_the_marker_that_the_one_before_had():
    a = noted(scan({"step-2": WHOLE}), SAVE)
    assert flaw_of("step-2", NO_DONE, a=a) == "it lacks the file that was written last in the one before"


@pytest.mark.parametrize(
    ("series", "pointers", "reason"),
    [
        (POINTED, {"latest": Pointer("step-2")}, ""),
        (POINTED, {"latest": Pointer("step-2", is_ours=True)}, "latest does not name it"),
        (POINTED, {"last_checkpoint": Pointer("step-2")}, "latest does not name it"),
        (POINTED, {"latest": Pointer("step-3")}, "nothing shows"),
        (NO_DONE, {"latest": Pointer("step-1"), "last_checkpoint": Pointer("step-2")}, ""),
        (NO_DONE, {"latest": Pointer("step-1"), "last_checkpoint": Pointer("step-3")}, "nothing shows"),
        (NO_DONE, {"latest": Pointer("step-1")}, "the pointer beside it does not name it"),
        (NO_DONE, {}, "nothing shows"),
    ],
)
def test_only_the_jobs_own_pointer_vouches_for_a_save(series, pointers, reason):
    said = flaw_of("step-2", series, a=scan({"step-2": BARE}, start=RANK_0, pointers=pointers), b=scan(start=RANK_1))
    assert said.startswith(reason) and bool(said) == bool(reason)


def test_files_that_the_user_brought_are_one_save_with_a_part_for_each_different_member():
    brought = scan({"step-1": files("w", at=BY_USER)}, tenant=Tenant(epoch=10))
    other = scan({"step-1": files("v")}, start=None)
    spare = scan({"step-1": files("u")}, start=None)
    [found] = candidates(series=NO_DONE, members="eabc", e=scan(), a=brought, b=brought, c=other, spare=spare)
    assert (found.flaw, found.manifest.run, found.manifest.epoch) == (None, "", 11)
    assert found.manifest.writers == {1: "a", 3: "c"}


@pytest.mark.parametrize(("cuts", "writers"), [((), [{0: "spare"}]), ((Rollback(1, ""),), [])])
def test_what_only_a_spare_has_counts_unless_work_has_been_given_up(cuts, writers):
    found = candidates(members="a", a=scan(tenant=Tenant(cuts=cuts)), spare=scan({"step-1": WHOLE}, start=None))
    assert [each.manifest.writers for each in found] == writers


def test_of_a_templates_file_that_was_brought_twice_the_longer_counts():
    whole = files("model.safetensors", "trainer_state.json")
    broken = CheckpointScan(files("model.safetensors", size=5) | files("rng"), truncated=("model.safetensors",))
    disks = {"a": scan({"step-1": whole}, start=None), "b": scan({"step-1": broken}, start=None)}
    [found] = candidates(series=replace(SERIES, layout="trainer"), **disks)
    assert (found.flaw, found.manifest.parts) == (None, {0: whole, 1: files("rng")})
    assert flaw_of(series=NO_DONE, **disks) == "rank 1's model.safetensors is cut short"


@pytest.mark.parametrize(("start", "processes"), [(START, 4), (None, 2)])
def test_shards_are_counted_for_the_job_that_wrote_them_or_else_for_the_next(start, processes):
    found = {"step-1": files("trainer_state.json", "global_step1/zero_pp_rank_0_optim_states.pt")}
    catalog = catalog_of(replace(SERIES, layout="trainer"), a=scan(found, start=start))
    assert (
        CandidateFinder(catalog, world_size=2).candidates("step-1")[0].flaw.reason.endswith(f"the job has {processes}")
    )


# Saves with a manifest.


@pytest.mark.parametrize(
    "disk",
    [
        writer_of(SAVE),
        changed({"empty": FOLDER}),
        changed(files("w.tmp", at=BY_USER)),
        changed(files("w", at=BY_USER), truncated=("w",)),
        changed(files("w", at=BY_JOB)),
        changed(files("extra", at=BY_JOB), start=NEXT),
        changed(files("extra", at=BY_JOB), truncated=("extra",)),
        noted(scan({"step-1": WHOLE | files("w", at=BY_USER)}), SAVE, rank=0, checked_revision=-1),
        noted(scan({"step-1": WHOLE | files("w", at=BY_USER)}), SAVE),
        noted(scan({"step-1": WHOLE | files("w", at=120)}), SAVE, rank=0, wrote=False),
    ],
    ids=[
        "unchanged",
        "an empty folder",
        "a draft",
        "damaged later",
        "half saved again",
        "a later attempt's extra",
        "a torn extra",
        "of an older revision",
        "not in place",
        "another node's clock",
    ],
)
def test_a_save_stands_as_it_was_recorded(disk):
    assert candidates(a=disk) == [Candidate(SAVE, is_recorded=True)]


@pytest.mark.parametrize(
    ("change", "start"),
    [
        (files("w", at=BY_USER), START),
        (files("notes", at=BY_USER), START),
        (files("w", at=120), START),
        (files("w", at=BY_JOB), replace(START, run="")),
        (files("w", at=BY_JOB), None),
    ],
    ids=["after the job", "a new file", "an older file", "an earlier release's job", "no job"],
)
def test_the_users_file_wins(change, start):
    edited = replace(SAVE, revision=1, parts={0: WHOLE | change})
    assert candidates(a=changed(change, start=start)) == [Candidate(edited, is_recorded=True, edited=tuple(change))]


def test_an_edit_of_another_ranks_file_takes_its_place_for_all():
    save = manifest_of("step-1", WHOLE, files("v"))
    [found] = candidates(a=changed(files("v"), save))
    assert found.manifest == save
    [found] = candidates(a=changed(files("v", at=BY_USER), save))
    assert found.manifest.parts == {0: WHOLE | files("v", at=BY_USER)}


@pytest.mark.parametrize(
    ("quiet_seconds", "size", "more", "edited"),
    [
        (5, 9000, {}, ("w",)),
        (4.9, 9000, {}, ()),
        (5, 100, {}, ()),
        (5, 9000, {"truncated": ("w",)}, ()),
        (5, 9000, {"outcome": "failed"}, ()),
    ],
)
def test_a_change_beside_a_running_job_is_a_repair_if_it_is_whole_and_rests_five_seconds(
    quiet_seconds, size, more, edited
):
    save = manifest_of("step-1", files("w", "v", "done"))
    disk = changed(files("w", "new", size=size, at=BY_JOB), save, **more)
    assert [each.edited for each in candidates(watched=LiveHistory({"step-1": quiet_seconds}), a=disk)] == [edited]


@pytest.mark.parametrize("change", [files("extra", size=1, at=BY_JOB), files("w", size=9001, at=BY_JOB)])
def test_a_save_grows_by_what_its_attempt_adds(change):
    grown = replace(SAVE, revision=1, parts={0: WHOLE | change})
    assert candidates(a=changed(change)) == [Candidate(grown, is_recorded=True)]


def test_a_file_that_grew_and_is_torn_spoils_the_save_until_it_is_whole():
    [spoilt] = candidates(a=changed(files("w", size=9001, at=BY_JOB), truncated=("w",)))
    assert spoilt.manifest.flaw == spoilt.flaw.reason == "rank 0's w is cut short"
    [mended] = candidates(a=changed(files("w", size=9002, at=171), spoilt.manifest))
    assert (mended.flaw, mended.manifest.flaw, mended.manifest.revision) == (None, "", 2)


def test_a_flawed_save_is_judged_again_while_its_attempt_is_known():
    flawed = replace(SAVE, flaw="truncated")
    assert flaw_of(a=writer_of(flawed)) == ""
    assert flaw_of(a=writer_of(flawed, start=NEXT)) == "truncated"
    assert flaw_of(a=writer_of(replace(flawed, markers=0), start=RANK_0)) == "truncated"


def test_a_torn_extra_spoils_a_save_that_no_marker_had_finished():
    disk = changed(files("extra", at=BY_JOB), manifest_of("step-1", BARE, markers=0), truncated=("extra",))
    assert flaw_of(series=NO_DONE, a=disk) == "rank 0's extra is cut short"


@pytest.mark.parametrize(("truncated", "reason"), [((), ""), (("v",), "rank 1's v is cut short")])
def test_a_part_that_comes_late_belongs_to_the_save(truncated, reason):
    b = scan({"step-1": CheckpointScan(files("v"), truncated=truncated)}, start=RANK_1)
    [found] = candidates(a=writer_of(SAVE, start=RANK_0), b=b)
    assert found.manifest == manifest_of("step-1", WHOLE, files("v"), revision=1, flaw=reason)


@pytest.mark.parametrize(
    ("other", "rank", "revision"),
    [(replace(SAVE, id="other"), 1, 0), (replace(SAVE, id="other"), None, 1), (SAVE, 1, 1)],
)
def test_a_late_part_belongs_to_the_save_unless_the_books_give_it_to_another(other, rank, revision):
    b = noted(scan({"step-1": files("v")}, start=RANK_1), other, rank, checked_revision=-1)
    found = candidates(a=writer_of(SAVE, start=RANK_0), b=b)
    assert [each.manifest.revision for each in found if each.manifest.id == SAVE.id] == [revision]


def test_a_late_marker_is_counted():
    save = manifest_of("step-1", WHOLE, BARE)
    b = noted(scan({"step-1": WHOLE}, start=RANK_1), save)
    assert candidates(a=writer_of(save, start=RANK_0), b=b)[0].manifest.markers == 2


def test_a_save_may_grow_after_its_pointer_has_gone_or_a_disk_is_lost():
    disk = changed(files("w", size=9001, at=BY_JOB), start=RANK_0)
    [found] = candidates(series=POINTED, a=disk)
    assert (found.flaw, found.manifest.revision, found.manifest.markers) == (None, 1, 1)


@pytest.mark.parametrize("start", [START, NEXT])
def test_a_name_that_is_saved_anew_is_a_second_save(start):
    save = manifest_of("step-1", {**WHOLE, "empty": FOLDER})
    again = files("w", "done", at=BY_JOB)
    new, old = candidates(a=changed(again, save, start=start))
    assert (new.manifest.parts, new.manifest.writers) == ({0: {**again, "empty": FOLDER}}, {0: "a"})
    assert (new.manifest.epoch, new.is_recorded, old) == (start.epoch, False, Candidate(save, is_recorded=True))


def test_a_second_save_of_a_name_must_be_no_smaller_though_a_later_one_follows():
    disk = changed(files("w", "done", size=100, at=BY_JOB))
    disk.found["step-2"] = CheckpointScan(WHOLE)
    assert [each.manifest for each in candidates(a=disk)] == [SAVE]


def test_a_second_save_of_a_name_needs_the_marker_of_the_first():
    save = manifest_of("step-1", files("w", ".metadata"))
    assert [each.manifest for each in candidates(series=NO_DONE, a=changed(files("w", "v", at=BY_JOB), save))] == [save]


@pytest.mark.parametrize(("size", "count"), [(9000, 2), (8999, 1)])
def test_neither_the_old_pointer_nor_the_old_rename_proves_a_second_save(size, count):
    found = CheckpointScan(files("w", size=size, at=BY_JOB), was_renamed=True)
    disk = noted(scan({"step-1": found}, pointers={"latest": Pointer("1")}), manifest_of("step-1", BARE), rank=0)
    assert len(candidates(series=POINTED, a=disk)) == count


def test_a_second_save_has_only_the_latest_attempts_parts():
    again = files("w", "done", at=BY_JOB)
    new, _ = candidates(a=changed(files("w", at=160)), b=changed(again, start=NEXT))
    assert (new.manifest.epoch, new.manifest.writers, new.manifest.parts) == (11, {0: "b"}, {0: again})


def test_the_files_of_a_second_save_do_not_change_the_first():
    second = manifest_of("step-1", files("w", "done", "more", at=BY_JOB), id="second")
    found = candidates(a=noted(writer_of(second), SAVE))
    assert [each.manifest for each in found] == [second, SAVE]


def test_a_pointer_that_comes_after_the_recording_is_added_once():
    pointers = {"latest": Pointer("step-1")}
    [found] = candidates(a=writer_of(SAVE, pointers=pointers))
    assert found.manifest == replace(SAVE, revision=1, pointers=pointers)
    assert candidates(a=writer_of(found.manifest, pointers=pointers)) == [found]
    assert candidates(a=changed(files("w", at=BY_JOB), pointers=pointers))[0].manifest == SAVE
