"""What a watcher asks of the disks, for each thing that they show it."""

from dataclasses import replace

import pytest

from orchestrator.node.checkpoints.copier.replicator import Replicator
from orchestrator.node.checkpoints.pool import NodeFailed
from orchestrator.node.protocol.checkpoints import (
    Claim,
    DropNewLinks,
    Fetch,
    FileToFetch,
    LinkNewSave,
    MakeRoom,
    MarkSafe,
    Pin,
    Rotate,
    Scan,
    StoreManifest,
)
from orchestrator.node.protocol.copying import BeginAttempt, Pointer, Tenant
from orchestrator.node.protocol.runs import Checkpoint
from tests.checkpoints.kit import (
    SERIES,
    START,
    WHOLE,
    ScriptedPool,
    file,
    files,
    manifest_of,
    noted,
    scan,
    writer_of,
)

SAVE = manifest_of("step-1", files("w"))
DOWN = OSError("down")
UNFINISHED = files("w")


class Job(ScriptedPool):
    """An attempt whose members have a disk each, and whose spares have been asked to hold copies."""

    def __init__(self, members="a", spares="", resumed="", base="", replies=(), **series):
        super().__init__()
        self.members = members
        self.start = replace(START, disks=tuple(range(len(members))), base=base)
        for node in members + spares:
            self.show(node, scan())
            self.replies[node, Claim] = node
        self.replies.update(replies)
        begin = BeginAttempt(Tenant("run", 10, "a"), self.start, name=resumed)
        self.replicator = Replicator(self, replace(SERIES, **series), members, spares, begin)
        self.replicator.enlist_spares()

    def show(self, node, *disks):
        """Let the node answer each look with the next of these."""
        start = replace(self.start, rank=self.members.index(node)) if node in self.members else None
        self.replies[node, Scan] = [replace(disk, start=start, tenant=Tenant("run", 10, node)) for disk in disks]

    def record(self, now=0.0, **disks):
        for node, disk in disks.items():
            self.show(node, disk)
        self.asked.clear()
        self.replicator.record(now)
        return self.replicator

    def nodes(self, kind):
        return "".join(node for node, _ in self.take(kind))

    def stored(self):
        return [request.manifest.name for node, request in self.take(StoreManifest) if node == "a"]


# Recording.


def test_before_any_save_nothing_is_safe_and_nothing_is_to_do():
    job = Job()
    replicator = job.replicator
    job.asked.clear()
    replicator.replicate()
    assert (replicator.safe, replicator.warning, replicator.is_superseded, replicator.is_replicated) == (
        None,
        "",
        False,
        True,
    )
    assert job.asked == []


def test_a_save_is_stored_on_every_disk_once_it_has_rested():
    job = Job("ab", "s")
    job.record(5.0, a=scan({"step-1": WHOLE}))
    job.record(5.2)
    assert job.stored() == []
    job.record(5.5)
    assert [(node, request.rank) for node, request in job.take(StoreManifest)] == [("a", 0), ("b", None), ("s", None)]


def test_a_change_starts_the_rest_anew():
    job = Job()
    job.record(0.0, a=scan({"step-1": files("w")}))
    job.record(5.0, a=scan({"step-1": WHOLE}))
    assert job.stored() == []


@pytest.mark.parametrize(
    "second",
    [
        scan({"step-1": WHOLE | files("more")}),
        scan({"step-1": WHOLE}, outcome="failed"),
        scan({"step-1": WHOLE}, is_writing=True),
    ],
    ids=["grown", "failed", "open"],
)
def test_a_save_that_a_second_look_doubts_must_rest_again(second):
    job = Job()
    first = scan({"step-1": WHOLE})
    job.record(0.0, a=first)
    job.show("a", first, second)
    job.record(1.0)
    assert (job.stored(), job.nodes(DropNewLinks)) == ([], "a")
    job.record(2.0, a=first)
    assert job.stored() == []
    job.record(3.0)
    assert job.stored() == ["step-1"]


