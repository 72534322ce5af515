"""Snapshots of many files: packs, what is not read again, and the ledger."""

import json
import os
import shutil
import time
from dataclasses import replace

import pytest

from orchestrator.errors import NotReady
from orchestrator.inventory.model import Node
from orchestrator.node import private
from orchestrator.node.convert import dumps, from_json
from orchestrator.node.files import ledger, long_json, packs, trees, versions
from orchestrator.node.files.removal import remove_all
from orchestrator.node.protocol.files import Entry, EntryKind
from orchestrator.node.protocol.snapshots import CollectCache, Item, Pack
from orchestrator.transfer import contents, snapshot, storing, workdirs
from orchestrator.transfer.sync import PRIVATE
from tests.transfer.trees import harvest, job, plant, put_aside, send, sync

FILES = {f"package{number // 10}/module{number}.py": f"value = {number}\n" * (number % 4) for number in range(60)}
KEY = "-----BEGIN PRIVATE KEY-----\n" + "A" * 64 + "\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project whose files are packed about eight together, and can be remembered as soon as they are written."""
    monkeypatch.setattr(storing, "_WORTH_PACKING", 20)
    monkeypatch.setattr(storing, "_FILES_IN_A_PACK", 8)
    monkeypatch.setattr(versions, "_FINE_TICK", -1)
    return plant(tmp_path / "project", FILES)


def cache_of(fleet):
    return os.path.join(fleet["a"].node.state_dir, "code/contents")


def stored_bytes(taken):
    return b"".join(contents.get(digest) for digest in packs.stored(snapshot.read(taken)))


def test_packed_files_arrive_with_their_modes_beside_others(project, fleet_in, tmp_path):
    others = {"big": "x" * 70_000, "link": "-> big"}
    (plant(project, others) / "package1/module11.py").chmod(0o755)
    sync(fleet_in(tmp_path / "a", tmp_path / "b"), job(project))
    assert harvest(tmp_path / "a") == harvest(tmp_path / "b") == FILES | others
    assert (tmp_path / "b/package1/module11.py").stat().st_mode & 0o777 == 0o755
    assert len(contents.digests()) < len(FILES) / 3


