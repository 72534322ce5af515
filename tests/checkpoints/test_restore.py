"""What each disk is asked before an attempt, and what the user is told."""

from dataclasses import replace

import pytest

from orchestrator.node.checkpoints import restore
from orchestrator.node.checkpoints.chooser.choice import Choice, Criteria
from orchestrator.node.checkpoints.pool import NodeFailed
from orchestrator.node.checkpoints.restore import Plan
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import Claim, Fetch, FileToFetch, MakeRoom, Place, Scan, StoreManifest
from orchestrator.node.protocol.copying import Pointer, Rollback, Tenant
from tests.checkpoints.kit import (
    LINK,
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

NEXT = replace(START, attempt=2, epoch=11)
SAVE = manifest_of("step-2", files("w"))
NEWER = manifest_of("step-3")


def plan_of(save=SAVE, series=SERIES, members=None, **scans):
    return Plan(catalog_of(series, members, **scans), Choice(save), NEXT, "aside")


def giving_up(plan, **choice):
    return replace(plan, gives_up_newer=True, choice=replace(plan.choice, **choice))


def begin_of(plan):
    return restore.carry_out(ScriptedPool(), plan, {"a": "a"})["a"].begin


def pool_of(claims, **scans):
    pool = ScriptedPool()
    for (node, disk), first in zip(scans.items(), claims, strict=True):
        pool.replies.update({(node, Scan): disk, (node, Claim): first})
    return pool


def test_nodes_that_share_a_disk_begin_as_its_lowest_rank_and_get_one_copy():
    pool = pool_of("acc", a=writer_of(SAVE), b=scan(), c=scan())
    found = restore.restart(pool, SERIES, "abc", [], Criteria(NEXT))
    assert [each.begin.tenant for each in found.values()] == [Tenant("run", 11, node) for node in "abb"]
    assert found["c"].begin.start == replace(NEXT, disks=(0, 1), rank=1, base=SAVE.id)
    assert [each.notes for each in found.values()] == [
        ("Copying step-2 from a to b", "Resuming from /out/step-2"),
        (),
        (),
    ]
    assert pool.take(MakeRoom) == [("b", MakeRoom(11, SAVE.id, 9000, is_needed=True))]
    assert pool.take(Fetch) == [("b", Fetch(11, SAVE.id, "step-2", [FileToFetch(0, "w", file(), "a", "step-2/w")]))]
    assert pool.take(Place) == [
        ("a", Place(11, SAVE.id, 0, [], found["a"].begin.aside, was_rank=0)),
        ("b", Place(11, SAVE.id, 1, ["w"], found["a"].begin.aside)),
    ]


@pytest.mark.parametrize(
    ("disk", "note"),
    [
        (writer_of(SAVE), "Resuming from /out/step-2"),
        (scan(), "There is no checkpoint in /out/step-* yet, so the job starts over"),
    ],
)
def test_a_restart_that_moves_nothing_says_one_line(disk, note):
    found = restore.restart(pool_of("a", a=disk), SERIES, "a", [], Criteria(NEXT))["a"]
    assert (found.notes, found.begin.tenant.cuts) == ((note,), ())


def test_a_restart_refuses_to_train_over_lost_work():
    with pytest.raises(Refusal, match="cannot resume from step-2, .*rank 0's w, which a wrote. `orch up --fresh`"):
        restore.restart(pool_of("a", a=noted(scan(), SAVE)), SERIES, "a", [], Criteria(NEXT))


@pytest.mark.parametrize("kind", [StoreManifest, MakeRoom, Fetch, Place])
def test_only_a_node_that_lacks_files_can_fail_the_delivery(kind):
    plan = plan_of(a=writer_of(SAVE), b=scan())
    pool = ScriptedPool()
    pool.replies["a", kind] = pool.replies["b", kind] = OSError("full")
    with pytest.raises(NodeFailed, match="b: full"):
        restore.deliver(pool, plan, {"a": 0, "b": 1})


def test_the_nodes_that_lack_a_file_pass_it_down_a_chain():
    save = manifest_of("step-2", {"w": file(), "link": LINK})
    plan = plan_of(save, a=writer_of(save), s=noted(scan(), save, copies=[0]), b=scan(), c=scan())
    first = FileToFetch(0, "w", file(), "s", ".orch-sync-copies/save-step-2/0/step-2/w")
    found = restore.to_fetch(plan, {"a": 0, "b": 1, "s": 2, "c": 3})
    assert found == {"b": [first], "c": [replace(first, follows="b")]}


def test_from_another_folder_a_node_takes_its_own_copy():
    copied = noted(scan(), NEWER, copies=[0])
    plan = replace(plan_of(b=scan()), origin=(catalog_of(a=copied, b=copied), NEWER))
    place = ".orch-sync-copies/save-step-3/0/step-3/w"
    assert restore.to_fetch(plan, {"b": 0}) == {"b": [FileToFetch(0, "w", file(), "b", place)]}


@pytest.mark.parametrize(("was_rank", "lacks"), [(1, {}), (0, {"both": 1}), (None, {"both": 1})])
def test_a_file_that_several_ranks_wrote_is_there_only_if_the_books_say_whose_it_is(was_rank, lacks):
    save = manifest_of("step-2", files("both", "w"), files("both"))
    plan = plan_of(save, a=noted(scan({"step-2": save.parts[0]}), save, was_rank))
    assert restore.lacking(plan, "a", 1) == lacks


def test_only_its_writer_needs_megatrons_export():
    plan = plan_of(manifest_of("step-2", files("m.safetensors", "w")), replace(SERIES, layout="megatron"), a=scan())
    assert [restore.lacking(plan, "a", rank) for rank in (0, 1)] == [{"m.safetensors": 0, "w": 0}, {"w": 0}]


def test_a_save_that_was_judged_only_now_is_recorded_where_it_was_written_or_is_out_of_date():
    save = manifest_of("step-1", WHOLE, WHOLE, revision=1)
    plan = plan_of(
        None,
        a=scan({"step-1": WHOLE}),
        b=scan(),
        old=noted(scan(), replace(save, revision=0)),
        new=writer_of(save),
        stranger=scan({"step-1": WHOLE}),
    )
    pool = ScriptedPool()
    restore.carry_out(pool, replace(plan, choice=Choice(complete=[save])), {"a": "a"})
    assert pool.asked == [("a", StoreManifest(11, save, rank=0)), ("old", StoreManifest(11, save))]


def test_what_is_newer_on_a_member_is_abandoned():
    a = scan(dict.fromkeys(["step-1", "step-2", "step-3"], WHOLE), weights=["model.bin"])
    plan = plan_of(members="a", a=a, spare=scan({"step-4": WHOLE}))
    assert plan.abandoned == ["step-3"]
    assert giving_up(plan).abandoned == ["step-3", "model.bin"]
    assert replace(plan, origin=(plan.catalog, SAVE)).abandoned == ["step-1", "step-3"]


def test_giving_up_leaves_a_cut_with_the_first_reason():
    earlier = Rollback(5, "step-1")
    plan = plan_of(a=writer_of(SAVE, tenant=Tenant(cuts=(earlier,))))
    plan = giving_up(plan, given_up=["step-4", "step-3"], passed={"step-4": "it is bad", "step-3": "it is gone"})
    assert begin_of(plan).tenant.cuts == (earlier, Rollback(11, "step-2", "step-4 was given up, as it is bad"))
    assert begin_of(replace(plan, origin=(plan.catalog, SAVE))).tenant.cuts[-1].after == ""


def test_the_newest_save_is_rescued_if_it_would_go_with_the_copies():
    only_copy = noted(scan({"step-3": files("w")}), NEWER, copies=[0])
    plan = giving_up(plan_of(None, a=only_copy), complete=[NEWER])
    assert begin_of(plan).rescued == (NEWER.id,)
    others = [
        replace(plan, gives_up_newer=False),
        giving_up(plan, manifest=NEWER),
        giving_up(plan, given_up=["step-3"], passed={"step-3": "it is bad"}),
        giving_up(plan, complete=[manifest_of("step-4"), NEWER]),
        replace(plan, catalog=catalog_of(a=noted(scan({"step-3": WHOLE}), NEWER, copies=[0]))),
    ]
    assert [begin_of(each).rescued for each in others] == [()] * 5


def test_pointers_name_the_choice_and_none_stays_that_names_something_newer():
    save = manifest_of("v1/step-2", pointers={"latest": Pointer("9\n")})
    pointers = {"v0/latest": Pointer("step-1"), "v2/latest": Pointer("step-3"), "v1/last_checkpoint": Pointer("")}
    pointers["v0/last-checkpoint"] = Pointer("step-1", is_link=True)
    plan = plan_of(save, replace(SERIES, pattern="*/step-*"), a=writer_of(save, pointers=pointers))
    assert begin_of(plan).pointers == {
        "v1/latest": Pointer("2\n"),
        "v2/latest": None,
        "v1/last-checkpoint": Pointer("step-2", is_link=True),
    }
    assert begin_of(replace(plan, choice=Choice())).pointers == dict.fromkeys(pointers)


def test_three_that_are_passed_over_are_named_at_most():
    plan = giving_up(plan_of(a=scan()), passed=dict.fromkeys("wxyz", "truncated"))
    assert restore.describe_skipped(plan) == [f"{name} is passed over: truncated" for name in "wxy"]


@pytest.mark.parametrize(
    ("save", "cut", "lines"),
    [
        (SAVE, Rollback(9, "step-2", "why"), ["why"]),
        (SAVE, Rollback(9, "step-2"), []),
        (SAVE, Rollback(9, "step-1", "why"), []),
        (None, Rollback(9, "", "why"), []),
    ],
)
def test_the_reason_of_the_last_cut_is_told_whenever_a_job_resumes_from_it(save, cut, lines):
    disk = scan(tenant=Tenant(cuts=(Rollback(1, "step-2", "older"), cut)))
    assert restore.describe_skipped(plan_of(save, a=disk)) == lines


@pytest.mark.parametrize(
    ("disk", "moved"),
    [
        (scan(pointers={"latest": Pointer("step-3")}), "latest"),
        (scan(pointers={"latest": Pointer("step-3", is_ours=True)}), ""),
        (scan(pointers={"latest": Pointer("step-2")}), ""),
        (scan({"step-2": files("w", at=1)}), "step-2/w"),
        (scan({f"step-{step}": WHOLE for step in (3, 4, 5)}), "step-3, step-4, step-5"),
        (scan({f"step-{step}": WHOLE for step in (3, 4, 5, 6)}), "step-3, step-4, step-5 and 1 more"),
    ],
)
def test_all_of_the_jobs_that_is_moved_aside_is_named_once(disk, moved):
    lines = restore.describe_moves(plan_of(a=disk, b=disk, c=scan()))
    assert lines == ([f"Moving aside to /out/aside: {moved}"] if moved else [])


def test_the_users_changes_are_named():
    plan = replace(plan_of(a=scan()), choice=Choice(SAVE, edited=("w",)))
    assert restore.describe_moves(plan) == ["Changed since the save, and used as it is now: step-2/w"]


SHARD_0, SHARD_1 = (f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))
ZERO = manifest_of("step-2", files("w", SHARD_0), files(SHARD_1))