@pytest.mark.parametrize(("link", "stored"), [(None, ["step-1"]), (DOWN, [])])
def test_a_save_that_is_deleted_before_the_second_look_counts_if_it_was_linked(link, stored):
    job = Job(replies={("a", LinkNewSave): link})
    first = scan({"step-1": WHOLE})
    job.record(0.0, a=first)
    job.show("a", first, scan())
    job.record(1.0)
    assert job.stored() == stored


def test_a_spare_that_is_enlisted_during_a_scan_stays_so():
    job = Job("a", "s", replies={("s", Claim): DOWN})
    job.replies["s", Claim] = "s"
    ask = job.ask

    def enlist_meanwhile(requests):
        job.ask = ask
        job.replicator.enlist_spares()
        return ask(requests)

    job.ask = enlist_meanwhile
    job.record()
    job.record()
    assert job.nodes(Scan) == "as"


def test_a_flaw_is_recorded_at_once_and_only_once():
    job = Job()
    save = manifest_of("step-1")
    truncated = replace(writer_of(save).found["step-1"], files=WHOLE | files("w", size=9001, at=160), truncated=("w",))
    job.record(a=noted(scan({"step-1": truncated}, is_writing=True), save, rank=0))
    [(_, request)] = job.take(StoreManifest)
    assert request.manifest.flaw == "rank 0's w is cut short"
    longer = replace(truncated, files=WHOLE | files("w", size=9002, at=161))
    assert job.record(a=noted(scan({"step-1": longer}), request.manifest, rank=0)).safe is None
    assert job.stored() == []


def test_a_save_is_recorded_if_any_disk_takes_its_manifest():
    job = Job("ab", replies={("a", StoreManifest): DOWN})
    job.record(0.0, a=scan({"step-1": WHOLE}))
    job.record(1.0)
    job.replies["b", StoreManifest] = DOWN
    with pytest.raises(NodeFailed, match="a: down"):
        job.record(2.0)


def test_a_save_is_safe_in_the_look_that_records_it():
    job = Job()
    unrecorded = scan({"step-1": WHOLE})
    job.record(0.0, a=unrecorded)
    job.record(1.0)
    [(_, request)] = job.take(StoreManifest)
    job.show("a", unrecorded, unrecorded, writer_of(request.manifest))
    assert job.record(2.0).safe == Checkpoint("/out/step-1", 150, "shared")
    job.record(3.0)
    assert [type(request) for _, request in job.asked] == [Scan]


@pytest.mark.parametrize(
    ("change", "resumed", "base", "counts"),
    [
        ({}, "", "", True),
        ({"epoch": 9}, "step-1", "", True),
        ({"epoch": 9}, "step-0", "", False),
        ({"epoch": 9, "run": "other"}, "step-1", "", False),
        ({"epoch": 9, "run": "other"}, "step-1", SAVE.id, True),
    ],
)
def test_only_what_the_attempt_wrote_or_builds_on_is_its_checkpoint(change, resumed, base, counts):
    job = Job(resumed=resumed, base=base)
    assert bool(job.record(a=writer_of(replace(SAVE, **change))).safe) == counts


def test_a_checkpoint_that_the_user_brings_meanwhile_is_not_recorded():
    job = Job()
    job.record(a=scan({"step-1": files("w", "done", at=5)}))
    assert job.stored() == []


def test_only_a_later_save_with_files_is_one_that_the_job_made():
    job = Job(resumed="step-1")
    assert not job.record(a=scan({"step-1": WHOLE, "step-2": {}})).has_seen_save
    assert job.record(a=scan({"step-2": UNFINISHED})).has_seen_save


def test_the_third_save_in_a_row_that_does_not_count_is_warned_of():
    job = Job()
    found = {"step-1": UNFINISHED, "step-2": UNFINISHED, "step-3": UNFINISHED, "step-4": UNFINISHED}
    assert job.record(a=scan(found)).warning.endswith("count as complete; step-2: no node has a whole done")
    assert job.record(a=scan(found | {"step-3": {}, "step-4": {}})).warning == ""
    assert job.record(a=noted(scan(found), manifest_of("step-5"))).warning == ""


