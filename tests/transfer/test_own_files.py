"""A run's files are its own, and nothing that orch replaces is lost."""

import os
import shutil

import pytest

from orchestrator.events import QUIET
from orchestrator.node.files import history
from orchestrator.transfer import snapshot
from orchestrator.transfer.copy import copy, source_of
from orchestrator.transfer.fetch import fetch
from tests.transfer.trees import harvest, job, plant, put_aside, send

DATA = "data that counts as large"


@pytest.fixture
def take(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "LARGE", len(DATA) - 1)
    return lambda files: snapshot.take(job(plant(tmp_path / "project", files)), nodes=())


def test_a_second_run_gets_its_own_copy_of_data_from_the_first(fleet_in, tmp_path, take):
    taken = take({"model.pt": DATA})
    send(fleet_in(tmp_path / "run1"), taken, "run1")
    assert send(fleet_in(tmp_path / "run2"), taken, "run2")["a"].nbytes == 0
    assert os.stat(tmp_path / "run2/model.pt").st_mode & 0o200
    (tmp_path / "run2/model.pt").write_text("tuned")
    assert harvest(tmp_path / "run1") == {"model.pt": DATA}
    assert sorted(os.listdir(tmp_path / "run1")) == [".orch-workdir", "model.pt"]


def test_data_that_a_run_changed_without_a_trace_is_not_passed_on(fleet_in, tmp_path, take):
    taken = take({"model.pt": DATA, "train.py": ""})
    send(fleet_in(tmp_path / "run1"), taken, "run1")
    before = os.stat(tmp_path / "run1/model.pt")
    (tmp_path / "run1/model.pt").write_text(DATA.upper())
    os.utime(tmp_path / "run1/model.pt", ns=(before.st_atime_ns, before.st_mtime_ns))
    send(fleet_in(tmp_path / "run2"), taken, "run2")
    assert harvest(tmp_path / "run2") == {"model.pt": DATA, "train.py": ""}


def test_a_restart_ends_a_hard_link_that_an_earlier_release_made(fleet_in, tmp_path, take):
    taken = take({"model.pt": DATA})
    send(fleet_in(tmp_path / "run1"), taken)
    os.chmod(tmp_path / "run1/model.pt", 0o444)
    os.link(tmp_path / "run1/model.pt", tmp_path / "other-run.pt")
    send(fleet_in(tmp_path / "run1"), taken, attempt=2)
    assert harvest(tmp_path / "run1") == {"model.pt": DATA} and os.stat(tmp_path / "other-run.pt").st_nlink == 1


@pytest.mark.parametrize("folder", ["run1", "fixed"])
def test_a_restart_leaves_what_the_job_changed(fleet_in, tmp_path, take, heard, folder):
    taken = take({"state": "0", "todo/first": "", "last.pt": DATA, "set/shard": DATA + "!"})
    node = tmp_path / folder
    send(fleet_in(node), taken)
    plant(node, {"state": "7", "last.pt": "trained"})
    shutil.rmtree(node / "todo")
    shutil.rmtree(node / "set")
    send(fleet_in(node), taken, attempt=2, reporter=heard)
    assert harvest(node) == {"state": "7", "last.pt": "trained", "set/shard": DATA + "!"}
    assert "left so: last.pt, state, todo/first" in heard.lines[0]


def test_a_restart_does_not_take_another_runs_changes_for_its_own(fleet_in, tmp_path, take):
    taken = take({"state": "0"})
    node = tmp_path / "fixed"
    send(fleet_in(node), taken, "run1")
    send(fleet_in(node), taken, "run2")
    plant(node, {"state": "run2's"})
    send(fleet_in(node), taken, "run1", attempt=2)
    assert harvest(node) == {"state": "0"} and put_aside(node) == {"state": "run2's"}
    assert history.runs(str(node)) == {"run1"}


def test_fetch_keeps_an_edited_file_but_not_the_start_of_a_log(fleet_in, tmp_path):
    fleet = fleet_in(plant(tmp_path / "w", {"out/notes": "theirs", "out/log": "1\n", "out/same": "x"}))
    fetch(fleet, "out", tmp_path / "got", run="run1")
    plant(tmp_path, {"got/a/out/notes": "my edit", "w/out/log": "1\n2\n"})
    os.utime(tmp_path / "got/a/out/same", (5, 5))
    assert fetch(fleet, "out", tmp_path / "got", run="run1").results["a"].kept == ("out/notes",)
    assert harvest(tmp_path / "got/a") == harvest(tmp_path / "w")
    assert put_aside(tmp_path / "got/a") == {"out/notes": "my edit"}


@pytest.mark.parametrize("path", ["out", "out/"])
def test_fetch_does_not_mix_two_runs(fleet_in, tmp_path, path):
    plant(tmp_path, {"one/out/model": "1", "one/out/step-900/w": "1", "one/log": "1", "two/out/model": "2"})
    fetch(fleet_in(tmp_path / "one"), path, tmp_path / "got", run="run1")
    fetch(fleet_in(tmp_path / "one"), "log", tmp_path / "got", run="run1")
    got = plant(tmp_path / "got/a", {"mine": "notes"})
    fetch(fleet_in(tmp_path / "two"), path, tmp_path / "got", run="run2")
    top = "out/" if path == "out" else ""
    assert harvest(got) == {f"{top}model": "2", "log": "1", "mine": "notes"} and not (got / top / "step-900").exists()
    assert put_aside(got) == {f"{top}model": "1", f"{top}step-900/w": "1"}


@pytest.mark.parametrize("from_node", [False, True])
def test_copy_keeps_what_it_replaces_follows_links_and_holds_secrets_back(fleet_in, tmp_path, heard, from_node):
    plant(tmp_path, {"from/f": "new", "from/same": "x", "from/.env": "A=1", "from/w": "-> ../blob", "blob": "weights"})
    to = plant(tmp_path / "deep/to", {"f": "newer work", "same": "x"})
    os.utime(to / "same", (5, 5))
    fleet = fleet_in(tmp_path)
    source = source_of(f"{tmp_path}/from/", fleet["a"] if from_node else None, heard)
    assert copy(fleet, "from/", source, str(to), dict, heard).results["a"].replaced == ("f",)
    assert harvest(to) == {"f": "new", "same": "x", "w": "weights"} and put_aside(to) == {"f": "newer work"}
    assert heard.lines == ["Not sent, as private: .env. To send one, copy it by its own name."]
    assert [entry.path for entry in source_of(f"{tmp_path}/from/.env", None, QUIET).entries] == [".env"]


def test_a_copy_leaves_the_links_of_the_node_that_it_comes_from(fleet_in, tmp_path):
    files = {"blob": "weights", "model/w": "-> ../blob", "model/f": "", "model/g": f"-> {tmp_path}/model/f"}
    fleet = fleet_in(plant(tmp_path, files))
    source = source_of(f"{tmp_path}/model", fleet["a"], QUIET)
    assert copy(fleet, "model", source, str(tmp_path), dict, QUIET).results["a"].written.paths == ()
    assert harvest(tmp_path) == files
