"""`copy` and `fetch` go by content, and read a file again only if it may have changed."""

import os
from types import SimpleNamespace

import pytest

from orchestrator import files
from orchestrator.events import QUIET
from orchestrator.node.files import versions
from orchestrator.transfer.copy import copy, source_of
from orchestrator.transfer.fetch import fetch, fetch_merged
from orchestrator.transfer.receipts import Location
from tests.transfer.trees import harvest, plant, put_aside

ARCHIVE_TIME = 10**18


def unpack(folder, text):
    """Writes a file as an archive with a fixed time would."""
    plant(folder, {"weights": text})
    os.utime(folder / "weights", ns=(ARCHIVE_TIME, ARCHIVE_TIME))
    return folder


@pytest.fixture
def hashed(monkeypatch):
    """The places that have been hashed for a comparison, on either side."""
    places = []
    digests = Location.digests

    def note(location, asked):
        places.extend(asked)
        return digests(location, asked)

    monkeypatch.setattr(Location, "digests", note)
    return places


@pytest.fixture(params=["copy", "copy from a node", "copy to a shared folder", "fetch", "merge"])
def way(request, fleet_in, tmp_path):
    """One way to bring a folder's contents to `target`. `bring` returns the number of files that were written."""
    target = tmp_path / "got" / "a"

    def bring(folder):
        if request.param == "fetch":
            return fetch(fleet_in(folder), ".", target.parent).require("failed")["a"].copied
        if request.param == "merge":
            return fetch_merged(fleet_in(folder), ".", target).require("failed")["a"].copied
        fleet = fleet_in(*[tmp_path] * (3 if "shared" in request.param else 1))
        source = source_of(f"{folder}/", fleet["a"] if "node" in request.param else None, QUIET)
        copied = copy(fleet, f"{folder}/", source, f"{target}/", dict, QUIET).require("failed")
        return sum(len(each.written.paths) for each in copied.values())

    return SimpleNamespace(bring=bring, target=target)


def test_an_edit_of_the_source_that_keeps_size_and_time_arrives(way, tmp_path):
    way.bring(unpack(tmp_path / "from", "old"))
    assert way.bring(unpack(tmp_path / "from", "new")) == 1
    assert harvest(way.target) == {"weights": "new"}
    assert put_aside(way.target) == {"weights": "old"}


def test_another_source_that_is_older_than_the_copy_arrives(way, tmp_path):
    older = unpack(tmp_path / "older", "one")
    way.bring(unpack(tmp_path / "newer", "two"))
    way.bring(older)
    assert harvest(way.target) == {"weights": "one"}


def test_an_edit_of_the_copy_that_keeps_size_and_time_is_replaced(way, tmp_path):
    way.bring(unpack(tmp_path / "from", "good"))
    unpack(way.target, "lost")
    way.bring(tmp_path / "from")
    assert harvest(way.target) == {"weights": "good"}


def test_neither_a_first_copy_nor_its_repeats_hash_anything(way, tmp_path, hashed):
    unpack(tmp_path / "from", "same")
    assert [way.bring(tmp_path / "from") for _ in range(3)] == [1, 0, 0]
    assert hashed == []


@pytest.mark.parametrize("record", [None, "{", '{"format": 1, "files": 7}'])
def test_without_a_receipt_an_equal_file_is_hashed_once_and_not_sent(way, tmp_path, hashed, record):
    way.bring(unpack(tmp_path / "from", "same"))
    [kept] = (files.home() / "receipts").iterdir()
    kept.unlink()
    if record:
        kept.write_text(record)
    assert [way.bring(tmp_path / "from") for _ in range(2)] == [0, 0]
    assert len(hashed) == 2


def test_a_stale_file_with_another_mode_gets_both(way, tmp_path):
    way.bring(unpack(tmp_path / "from", "old"))
    os.chmod(unpack(tmp_path / "from", "new") / "weights", 0o700)
    way.bring(tmp_path / "from")
    assert harvest(way.target) == {"weights": "new"}
    assert os.stat(way.target / "weights").st_mode & 0o777 == 0o700


def test_the_node_that_a_copy_comes_from_does_not_hash_its_own_files(fleet_in, tmp_path, hashed):
    folder = f"{unpack(tmp_path / 'model', 'same')}/"
    fleet = fleet_in(tmp_path)
    copied = copy(fleet, folder, source_of(folder, fleet["a"], QUIET), folder, dict, QUIET)
    assert copied.results["a"].written.paths == ()
    assert hashed == []


def test_a_file_system_that_keeps_no_ctime_gives_no_version(tmp_path, monkeypatch):
    status = SimpleNamespace(st_ino=2, st_size=3, st_mtime_ns=ARCHIVE_TIME, st_ctime_ns=ARCHIVE_TIME)
    monkeypatch.setattr(versions, "os", SimpleNamespace(path=os.path, stat=lambda place: status))
    assert versions.of_files(str(tmp_path), ["weights"]) == [""]
    status.st_ctime_ns += 10**9
    assert versions.of_files(str(tmp_path), ["weights"]) != [""]