def zero_plan(start=START):
    return plan_of(ZERO, a=writer_of(ZERO, start=start), b=writer_of(ZERO, rank=1, start=start))


def fetched(plan, ranks):
    return {node: [each.path for each in own] for node, own in restore.to_fetch(plan, ranks).items()}


def test_another_nodes_optimizer_shard_does_not_travel_but_gets_a_placeholder():
    pool = ScriptedPool()
    restore.deliver(pool, zero_plan(), {"a": 0, "b": 1})
    assert [(node, [each.path for each in fetch.files]) for node, fetch in pool.take(Fetch)] == [("b", ["w"])]
    assert [place.placeholders for _, place in pool.take(Place)] == [(SHARD_1,), (SHARD_0,)]


def test_a_node_with_a_new_rank_gets_that_ranks_shard():
    assert fetched(zero_plan(), {"b": 0, "a": 1}) == {"b": [SHARD_0, "w"], "a": [SHARD_1]}


@pytest.mark.parametrize(
    "plan",
    [replace(zero_plan(), start=replace(NEXT, world_size=8)), zero_plan(replace(START, base=ZERO.id))],
    ids=["more ranks", "second try"],
)
def test_every_shard_travels_where_a_rank_may_read_anothers(plan):
    assert fetched(plan, {"a": 0, "b": 1}) == {"a": [SHARD_1], "b": [SHARD_0, "w"]}


def test_a_disk_that_two_ranks_now_share_gets_the_shards_of_both():
    assert fetched(zero_plan(), {"a": 0}) == {"a": [SHARD_1]}