def test_a_save_is_compared_with_the_most_that_the_one_before_ever_had():
    job = Job()
    job.record(0.0, a=scan({"step-1": files("w", "v", "u")}))
    job.record(1.0, a=scan({"step-1": files("w")}))
    job.record(2.0, a=scan({"step-2": WHOLE}))
    job.record(3.0)
    assert job.stored() == []


@pytest.mark.parametrize(("keep", "newest"), [(0, 4), (4, 5)])
def test_a_look_reaches_beyond_what_is_kept_and_leaves_out_known_manifests(keep, newest):
    job = Job(keep=keep)
    job.record(a=writer_of(SAVE))
    job.record()
    assert job.take(Scan) == [("a", Scan(newest, {SAVE.id: 0}))]


def test_a_later_attempt_on_a_members_disk_ends_the_watch():
    job = Job()
    assert job.record(a=writer_of(SAVE)).safe
    job.replies["a", Scan] = scan(tenant=Tenant("next", 11))
    with pytest.raises(NodeFailed, match="a: run next has begun to use /out"):
        job.record()
    assert job.replicator.is_superseded and job.replicator.safe is None


@pytest.mark.parametrize(("members", "spares", "is_safe"), [("a", "", True), ("a", "s", False), ("ab", "", False)])
def test_one_disk_is_enough_only_where_there_is_no_other(members, spares, is_safe):
    job = Job(members, spares)
    job.start = replace(job.start, nodes=len(members))
    assert bool(job.record(a=writer_of(SAVE)).safe) == is_safe
    assert job.record(a=noted(scan(), SAVE)).safe is None


# Tidying.


@pytest.mark.parametrize(("keep", "oldest"), [(1, "step-3"), (2, "step-2"), (3, "step-1"), (4, None), (0, None)])
def test_keep_counts_complete_saves(keep, oldest):
    job = Job(keep=keep)
    job.record(a=writer_of(*(manifest_of(f"step-{step}") for step in (1, 2, 3))))
    assert job.take(Rotate) == ([("a", Rotate(10, "run", {}, oldest))] if oldest else [])


def test_the_members_pointers_follow_the_newest_save_and_are_asked_for_until_all_have_it():
    job = Job("ab", "s", replies={("b", Rotate): [DOWN, None]})
    job.record(a=writer_of(replace(SAVE, pointers={"latest": Pointer("0")})))
    rotate = Rotate(10, "run", {"latest": Pointer("1")})
    assert job.take(Rotate) == [("a", rotate), ("b", rotate), ("s", Rotate(10, "run", {}))]
    for nodes in ("abs", ""):
        job.record()
        assert job.nodes(Rotate) == nodes


def test_nothing_is_removed_before_the_attempt_has_saved():
    job = Job(resumed="step-1", keep=1)
    job.record(a=writer_of(replace(SAVE, epoch=9)))
    assert job.take(Rotate) == []


# Spares.


@pytest.mark.parametrize(
    ("replies", "is_used", "is_asked_again"),
    [
        ({}, True, False),
        ({("s", Scan): scan(is_busy=True, tenant=Tenant("run", 10))}, True, False),
        ({("s", Scan): scan(is_busy=True, tenant=Tenant("other", 10))}, False, True),
        ({("s", Scan): DOWN}, False, True),
        ({("s", Claim): DOWN}, False, True),
        ({("s", BeginAttempt): DOWN}, False, True),
        ({("s", Claim): "a"}, False, False),
    ],
    ids=["free", "this run's", "another run's", "down", "no claim", "no begin", "on a member's disk"],
)
def test_a_spare_holds_copies_if_it_is_free_and_has_a_disk_of_its_own(replies, is_used, is_asked_again):
    job = Job("a", "s", replies=replies)
    job.record()
    assert ("s" in job.nodes(Scan)) == is_used
    job.replicator.enlist_spares()
    assert job.nodes(Scan) == "s" * is_asked_again


@pytest.mark.parametrize("reply", [DOWN, scan(tenant=Tenant("other", 11))])
def test_a_spare_that_is_lost_or_taken_is_asked_anew(reply):
    job = Job("a", "st")
    job.replies["s", Scan] = reply
    job.record()
    job.record()
    assert job.nodes(Scan) == "at"
    job.show("s", scan())
    job.replicator.enlist_spares()
    assert job.take(BeginAttempt) == [("s", BeginAttempt(Tenant("run", 10, "s")))]


