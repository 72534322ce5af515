"""What the disks hold together, and how they are asked for it."""

from dataclasses import replace

import pytest

from orchestrator.node.checkpoints.manifests import fileinfo
from orchestrator.node.checkpoints.manifests.catalog import Catalog, is_beyond, is_rolled_back, was_written_by_job
from orchestrator.node.checkpoints.pool import Answers, NodeFailed, scan_disks
from orchestrator.node.protocol.checkpoints import Scan
from orchestrator.node.protocol.copying import AttemptStart, Rollback, Tenant
from tests.checkpoints.kit import (
    FOLDER,
    LINK,
    SECOND,
    SERIES,
    START,
    WHOLE,
    ScriptedPool,
    catalog_of,
    file,
    files,
    manifest_of,
    noted,
    scan,
    writer_of,
)

SAVE = manifest_of("step-1")


@pytest.mark.parametrize("revisions", [(1, 2), (2, 1)])
def test_the_latest_revision_of_a_manifest_counts(revisions):
    a, b = (noted(scan(), replace(SAVE, revision=revision)) for revision in revisions)
    assert catalog_of(a=a, b=b).manifests[SAVE.id].revision == 2


def test_a_known_manifest_counts_only_while_some_disk_has_a_note_of_it():
    disk = replace(noted(scan({"step-3": WHOLE}), SAVE), manifests=[])
    catalog = Catalog(SERIES, {"a": disk}, ["a", "away"], known=[SAVE, manifest_of("step-2")])
    assert (catalog.manifests, catalog.names, catalog.members) == ({SAVE.id: SAVE}, ["step-1", "step-3"], ["a"])


def test_the_last_twenty_cuts_of_all_disks_are_kept():
    cuts = tuple(Rollback(epoch, "") for epoch in range(25))
    catalog = catalog_of(a=scan(tenant=Tenant(cuts=cuts[10:])), b=scan(tenant=Tenant(cuts=cuts[:15])))
    assert catalog.cuts == cuts[5:]


def test_the_last_epoch_is_the_highest_of_any_tenant_or_save():
    assert catalog_of().last_epoch == 0
    assert catalog_of(a=writer_of(SAVE), b=scan(tenant=Tenant(epoch=9))).last_epoch == 10
    assert catalog_of(a=writer_of(SAVE), b=scan(tenant=Tenant(epoch=11))).last_epoch == 11


def test_the_last_start_is_a_members():
    disks = {"a": scan(start=None), "b": scan(), "spare": scan(start=AttemptStart(epoch=99))}
    assert catalog_of(members="ab", **disks).last_start == START
    assert catalog_of(members="", **disks).last_start == AttemptStart()


def test_the_books_know_better_than_the_manifest_whose_files_a_node_has():
    catalog = catalog_of(a=noted(scan(), SAVE, rank=1), b=scan())
    assert [catalog.rank_at(node, SAVE) for node in "ab"] == [1, None]
    assert catalog_of(a=scan()).rank_at("a", SAVE) == 0


def test_copies_come_first_among_a_files_sources_and_changed_files_are_none():
    save = manifest_of("step-1", {"w": file(), "link": LINK, "empty": FOLDER})
    stale = replace(noted(scan({"step-1": files("w", at=151)}), save), copies={save.id: {0: files("w", "x", at=9)}})
    catalog = catalog_of(stale=stale, a=writer_of(save), b=noted(scan(), save, copies=[0]))
    assert catalog.sources(save) == {(0, "w"): [("b", True), ("a", False)]}
    assert catalog.holders(save) == ["a", "b"]


def test_a_file_that_several_ranks_wrote_is_a_source_only_for_the_rank_that_the_books_name():
    save = manifest_of("step-1", files("both", "w"), files("both"))
    found = {"step-1": files("both", "w", "extra")}
    catalog = catalog_of(x=noted(scan(found), save, rank=1), y=noted(scan(found), save, rank=2), z=scan(found))
    nodes = {key: "".join(source.node for source in each) for key, each in catalog.sources(save).items()}
    assert nodes == {(0, "both"): "y", (0, "w"): "xyz", (1, "both"): "x"}


