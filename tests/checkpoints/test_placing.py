"""All that changes the job's folder, and how that folder is listed."""

import errno
import os
import struct
from dataclasses import replace

import pytest

from orchestrator.node.checkpoints.disk import formats, listing, placing
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import CheckpointScan, Place
from orchestrator.node.protocol.commands import Container
from orchestrator.node.protocol.copying import Pointer
from orchestrator.node.runtime import ownership
from tests.checkpoints.kit import FOLDER, LINK, SECOND, START, WHOLE, Folder, file, files, manifest_of
from tests.checkpoints.savers import content

TWO_RANKS = manifest_of("step-1", files("w", "done"), files("w", size=5))
MEGATRON = "latest_checkpointed_iteration.txt"


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture
def no_links(monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)


def place(folder, save, rank, paths, was_rank=None):
    placing.place(folder.series, Place(11, save.id, rank, paths, "aside", was_rank))
    return folder.backups.note(save.id)


def listed(folder, name="step-1"):
    return listing.files_under(folder.series, str(folder.path / name))


@pytest.mark.parametrize("has_links", [True, False])
def test_files_links_and_empty_folders_are_placed(folder, request, has_links):
    if not has_links:
        request.getfixturevalue("no_links")
    save = manifest_of("step-1", {"w": file(), "sub/v": file(1), "link": LINK, "empty": FOLDER})
    folder.record(save)
    folder.write(folder.backups.path(save.id, "0/step-1"), {"w": file(), "sub/v": file(1)})
    note = place(folder, save, 1, list(save.parts[0]))
    assert listed(folder) == save.parts[0] and (note.rank, note.checked_revision, note.wrote) == (1, 0, False)
    assert (folder.path / "step-1/w").stat().st_nlink == (2 if has_links else 1)


def test_a_placing_that_breaks_off_leaves_no_marker_and_no_rank(folder):
    folder.record(TWO_RANKS, copies=[0], rank=0)
    with pytest.raises(Refusal, match="step-1/w changed while it was copied"):
        place(folder, TWO_RANKS, 1, ["done", "w"])
    assert folder.paths() == [] and folder.backups.note(TWO_RANKS.id).rank is None


@pytest.mark.parametrize(
    ("paths", "was_rank", "moved"),
    [(["w"], 0, ["extra", "w"]), (["done"], None, ["extra"]), (["done"], 0, []), ([], None, [])],
)
def test_other_files_are_moved_aside_only_where_they_may_be_of_another_save(folder, paths, was_rank, moved):
    folder.record(TWO_RANKS, copies=[0])
    folder.write("step-1", files("w", "extra"))
    place(folder, TWO_RANKS, 0, paths, was_rank)
    assert sorted(listed(folder, "aside/step-1")) == moved


@pytest.mark.parametrize(("at", "was_rank", "copied"), [(150, 0, [0, 1]), (151, 0, [1]), (150, None, [1])])
def test_a_ranks_file_that_makes_way_for_anothers_stays_in_the_books(folder, at, was_rank, copied):
    folder.record(TWO_RANKS, copies=[1], rank=0, wrote=True)
    folder.write("step-1", files("w", at=at))
    note = place(folder, TWO_RANKS, 1, ["w"], was_rank)
    assert sorted(folder.backups.copied_ranks(TWO_RANKS.id)) == copied
    assert listed(folder) == TWO_RANKS.parts[1] and not note.wrote


@pytest.mark.parametrize("wrote", [True, False])
def test_a_folder_has_one_save_of_a_name(folder, wrote):
    others = [folder.record(manifest_of(name, id=f"other-{name}"), rank=0) for name in ("step-1", "step-2")]
    folder.record(TWO_RANKS, rank=0, wrote=wrote)
    assert place(folder, TWO_RANKS, 0, [], was_rank=0).wrote is wrote
    assert [folder.backups.note(each).rank for each in (TWO_RANKS.id, *others)] == [0, None, 0]


def test_a_second_name_that_is_made_twice_leaves_no_draft(folder):
    folder.saved("step-1")
    for _ in range(2):
        placing.link_into_store(folder.series, TWO_RANKS, 0, "w", may_copy=False)
    assert os.listdir(folder.backups.path(TWO_RANKS.id, "0/step-1")) == ["w"]


def test_nothing_that_lies_aside_is_overwritten(folder):
    for _ in range(3):
        folder.write("step-1", files("w"))
        placing.move_aside(folder.series, "step-1", "aside")
    placing.move_aside(folder.series, "gone", "nowhere")
    assert folder.paths() == ["aside-1/step-1/w", "aside-2/step-1/w", "aside/step-1/w"]
    assert not (folder.path / "nowhere").exists()