def test_an_edit_sends_one_pack_and_writes_one_file(project, fleet_in, tmp_path):
    fleet = fleet_in(tmp_path / "a")
    sync(fleet, job(project))
    before = contents.digests()
    edited = {"package3/module33.py": "edited"}
    assert sync(fleet, job(plant(project, edited)))["a"].paths == tuple(edited)
    assert harvest(tmp_path / "a") == FILES | edited
    assert len(contents.digests() - before) == 2  # with the listing


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_nodes_edit_that_keeps_size_and_time_is_replaced_and_kept_aside(project, fleet_in, tmp_path, is_packed):
    if not is_packed:
        for number in range(1, 6):
            shutil.rmtree(project / f"package{number}")
    fleet = fleet_in(tmp_path / "a")
    sync(fleet, job(project))
    place = tmp_path / "a/package0/module1.py"
    before = place.stat()
    time.sleep(0.05)  # a file system's clock is coarse
    place.write_text("value = 9\n")
    os.utime(place, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert sync(fleet, job(project))["a"].paths == ("package0/module1.py",)
    assert place.read_text() == "value = 1\n"
    assert put_aside(tmp_path / "a") == {"package0/module1.py": "value = 9\n"}


def test_a_file_whose_ctime_alone_has_changed_is_hashed_once(tmp_path):
    place = plant(tmp_path, {"data": "same"}) / "data"
    files = {"data": ledger.Put(trees.describe(str(place), "data"), trees.digest(str(place)), "", "")}
    changed_ns = place.stat().st_ctime_ns
    assert ledger.recheck(files, str(tmp_path), checked_ns=changed_ns - 1)
    assert not ledger.recheck(files, str(tmp_path), checked_ns=changed_ns)
    assert list(files) == ["data"]


def test_an_unchanged_project_is_not_read(project, monkeypatch):
    first = snapshot.take(job(project), nodes=())
    monkeypatch.delattr(storing.Storing, "_read")
    monkeypatch.delattr(private, "is_private")
    assert snapshot.take(job(project), nodes=()).code == first.code


@pytest.mark.parametrize("change", ["deleted", "ignored", "becomes a key"])
def test_what_has_left_the_project_is_in_no_pack(project, change):
    plant(project, {"package2/notes": "for my eyes"})
    assert b"for my eyes" in stored_bytes(snapshot.take(job(project), nodes=()))
    if change == "deleted":
        (project / "package2/notes").unlink()
    else:
        plant(project, {".gitignore": "notes"} if change == "ignored" else {"package2/notes": "for my eyes\n" + KEY})
    assert b"for my eyes" not in stored_bytes(snapshot.take(job(project), nodes=()))


def test_a_private_file_that_was_named_once_is_held_back_the_next_time(project):
    plant(project, {"lab.pem": KEY})
    assert KEY.encode() in stored_bytes(snapshot.take(job(project, ".", "lab.pem"), nodes=()))
    assert KEY.encode() not in stored_bytes(snapshot.take(job(project), nodes=()))


def test_a_node_that_has_it_all_reads_no_ledger_and_still_fills_its_cache(project, fleet_in, tmp_path):
    fleet = fleet_in(tmp_path / "a")
    taken = snapshot.take(job(project), nodes=())
    send(fleet, taken)
    shutil.rmtree(cache_of(fleet))
    shutil.rmtree(ledgers := os.path.join(os.path.dirname(cache_of(fleet)), "ledgers"))
    assert not send(fleet, taken, run="run2")["a"].paths
    assert set(os.listdir(cache_of(fleet))) == {taken.code.listing, *packs.stored(snapshot.read(taken))}
    assert not os.path.exists(ledgers)


@pytest.mark.parametrize(
    "change", [os.unlink, lambda path: path.chmod(0o600), lambda path: path.write_text("value = 9\n")]
)
def test_one_change_on_the_node_is_enough_for_a_full_comparison(project, fleet_in, tmp_path, change):
    fleet = fleet_in(tmp_path / "a")
    sync(fleet, job(project))
    change(tmp_path / "a/package0/module1.py")
    sync(fleet, job(project))
    assert harvest(tmp_path / "a") == FILES
    assert (tmp_path / "a/package0/module1.py").stat().st_mode == (project / "package0/module1.py").stat().st_mode


def test_changes_on_the_node_are_still_found(project, fleet_in, tmp_path):
    fleet = fleet_in(tmp_path / "a")
    sync(fleet, job(project))
    plant(tmp_path / "a", {"package0/module1.py": "the node's"})
    (tmp_path / "a/package0/module2.py").unlink()
    (tmp_path / "a/package0/module3.py").chmod(0o600)
    sync(fleet, job(project))
    assert harvest(tmp_path / "a") == FILES and put_aside(tmp_path / "a") == {"package0/module1.py": "the node's"}
    assert (tmp_path / "a/package0/module3.py").stat().st_mode == (project / "package0/module3.py").stat().st_mode


def test_a_damaged_pack_or_listing_on_the_node_is_sent_again(project, fleet_in, tmp_path):
    taken = snapshot.take(job(project), nodes=())
    send(fleet_in(tmp_path / "first"), taken)
    fleet = fleet_in(tmp_path / "second")
    for digest in (taken.code.listing, snapshot.read(taken).packs[1].digest):
        with open(os.path.join(cache_of(fleet), digest), "r+b") as file:
            file.write(b"?")
    send(fleet, taken)
    assert harvest(tmp_path / "second") == FILES


def test_another_machine_gets_the_packs_from_a_node_until_they_are_collected(project, fleet_in, tmp_path, monkeypatch):
    fleet = fleet_in(tmp_path / "a")
    taken = snapshot.take(job(project), nodes=())
    os.makedirs(armed := os.path.join(fleet["a"].node.state_dir, "runs", "kept"))
    send(fleet, taken, run="kept")
    fleet["a"].ask(CollectCache([]))

    monkeypatch.setenv("ORCH_HOME", str(tmp_path / "other machine"))
    pulled = snapshot.pull(taken.code, fleet, {"a": None})
    content_of = snapshot.content_reader(pulled)
    assert {item.entry.path: content_of(item.digest).decode() for item in pulled.items if item.stored} == FILES

    os.rmdir(armed)
    fleet["a"].ask(CollectCache(["kept"]))
    assert not os.listdir(cache_of(fleet))


@pytest.mark.parametrize("wrong", [{"digest": "../../.ssh/id_ed25519"}, {"stop": 10**6}, {"start": 0}, {"start": -1}])
def test_a_listing_with_a_wrong_pack_is_refused(project, wrong):
    taken = snapshot.take(job(project), nodes=())
    good = snapshot.read(taken)
    bad = replace(good, packs=[Pack(*good.packs[0])._replace(**wrong), *good.packs[1:]])
    assert snapshot.listed(taken.code) == good
    assert snapshot.listed(replace(taken.code, listing=contents.put(dumps(bad)))) is None


@pytest.mark.parametrize("count", [0, 2, 3, 7])
def test_a_ledger_of_several_lines_is_read_back_and_a_torn_one_is_empty(tmp_path, monkeypatch, count):
    monkeypatch.setattr(ledger, "_FILES_ON_A_LINE", 3)
    files = {f"f{n}": ledger.Put(Entry(f"f{n}", EntryKind.FILE), "digest", "", "project") for n in range(count)}
    path = str(tmp_path / "ledger")
    ledger.write(path, "/work", files, checked_ns=5)
    assert (ledger.read(path), ledger.workdir_of(path)) == (files, "/work")
    os.truncate(path, os.path.getsize(path) - 5)
    assert ledger.read(path) == {}


@pytest.mark.parametrize(
    "wrong", [None, "text", [1], [["p", "file", 0, 0, 0, ""], 0, "d", 1], [["p", "odd"], 0, "", True]]
)
def test_a_long_list_is_checked_like_a_short_one(wrong):
    items = [Item(Entry(f"f{number}", EntryKind.FILE, size=number), 0, "digest", True) for number in range(500)]
    rows = json.loads(dumps(items))
    read = from_json(list[Item], rows)
    assert read == items and read[-1].entry.kind is EntryKind.FILE
    with pytest.raises(ValueError):
        from_json(list[Item], [*rows, wrong])


@pytest.mark.parametrize("rows_at_once", [1, 7, 10_000])
def test_a_listing_in_slices_is_the_same_listing(project, monkeypatch, rows_at_once):
    monkeypatch.setattr(long_json, "_ROWS_AT_ONCE", rows_at_once)
    taken = snapshot.take(job(project), nodes=())
    listed = snapshot.read(taken)
    assert contents.get(taken.code.listing) == dumps(listed)
    assert long_json.read_snapshot(contents.place(taken.code.listing)) == listed
    assert b"".join(long_json.list_parts([])) == b"[]"


@pytest.mark.parametrize("text", ["", "7", "[1]", '[["key", 1]]', '{"a": "b"}', "\xe9"])
def test_a_damaged_record_of_screened_files_only_costs_time(project, text):
    first = snapshot.take(job(project), nodes=())
    [record] = (contents.folder().parent / "digests").glob("*-screened-*")
    record.write_text(text)
    assert snapshot.take(job(project), nodes=()).code == first.code


def test_a_file_that_a_renamed_folder_makes_private_is_held_back(project):
    plant(project, {"aws/credentials": "a password"})
    assert b"a password" in stored_bytes(snapshot.take(job(project), nodes=()))
    (project / "aws").rename(project / ".aws")
    assert b"a password" not in stored_bytes(snapshot.take(job(project), nodes=()))


def test_many_files_are_removed_and_counted(tmp_path):
    plant(tmp_path, {str(number): "abc" for number in range(350)})
    assert remove_all([str(tmp_path / str(number)) for number in range(1, 400)]) == 3 * 349
    assert os.listdir(tmp_path) == ["0"]


def test_an_unchanged_project_is_synced_without_its_listing(project, fleet_in, tmp_path, monkeypatch):
    fleet = fleet_in(tmp_path / "a")
    sync(fleet, job(plant(project, {"link": "-> package0"})))
    monkeypatch.delattr(snapshot, "Storing")
    monkeypatch.delattr(workdirs, "listed")
    assert not sync(fleet, job(project))["a"].paths


def rewrite_and_keep_the_time(path):
    before = path.stat()
    path.write_text(path.read_text().upper())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def point_elsewhere(link):
    link.unlink()
    link.symlink_to("package1")


CHANGES = {
    "same size and time": lambda top: rewrite_and_keep_the_time(top / "package0/module1.py"),
    "mode": lambda top: (top / "package0/module1.py").chmod(0o755),
    "folder's mode": lambda top: (top / "package0").chmod(0o700),
    "folder's name": lambda top: (top / "package5").rename(top / "package6"),
    "empty folder": lambda top: (top / "empty").mkdir(),
    "link": lambda top: point_elsewhere(top / "link"),
    "a link's target appears": lambda top: (top / "../outside").write_text("text"),
    "listing is lost": lambda top: shutil.rmtree(contents.folder()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_last_snapshot_is_not_reused_after_a_change(project, tmp_path, monkeypatch, change):
    plant(project, {"link": "-> package0", "out": "-> ../outside"})
    snapshot.take(job(project), nodes=())
    time.sleep(0.02)  # the file system's clock moves on
    CHANGES[change](project)
    second = snapshot.take(job(project), nodes=())
    assert snapshot.outline(second)
    monkeypatch.setenv("ORCH_HOME", str(tmp_path / "with no memory"))
    assert second.code == snapshot.take(job(project), nodes=()).code


def test_a_file_behind_a_link_is_read_each_time(project):
    plant(project, {"out": "-> ../outside", "../outside": "first"})
    snapshot.take(job(project), nodes=())
    plant(project, {"../outside": "the second"})
    assert b"the second" in stored_bytes(snapshot.take(job(project), nodes=()))


def test_a_named_key_that_becomes_the_login_is_held_back_from_an_unchanged_project(project, heard):
    named = job(plant(project, {"lab.pem": KEY, ".env": "A=1"}), ".", "lab.pem")
    assert snapshot.take(named, nodes=()).left_out == snapshot.take(named, (), heard).left_out == {".env": PRIVATE}
    assert ".env" in heard.lines[0]
    taken = snapshot.take(named, [Node("a", "a.example", key=str(project / "lab.pem"))])
    assert KEY.encode() not in stored_bytes(taken)


def test_a_project_that_was_written_just_now_is_not_remembered(project, monkeypatch):
    monkeypatch.setattr(versions, "_FINE_TICK", 3600)
    snapshot.take(job(project), nodes=())
    assert not list((contents.folder().parent / "digests").glob("*-last-*"))


@pytest.mark.parametrize("kept_as", ["packed", "single", "data"])
def test_private_files_stay_here_however_they_would_be_stored(project, monkeypatch, kept_as):
    if kept_as == "single":
        monkeypatch.setattr(storing, "_WORTH_PACKING", 1000)
    if kept_as == "data":
        monkeypatch.setattr(snapshot, "MOST_STORED", 0)
    secrets = {"package1/lab.pem": KEY, "package2/.env": "A=secret\n" * 10_000, "plain": "B=secret"}
    plant(project, secrets | {".env": "-> plain"})
    for edit in ("first", "second"):
        taken = snapshot.take(job(plant(project, {"package1/edited": edit})), nodes=())
        assert taken.left_out == dict.fromkeys(secrets, PRIVATE)
        assert secrets.keys().isdisjoint(item.entry.path for item in snapshot.read(taken).items)
        stored = b"".join(map(contents.get, contents.digests()))
        assert KEY.encode() not in stored and b"=secret" not in stored


def test_a_file_that_is_alone_in_its_pack_is_not_taken_for_an_empty_pack(project, fleet_in, tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "_FILES_IN_A_PACK", 1)
    fleet = fleet_in(tmp_path / "a")
    sync(fleet, job(plant(project, {".env": "A=secret"})))
    edited = {"package3/module33.py": "edited"}
    sync(fleet, job(plant(project, edited)))
    assert harvest(tmp_path / "a") == FILES | edited


def test_a_content_that_is_damaged_here_fails_only_one_sync(project, fleet_in, tmp_path):
    new = {"package1/new.py": "in no node's cache yet"}
    taken = snapshot.take(job(plant(project, new)), nodes=())
    for pack in snapshot.read(taken).packs:
        os.truncate(contents.place(pack.digest), 0)  # as after a power cut
    fleet = fleet_in(tmp_path / "a")
    with pytest.raises(NotReady, match="cannot be delivered"):
        sync(fleet, job(project))
    sync(fleet, job(project))
    assert harvest(tmp_path / "a") == FILES | new