# Copying.


def test_a_save_is_pinned_copied_and_settled():
    job = Job("ab")
    job.record(a=writer_of(SAVE)).replicate()
    assert [each for each in job.asked if not isinstance(each[1], Scan)] == [
        ("a", MakeRoom(10, SAVE.id, 0, is_needed=False)),
        ("b", MakeRoom(10, SAVE.id, 0, is_needed=False)),
        ("a", StoreManifest(10, SAVE)),
        ("b", StoreManifest(10, SAVE)),
        ("a", Pin(10, SAVE.id, 0, may_copy=True)),
        ("b", MakeRoom(10, SAVE.id, 9000, is_needed=False)),
        ("b", Fetch(10, SAVE.id, "step-1", [FileToFetch(0, "w", file(), "a", "step-1/w")])),
        ("a", MarkSafe(10, SAVE.id)),
        ("b", MarkSafe(10, SAVE.id)),
    ]
    assert not job.replicator.is_replicated
    assert job.record(b=noted(scan(), SAVE, copies=[0])).is_replicated


def test_a_save_is_secured_again_when_it_grows_or_a_spare_joins():
    job = Job("a", "s", replies={("s", Claim): [DOWN, "s"]})
    job.record(a=writer_of(SAVE)).replicate()
    assert job.replicator.is_replicated and job.take(Pin) == [("a", Pin(10, SAVE.id, 0, may_copy=False))]
    assert not job.record(a=writer_of(replace(SAVE, revision=1))).is_replicated
    job.replicator.replicate()
    job.replicator.enlist_spares()
    assert not job.replicator.is_replicated


def test_an_older_safe_save_does_not_stand_for_the_newest():
    job = Job("ab")
    job.record(a=writer_of(SAVE, manifest_of("step-2")), b=noted(scan(), SAVE, copies=[0])).replicate()
    assert job.replicator.safe.path == "/out/step-1" and not job.replicator.is_replicated


def test_a_save_that_is_gone_is_not_settled():
    job = Job("ab")
    with pytest.raises(NodeFailed, match="step-1: no node within reach has rank 0's w"):
        job.record(a=noted(scan(), SAVE)).replicate()
    assert job.take(MarkSafe) == []


@pytest.mark.parametrize(
    ("spares", "takers"), [("", {"b": [0], "c": [1], "a": [2]}), ("st", {"s": [0], "t": [1], "a": [2]})]
)
def test_each_spare_takes_one_part_and_the_next_member_the_rest(spares, takers):
    job = Job("abc", spares)
    save = manifest_of("step-1", files("u"), files("v"), files("w"))
    job.record(**{node: writer_of(save, rank=rank) for rank, node in enumerate("abc")}).replicate()
    assert {node: [each.rank for each in fetch.files] for node, fetch in job.take(Fetch)} == takers


def test_a_file_that_only_a_spare_has_goes_to_the_first_member_and_one_that_two_have_stays():
    job = Job("ab", "s")
    save = manifest_of("step-1", files("v", "w"))
    job.record(b=noted(scan({"step-1": files("v")}), save, rank=1), s=noted(scan(), save, copies=[0])).replicate()
    wanted = FileToFetch(0, "w", file(), "s", ".orch-sync-copies/save-step-1/0/step-1/w")
    assert job.take(Fetch) == [("a", Fetch(10, save.id, "step-1", [wanted]))]


def test_the_nodes_take_turns_at_a_copy_that_fails_and_start_over_after_a_success():
    job = Job("abc", replies={("b", MakeRoom): DOWN, ("c", Fetch): [DOWN, None]})
    job.record(a=writer_of(SAVE))
    for node in "bcb":
        with pytest.raises(NodeFailed, match=f"{node}: down"):
            job.replicator.replicate()
    job.replicator.replicate()
    assert job.nodes(Fetch) == "cc"
    with pytest.raises(NodeFailed, match="b: down"):
        job.replicator.replicate()