@pytest.mark.parametrize("is_link", [True, False])
def test_orchs_own_pointer_is_replaced_and_removed_without_a_trace(folder, is_link):
    for text in ("step-1", "step-2"):
        placing.set_pointer(folder.series, "latest", Pointer(text, is_link), aside="aside")
    assert listing.pointers_beside(folder.series, []) == {"latest": Pointer("step-2", is_link)}
    placing.set_pointer(folder.series, "latest", None, aside="aside")
    placing.set_pointer(folder.series, "gone/latest", Pointer("step-2"), aside="aside")
    assert folder.paths() == []


def test_the_jobs_pointer_is_moved_aside_with_its_companion_or_else_left_alone(folder):
    (folder.path / MEGATRON).write_text("2")
    (folder.path / "latest_train_state.pt").touch()
    placing.set_pointer(folder.series, MEGATRON, Pointer("1"), aside="")
    placing.set_pointer(folder.series, MEGATRON, Pointer("2"), aside="aside")
    assert (folder.path / MEGATRON).read_text() == "2" and len(folder.paths()) == 2
    placing.set_pointer(folder.series, MEGATRON, Pointer("1"), aside="aside")
    assert folder.paths() == [f"aside/{MEGATRON}", "aside/latest_train_state.pt", MEGATRON]


def test_a_pointer_that_the_job_has_written_again_is_no_longer_orchs(folder):
    placing.set_pointer(folder.series, "latest", Pointer("1"), aside="")
    ours = listing.read_pointer(str(folder.path / "latest"))
    seen = [ours, replace(ours, mtime_ns=1), replace(ours, text="2")]
    assert [placing.is_our_pointer(folder.backups, "latest", each) for each in seen] == [True, False, False]


@pytest.mark.parametrize(
    ("start", "left"),
    [(START, [1, 3, 7]), (replace(START, run="other"), [1, 3, 4, 5, 6, 7]), (None, [1, 3, 4, 5, 6, 7])],
)
def test_keep_removes_only_older_checkpoints_that_this_run_wrote(folder, start, left):
    if start:
        folder.backups.set_start(replace(start, run_began_ns=150 * SECOND))
    folder.saved("step-1", run="other")
    folder.saved("step-2")
    folder.record(manifest_of("step-3"))
    folder.write("step-3", {"old": file(at=149), "new": file()})
    folder.write("step-4", files(""))
    (folder.path / "step-5").mkdir()
    folder.write("elsewhere", WHOLE)
    (folder.path / "step-6").symlink_to("elsewhere")
    folder.saved("step-7")
    placing.remove_older(folder.series, "run", "step-7")
    assert listing.checkpoint_names(folder.series) == [f"step-{step}" for step in left]
    assert listed(folder, "elsewhere") == WHOLE


# Listing.


def test_an_empty_checkpoint_has_no_files(folder):
    (folder.path / "step-1").mkdir()
    assert listed(folder) == {}


def test_a_link_counts_as_a_file_only_if_it_leads_to_one_outside(folder):
    folder.write("step-1", files("w"))
    folder.write("step-10", files("w", size=1))
    links = {"absolute": f"{folder.path}/step-1/w", "relative": "./w", "file": "../step-10/w", "far": str(folder.path)}
    for name, target in links.items():
        os.symlink(target, folder.path / "step-1" / name)
    assert listed(folder) == {
        "w": file(),
        "absolute": LINK,
        "relative": LINK._replace(link="./w"),
        "file": file(1),
        "far": LINK._replace(link=str(folder.path)),
    }


@pytest.mark.parametrize(
    ("state", "truncated", "steps"), [(b'{"max_steps": 7}', (), 7), (b"{", ("trainer_state.json",), 0)]
)
def test_the_formats_tell_what_is_torn_whole_and_promised(tmp_path, state, truncated, steps):
    folder = Folder(tmp_path, done="")
    whole = content("x", "")
    written = {
        "a.pt": whole,
        "b.pt": whole[:-1],
        "c.tmp.pt": whole[:-1],
        "d/.metadata": b"..__1_0.distcp",
        "e.json": b"{",
    }
    (tmp_path / "step-1/d").mkdir(parents=True)
    (tmp_path / "step-1/link.pt").symlink_to("b.pt")
    for path, data in {**written, "trainer_state.json": state}.items():
        (tmp_path / "step-1" / path).write_bytes(data)
    found = dict(sorted(listed(folder).items()))
    examined = replace(listing.examine(folder.series, "step-1", found), was_renamed=False)
    assert examined == CheckpointScan(found, ("b.pt", *truncated), ("a.pt",), ("d/__1_0.distcp",), steps)
    assert listing.examine(folder.series, "gone", {}) == CheckpointScan({})