def test_a_missing_file_is_named_with_its_writer():
    catalog = catalog_of(a=writer_of(SAVE))
    assert catalog.missing(SAVE) == ""
    assert catalog.missing(manifest_of("step-1", WHOLE, files("v"))).endswith("has rank 1's v, which b wrote")
    assert catalog.missing(manifest_of("step-2", files(""), writers={})) == "no node within reach has rank 0's file"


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
    assert catalog_of(a=a, b=b).kept(SAVE) == kept


@pytest.mark.parametrize(("nodes", "kept"), [(1, "alone"), (2, "shared")])
def test_one_disk_of_several_nodes_is_shared_storage(nodes, kept):
    assert catalog_of(a=writer_of(SAVE, start=replace(START, nodes=nodes))).kept(SAVE) == kept


def test_a_save_is_kept_only_as_well_as_its_worst_kept_file():
    half = scan({"step-1": files("w")}, start=None)
    assert catalog_of(a=half).kept(SAVE) == "incomplete"
    assert catalog_of(a=writer_of(SAVE), b=half).kept(SAVE) == "shared"
    assert catalog_of(a=writer_of(SAVE)).kept(replace(SAVE, flaw="truncated")) == "incomplete"


@pytest.mark.parametrize(
    ("name", "epoch", "expected"),
    [("step-6", 9, True), ("step-6", 10, False), ("step-5", 9, False), ("step-4", 9, False)],
)
def test_a_cut_voids_the_earlier_saves_beyond_it(name, epoch, expected):
    assert is_rolled_back(SERIES, [Rollback(1, ""), Rollback(10, "step-5")], name, epoch) is expected


def test_another_name_for_the_same_step_is_in_the_way_too():
    assert is_beyond(SERIES, "step-05", "step-5") and is_beyond(SERIES, "step-0", "")
    assert not is_beyond(SERIES, "step-5", "step-5")


def test_a_job_wrote_from_its_first_nanosecond_to_its_last():
    times = (100 * SECOND - 1, 100 * SECOND, 200 * SECOND, 200 * SECOND + 1)
    assert [was_written_by_job(scan(), time) for time in times] == [False, True, True, False]
    assert was_written_by_job(scan(ended_ns=None), times[-1])
    assert not was_written_by_job(scan(start=None), times[1])


def test_a_saves_times_are_those_of_its_files():
    part = {"a": file(at=3), "b": file(at=5), "link": LINK}
    assert (fileinfo.oldest_ns(part), fileinfo.newest_ns(part)) == (3 * SECOND, 5 * SECOND)
    assert (fileinfo.oldest_ns({}), fileinfo.newest_ns({}), fileinfo.saved_at({})) == (0, 0, 0)
    assert fileinfo.saved_at({2: files("w"), 1: part}) == 5


def test_a_rank_gets_its_own_file_or_else_the_lowest_ranks():
    parts = {0: files("a"), 1: files("a", "b"), 2: files("b")}
    assert [fileinfo.writers_for(parts, rank) for rank in (1, 2, 3)] == [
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
    pool.replies = {("a", Scan): writer_of(SAVE), ("b", Scan): scan(), ("c", Scan): OSError("down")}
    knowing = Scan(3, {SAVE.id: 0})
    assert list(scan_disks(pool, SERIES, "ab", "bc", newest=3).scans) == ["a", "b"]
    assert pool.take(Scan) == [("a", Scan(3)), ("b", knowing), ("c", knowing)]
    with pytest.raises(NodeFailed, match="c: down"):
        scan_disks(pool, SERIES, "ac", newest=3, known=[SAVE])
    assert pool.take(Scan) == [("a", knowing), ("c", knowing)]
