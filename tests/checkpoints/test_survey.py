"""What the disks hold together, and how they are asked for it."""

from dataclasses import replace

import pytest

from orchestrator.node.checkpoints import stamps
from orchestrator.node.checkpoints.pool import Answers, NodeFailed, take_survey
from orchestrator.node.checkpoints.survey import Survey, is_beyond, is_void, was_written_by_job
from orchestrator.node.protocol.checkpoints import Cut, Look, Start, Tenant
from tests.checkpoints.kit import (
    FOLDER,
    LINK,
    SECOND,
    SERIES,
    START,
    WHOLE,
    ScriptedPool,
    file,
    files,
    holding,
    manifest_of,
    noted,
    survey_of,
    writer_of,
)

SAVE = manifest_of("step-1")


@pytest.mark.parametrize("revisions", [(1, 2), (2, 1)])
def test_the_latest_revision_of_a_manifest_counts(revisions):
    a, b = (noted(holding(), replace(SAVE, revision=revision)) for revision in revisions)
    assert survey_of(a=a, b=b).manifests[SAVE.id].revision == 2


def test_a_known_manifest_counts_only_while_some_disk_has_a_note_of_it():
    disk = replace(noted(holding({"step-3": WHOLE}), SAVE), manifests=[])
    survey = Survey(SERIES, {"a": disk}, ["a", "away"], known=[SAVE, manifest_of("step-2")])
    assert (survey.manifests, survey.names, survey.members) == ({SAVE.id: SAVE}, ["step-1", "step-3"], ["a"])


def test_the_last_twenty_cuts_of_all_disks_are_kept():
    cuts = tuple(Cut(epoch, "") for epoch in range(25))
    survey = survey_of(a=holding(tenant=Tenant(cuts=cuts[10:])), b=holding(tenant=Tenant(cuts=cuts[:15])))
    assert survey.cuts == cuts[5:]


def test_the_last_epoch_is_the_highest_of_any_tenant_or_save():
    assert survey_of().last_epoch == 0
    assert survey_of(a=writer_of(SAVE), b=holding(tenant=Tenant(epoch=9))).last_epoch == 10
    assert survey_of(a=writer_of(SAVE), b=holding(tenant=Tenant(epoch=11))).last_epoch == 11


def test_the_last_start_is_a_members():
    disks = {"a": holding(start=None), "b": holding(), "spare": holding(start=Start(epoch=99))}
    assert survey_of(members="ab", **disks).last_start == START
    assert survey_of(members="", **disks).last_start == Start()


def test_the_books_know_better_than_the_manifest_whose_files_a_node_has():
    survey = survey_of(a=noted(holding(), SAVE, rank=1), b=holding())
    assert [survey.rank_at(node, SAVE) for node in "ab"] == [1, None]
    assert survey_of(a=holding()).rank_at("a", SAVE) == 0


def test_copies_come_first_among_a_files_sources_and_changed_files_are_none():
    save = manifest_of("step-1", {"w": file(), "link": LINK, "empty": FOLDER})
    stale = replace(noted(holding({"step-1": files("w", at=151)}), save), copies={save.id: {0: files("w", "x", at=9)}})
    survey = survey_of(stale=stale, a=writer_of(save), b=noted(holding(), save, copies=[0]))
    assert survey.sources(save) == {(0, "w"): [("b", True), ("a", False)]}
    assert survey.holders(save) == ["a", "b"]


def test_a_file_that_several_ranks_wrote_is_a_source_only_for_the_rank_that_the_books_name():
    save = manifest_of("step-1", files("both", "w"), files("both"))
    found = {"step-1": files("both", "w", "extra")}
    survey = survey_of(x=noted(holding(found), save, rank=1), y=noted(holding(found), save, rank=2), z=holding(found))
    nodes = {key: "".join(source.node for source in each) for key, each in survey.sources(save).items()}
    assert nodes == {(0, "both"): "y", (0, "w"): "xyz", (1, "both"): "x"}


def test_a_missing_file_is_named_with_its_writer():
    survey = survey_of(a=writer_of(SAVE))
    assert survey.missing(SAVE) == ""
    assert survey.missing(manifest_of("step-1", WHOLE, files("v"))).endswith("has rank 1's v, which b wrote")
    assert survey.missing(manifest_of("step-2", files(""), writers={})) == "no node within reach has rank 0's file"


