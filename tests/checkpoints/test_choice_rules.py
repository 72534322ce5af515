"""The chooser's rules, one by one, on surveys that are built by hand."""

from dataclasses import replace

import pytest

from orchestrator.node.checkpoints.chooser.choice import Choice, Criteria, belongs_to, choose
from orchestrator.node.protocol.copying import AttemptStart
from tests.checkpoints.kit import (
    NO_DONE,
    SERIES,
    START,
    WHOLE,
    catalog_of,
    files,
    manifest_of,
    noted,
    scan,
    writer_of,
)

ONE, TWO, THREE = (manifest_of(f"step-{step}") for step in (1, 2, 3))
RESTART = Criteria(replace(START, attempt=2, epoch=11))
NEW_RUN = Criteria(replace(START, run="new", epoch=11), is_new_run=True)
OTHER = replace(NEW_RUN, start=replace(NEW_RUN.start, training={"rate": "2"}))
REMOVED = "it has been removed"


def chosen(criteria=RESTART, series=SERIES, members=None, **scans):
    return choose(catalog_of(series, members, **scans), criteria)


def deleted(save, disk=None, **note):
    """Return a disk on which only the copy is left of what rank 0 had."""
    return noted(disk or scan(), save, rank=0, copies=[0], **note)


def test_the_newest_is_chosen_and_an_older_one_counts_only_if_it_can_be_had():
    assert chosen(a=writer_of(ONE, TWO)) == Choice(TWO, has_older=True, complete=[TWO, ONE])
    assert chosen(a=noted(writer_of(TWO), ONE)) == Choice(TWO, complete=[TWO, ONE])
    assert chosen(a=noted(writer_of(TWO, THREE), ONE)).has_older


def test_neither_another_training_nor_the_same_name_is_an_older_one():
    assert not chosen(NEW_RUN, a=writer_of(replace(ONE, training={"rate": "2"}), TWO)).has_older
    assert not chosen(a=noted(writer_of(TWO), replace(TWO, id="first", epoch=9), copies=[0])).has_older


def test_a_name_is_not_passed_over_if_an_earlier_save_of_it_is_taken():
    lost = manifest_of("step-1", files("v"), id="lost", epoch=11)
    choice = chosen(a=writer_of(ONE), b=noted(scan(), lost))
    assert (choice.manifest, choice.passed) == (ONE, {})


def test_a_rejected_checkpoint_is_given_up_and_is_a_loss_if_it_was_the_only_one():
    criteria = replace(RESTART, rejected="step-2")
    choice = chosen(criteria, a=writer_of(ONE, TWO))
    assert (choice.manifest, choice.given_up, choice.lost) == (ONE, ["step-2"], "")
    assert choice.passed == {"step-2": "two attempts in a row have failed while loading it"}
    assert chosen(criteria, a=writer_of(TWO)).lost == "step-2"


@pytest.mark.parametrize(
    ("disk", "series", "lost"),
    [
        (scan({"step-1": files("w")}), SERIES, ""),
        (scan({"step-1": files("w"), "step-2": {}}), SERIES, ""),
        (scan({"step-1": files("w"), "step-2": files("w")}), SERIES, "step-2"),
        (noted(scan(), ONE), SERIES, "step-1"),
        (scan({"step-1": files("w")}, start=None), SERIES, ""),
        (scan({"step-1": files("w")}, start=None), replace(SERIES, layout="trainer"), "step-1"),
        (scan({"step-1": files("w")}), replace(SERIES, layout="trainer"), ""),
    ],
)
def test_only_a_very_first_save_that_broke_off_is_no_loss(disk, series, lost):
    choice = chosen(series=series, a=disk)
    assert (choice.manifest, choice.lost, choice.complete) == (None, lost, disk.manifests)


def test_a_checkpoint_that_the_run_had_is_a_loss_though_no_disk_knows_of_it():
    criteria = replace(RESTART, had="step-2")
    passed = {"step-2": "the run had it, and no node within reach has it now"}
    assert chosen(criteria, a=scan()) == Choice(lost="step-2", passed=passed)
    assert chosen(criteria, a=noted(scan(), THREE)).lost == "step-3"
    assert chosen(criteria, a=writer_of(TWO)).lost == ""


def test_a_template_does_not_count_an_empty_file_as_weights():
    save = manifest_of("step-1", files("trainer_state.json") | files("model.safetensors", size=0))
    template = replace(SERIES, layout="trainer")
    assert chosen(series=template, a=writer_of(save)).passed == {"step-1": "it has no weights"}
    assert "no node within reach" in chosen(series=template, a=noted(scan(), save)).passed["step-1"]


def test_the_users_word_proves_a_save_but_mends_none():
    disk = scan({"step-1": files("w")})
    named = replace(RESTART, name="step-1")
    assert chosen(named, NO_DONE, a=disk).manifest.name == "step-1"
    assert chosen(RESTART, NO_DONE, a=disk).manifest is None
    assert chosen(named, SERIES, a=disk).manifest is None