@pytest.mark.parametrize(
    ("header", "data", "is_whole"),
    [(b"{}", 0, True), (b'{"a":{"data_offsets":[0,4]},"b":{"data_offsets":[4,8]}}', 7, False), (b'{"a":1}', 9, False)],
)
def test_a_safetensors_file_must_reach_the_end_of_its_last_tensor(tmp_path, header, data, is_whole):
    size = (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(data))
    assert formats.is_whole(str(tmp_path / "m.safetensors"), file(size)) is is_whole


def test_a_rename_shows_only_after_the_last_write_and_outside_a_container(folder):
    folder.write("step-1", files(""))
    top = folder.path / "step-1"
    assert listing.examine(folder.series, "step-1", files("")).was_renamed
    assert not listing.examine(replace(folder.series, container=Container(image="i")), "step-1", files("")).was_renamed
    assert not listing.was_renamed(str(top), {"": file()._replace(mtime_ns=top.stat().st_ctime_ns)})


def test_a_pointer_is_a_short_text_about_checkpoints(folder):
    (folder.path / "latest").write_text("1".ljust(4096))
    (folder.path / "last_checkpoint").write_text("1".ljust(4097))
    (folder.path / "last-checkpoint").write_text("news")
    (folder.path / MEGATRON).write_bytes(b"\xff")
    assert list(listing.pointers_beside(folder.series, [])) == ["latest"]


def test_only_a_writer_of_the_file_itself_keeps_a_save_open(folder):
    folder.write("step-1", WHOLE)
    folder.write("step-2", WHOLE)
    with open(folder.path / "step-1/w", "rb"), open(folder.path / "step-2/w", "ab"):
        verdicts = [listing.is_being_written(str(folder.path / name), WHOLE) for name in ("step-1", "step-2")]
    assert verdicts == [False, True]


# A container's files.


@pytest.fixture
def reclaimed(monkeypatch):
    """The names of what is taken back from a container."""
    taken = []
    monkeypatch.setattr(ownership, "reclaim", lambda _, places, deep: taken.extend(map(os.path.basename, places)))
    return taken


def test_a_containers_checkpoint_is_taken_back_before_it_is_changed(tmp_path, reclaimed):
    folder = Folder(tmp_path, container=Container(image="i"))
    folder.record(TWO_RANKS, copies=[0], rank=0)
    place(folder, TWO_RANKS, 0, ["w"])
    assert reclaimed == ["step-1"]
    placing.remove_older(folder.series, "run", "step-2")
    assert reclaimed == ["step-1"] * 2


@pytest.mark.parametrize(("closed", "taken"), [("", []), ("step-1", ["w"]), ("w", ["w"])])
def test_a_file_is_taken_back_only_if_it_cannot_be_moved(tmp_path, reclaimed, monkeypatch, closed, taken):
    folder = Folder(tmp_path, container=Container(image="i"))
    folder.write("step-1", WHOLE)
    monkeypatch.setattr(os, "access", lambda place, mode: os.path.basename(place) != closed)
    placing.move_aside(folder.series, "step-1/w", "aside")
    assert reclaimed == taken


@pytest.mark.parametrize(
    ("path", "is_readable", "taken"),
    [("done.json", False, ["step-1"]), (".metadata", False, ["step-1"]), ("done.json", True, []), ("w", False, [])],
)
def test_a_look_takes_back_only_what_it_must_read(tmp_path, reclaimed, monkeypatch, path, is_readable, taken):
    folder = Folder(tmp_path, done="done.json", container=Container(image="i"))
    monkeypatch.setattr(os, "access", lambda place, mode: is_readable)
    listing.examine(folder.series, "step-1", files(path))
    assert reclaimed == taken


def test_a_placeholder_exists_is_not_listed_and_gives_way_to_the_shard(folder):
    shard = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    save = manifest_of("step-1", WHOLE, files(shard))
    folder.write("step-1", WHOLE)
    folder.record(save, copies=[1], rank=0)
    for _ in range(2):
        placing.place(folder.series, Place(11, save.id, 0, [shard], "aside", was_rank=0, placeholders=(shard,)))
    assert (folder.path / "step-1" / shard).read_bytes() == b""
    assert listed(folder) == WHOLE

    place(folder, save, 1, [shard], was_rank=0)
    assert listed(folder) == {**WHOLE, **files(shard)}
    assert not (folder.path / "aside").exists()