@pytest.mark.parametrize(
    ("tenants", "ranks", "kept"),
    [
        ((Tenant("run", 10, "a"), Tenant("run", 10, "b")), (0, 0), "copied"),
        ((Tenant("run", 10, "a"), Tenant("run", 10, "a")), (0, 1), "alone"),
        ((Tenant(), Tenant()), (0, 1), "copied"),
        ((Tenant(), Tenant()), (1, 1), "alone"),
    ],
)
def test_two_nodes_on_one_disk_make_no_copy(tenants, ranks, kept):
    a, b = (
        writer_of(SAVE, tenant=tenant, start=replace(START, rank=rank, disks=(0, 1)))
        for tenant, rank in zip(tenants, ranks, strict=True)
    )
    assert survey_of(a=a, b=b).kept(SAVE) == kept


@pytest.mark.parametrize(("nodes", "kept"), [(1, "alone"), (2, "shared")])
def test_one_disk_of_several_nodes_is_shared_storage(nodes, kept):
    assert survey_of(a=writer_of(SAVE, start=replace(START, nodes=nodes))).kept(SAVE) == kept


def test_a_save_is_kept_only_as_well_as_its_worst_kept_file():
    half = holding({"step-1": files("w")}, start=None)
    assert survey_of(a=half).kept(SAVE) == "incomplete"
    assert survey_of(a=writer_of(SAVE), b=half).kept(SAVE) == "shared"
    assert survey_of(a=writer_of(SAVE)).kept(replace(SAVE, flaw="torn")) == "incomplete"


@pytest.mark.parametrize(
    ("name", "epoch", "expected"),
    [("step-6", 9, True), ("step-6", 10, False), ("step-5", 9, False), ("step-4", 9, False)],
)
def test_a_cut_voids_the_earlier_saves_beyond_it(name, epoch, expected):
    assert is_void(SERIES, [Cut(1, ""), Cut(10, "step-5")], name, epoch) is expected


def test_another_name_for_the_same_step_is_in_the_way_too():
    assert is_beyond(SERIES, "step-05", "step-5") and is_beyond(SERIES, "step-0", "")
    assert not is_beyond(SERIES, "step-5", "step-5")


def test_a_job_wrote_from_its_first_nanosecond_to_its_last():
    times = (100 * SECOND - 1, 100 * SECOND, 200 * SECOND, 200 * SECOND + 1)
    assert [was_written_by_job(holding(), time) for time in times] == [False, True, True, False]
    assert was_written_by_job(holding(ended_ns=None), times[-1])
    assert not was_written_by_job(holding(start=None), times[1])


def test_a_saves_times_are_those_of_its_files():
    part = {"a": file(at=3), "b": file(at=5), "link": LINK}
    assert (stamps.oldest_ns(part), stamps.newest_ns(part)) == (3 * SECOND, 5 * SECOND)
    assert (stamps.oldest_ns({}), stamps.newest_ns({}), stamps.saved_at({})) == (0, 0, 0)
    assert stamps.saved_at({2: files("w"), 1: part}) == 5


def test_a_rank_gets_its_own_file_or_else_the_lowest_ranks():
    parts = {0: files("a"), 1: files("a", "b"), 2: files("b")}
    assert [stamps.writers_for(parts, rank) for rank in (1, 2, 3)] == [
        {"a": 1, "b": 1},
        {"a": 0, "b": 2},
        {"a": 0, "b": 1},
    ]


def test_only_a_required_nodes_failure_is_raised():
    answers = Answers({"a": 1}, {"b": "down"})
    assert answers.require(["a"]) == {"a": 1}
    for nodes in (None, ["b"]):
        with pytest.raises(NodeFailed, match="b: down") as raised:
            answers.require(nodes)
        assert (raised.value.node, raised.value.reason) == ("b", "down")


def test_a_manifest_is_asked_of_one_disk_only_and_a_silent_spare_is_left_out():
    pool = ScriptedPool()
    pool.replies = {("a", Look): writer_of(SAVE), ("b", Look): holding(), ("c", Look): OSError("down")}
    knowing = Look(3, {SAVE.id: 0})
    assert list(take_survey(pool, SERIES, "ab", "bc", newest=3).holdings) == ["a", "b"]
    assert pool.take(Look) == [("a", Look(3)), ("b", knowing), ("c", knowing)]
    with pytest.raises(NodeFailed, match="c: down"):
        take_survey(pool, SERIES, "ac", newest=3, known=[SAVE])
    assert pool.take(Look) == [("a", knowing), ("c", knowing)]