@pytest.mark.parametrize("name", ["v0/step-1", "step-1"])
def test_a_checkpoint_may_be_named_without_its_folder(name):
    disk = writer_of(manifest_of("v0/step-1"), manifest_of("v0/step-2"))
    assert chosen(replace(RESTART, name=name), replace(SERIES, pattern="*/step-*"), a=disk).manifest.name == "v0/step-1"


def test_a_run_has_what_it_wrote_or_resumed_from_and_what_nobody_claims():
    catalog = catalog_of(a=scan(start=AttemptStart("next", base=ONE.id)), b=scan(), c=scan(start=None))
    assert [belongs_to(catalog, ONE, run) for run in ("run", "next", "other")] == [True, True, False]
    assert not belongs_to(catalog, TWO, "next") and belongs_to(catalog, replace(TWO, run=""), "next")
    assert chosen(replace(RESTART, of_run="run"), a=writer_of(ONE, replace(TWO, run="other"))).manifest == ONE


def test_another_training_in_the_members_folder_forbids_a_new_run():
    refusal = Choice(other=ONE, differences=["rate was 1, and is 2"])
    assert chosen(OTHER, a=writer_of(ONE, start=None), b=scan(start=None)) == refusal
    assert chosen(OTHER, a=noted(scan(), ONE)) == refusal
    assert chosen(OTHER, a=scan({"step-1": files("w")})).other is None


def test_another_training_is_ignored_by_a_restart_and_on_a_spare():
    assert chosen(replace(OTHER, is_new_run=False), a=writer_of(ONE)) == Choice(complete=[ONE])
    for save in (ONE, replace(ONE, run="")):
        assert chosen(OTHER, members="a", a=scan(start=None), spare=writer_of(save)) == Choice(complete=[save])


@pytest.mark.parametrize(
    ("wished", "last", "is_taken"),
    [
        ({"training": {}}, {}, True),
        ({"run": "run"}, {}, True),
        ({"base": ONE.id}, {}, True),
        ({}, {"base": ONE.id, "training": {"rate": "2"}}, True),
        ({}, {"base": ONE.id}, False),
        ({}, {"training": {"rate": "2"}}, False),
    ],
)
def test_a_save_that_was_brought_into_a_training_is_part_of_it(wished, last, is_taken):
    criteria = replace(OTHER, start=replace(OTHER.start, **wished))
    assert chosen(criteria, a=writer_of(ONE, start=replace(START, **last))).manifest == (ONE if is_taken else None)


def test_a_new_run_gives_up_what_the_user_removed_and_names_the_newest():
    choice = chosen(NEW_RUN, a=deleted(THREE, noted(writer_of(ONE), TWO, copies=[0])))
    assert (choice.manifest, choice.passed, choice.given_up) == (ONE, {"step-3": REMOVED}, ["step-3"])
    assert chosen(RESTART, a=deleted(THREE)).manifest == THREE


def test_a_checkpoint_that_the_job_rotated_away_was_not_removed_by_the_user():
    choice = chosen(NEW_RUN, a=deleted(ONE, scan({"step-2": files("w")})))
    assert (choice.manifest, choice.given_up) == (ONE, [])


def test_a_copy_alone_is_no_sign_of_a_removal():
    assert chosen(NEW_RUN, a=noted(scan(), ONE, copies=[0])).manifest == ONE
    assert chosen(NEW_RUN, a=deleted(ONE, scan({"step-1": files("w")}))).manifest == ONE
    assert chosen(NEW_RUN, a=deleted(ONE), b=scan({"step-1": WHOLE}, start=None)).manifest == ONE


@pytest.mark.parametrize(("rank", "wrote", "is_removed"), [(0, True, True), (0, False, False), (1, True, False)])
def test_a_checkpoint_is_removed_once_its_first_writer_has_lost_it(rank, wrote, is_removed):
    save = manifest_of("step-1", WHOLE, files("v"))
    emptied = noted(scan(start=None), save, rank, copies=[rank], wrote=wrote)
    choice = chosen(NEW_RUN, a=emptied, b=writer_of(save, rank=1 - rank, start=None))
    assert choice.passed == ({"step-1": REMOVED} if is_removed else {})


def test_an_older_checkpoint_that_the_user_removed_is_not_spoken_of():
    disk = noted(scan(), TWO, copies=[0])
    assert chosen(NEW_RUN, a=deleted(ONE, disk)) == Choice(TWO, complete=[TWO, ONE])


def test_the_choice_names_the_files_that_the_user_changed():
    disk = noted(scan({"step-1": WHOLE | files("w", at=300)}), ONE, rank=0)
    assert chosen(a=disk).edited == ("w",)
