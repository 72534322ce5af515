"""The pace of a watch, and what it tells the supervisor. Its threads take turns in the test's own, by a mock clock."""

import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.node.checkpoints.copier import replication_loop
from orchestrator.node.checkpoints.copier.replication_loop import ReplicationLoop, pause_between_scans
from orchestrator.node.checkpoints.disk import unmatched
from tests.checkpoints.kit import SECOND, START, Folder, files


class Asleep(BaseException):
    """A thread would wait, for so many seconds."""


class Watch:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.now = 0.0
        self.told = {}
        self.meanwhile = []  # the seconds between the looks that fall while the copying thread waits
        self.replicator = mock.Mock(
            safe="safe",
            warning="",
            disk_warning="",
            before_nan="",
            is_superseded=False,
            is_replicated=True,
            has_seen_save=False,
            files_at_rest=0,
            loss=None,
        )
        self.threads = mock.Mock()
        monkeypatch.setattr(replication_loop, "Replicator", lambda *_: self.replicator)
        monkeypatch.setattr(replication_loop, "in_background", self.threads)
        monkeypatch.setattr(replication_loop, "time", SimpleNamespace(monotonic=lambda: 1000 + self.now))
        monkeypatch.setattr(replication_loop, "threading", SimpleNamespace(Lock=threading.Lock, Event=self._event))
        self.watching = ReplicationLoop(None, folder.series, "ab", "", None, self.told.update)

    def _event(self):
        event = threading.Event()

        def wait(timeout=None):
            if timeout is None and self.meanwhile and not event.is_set():
                self.look(self.meanwhile.pop(0))
            if not event.is_set():
                raise Asleep(timeout)
            return True

        event.wait = wait
        return event

    def _run(self, thread):
        try:
            self.threads.call_args_list[thread].args[0]()
        except Asleep as asleep:
            return asleep.args[0]
        return "ended"

    def look(self, after=0.0):
        """Run the recording thread, and return for how long it then waits."""
        self.pass_time(after)
        return self._run(0)

    def copy(self, *looks_after):
        """Run the copying thread, and return when it made which of its requests."""
        made = []
        for name in ("enlist_spares", "replicate"):
            work = getattr(self.replicator, name)
            work.side_effect = self._noting(made, name, work.side_effect)
        self.meanwhile = list(looks_after)
        self.outcome = self._run(1)
        return made

    def _noting(self, made, name, error):
        def note():
            made.append((name, self.now))
            if error:
                raise error

        return note

    def pass_time(self, seconds):
        self.now += seconds


@pytest.fixture
def watch(tmp_path, monkeypatch):
    return Watch(Folder(tmp_path / "out", workdir=str(tmp_path)), monkeypatch)


def test_a_large_cluster_is_looked_at_less_often():
    assert [pause_between_scans(disks) for disks in (1, 10, 100, 10_000)] == [0.5, 0.5, 5, 60]


@pytest.mark.parametrize(
    ("takes", "is_new", "pause"), [(0, False, 0.5), (0.3, False, 1.5), (9, False, 3), (9, True, 0.5)]
)
def test_a_slow_look_is_followed_by_a_longer_pause_unless_a_save_is_new(watch, takes, is_new, pause):
    def record(now):
        if watch.told:
            raise Asleep("scans again")
        watch.pass_time(takes)

    if is_new:
        os.makedirs(f"{watch.folder.series.folder}/step-7")
    watch.watching._may_record.wait = watch.pass_time
    watch.replicator.record.side_effect = record
    assert watch.look() == "scans again"
    assert watch.now == pytest.approx(takes + pause)
    assert watch.told == {"checkpoint": "safe", "trouble": "", "warning": "", "disk_warning": "", "before_nan": ""}


@pytest.mark.parametrize(
    ("files", "saves_at", "next_look"), [(900, None, 0.5), (20_000, None, 10), (10**6, None, 30), (10**6, 2, 2)]
)
def test_many_files_at_rest_are_scanned_seldom_but_a_new_save_at_once(watch, files, saves_at, next_look):
    def wait(seconds):
        watch.pass_time(seconds)
        if watch.now == saves_at:
            os.makedirs(f"{watch.folder.series.folder}/step-7")

    watch.watching._may_record.wait = wait
    watch.replicator.files_at_rest = files
    watch.replicator.record.side_effect = [None, Asleep("scans again")]
    assert (watch.look(), watch.now) == ("scans again", next_look)


def test_the_trouble_with_a_look_is_told_until_one_succeeds(watch):
    watch.replicator.record.side_effect = [OSError("down"), None]
    for trouble in ("down", ""):
        watch.look()
        assert watch.told["trouble"] == trouble


def test_the_trouble_with_a_copy_is_told_until_the_save_is_secured(watch):
    watch.replicator.configure_mock(is_replicated=False, warning="odd")
    watch.replicator.replicate.side_effect = OSError("full")
    watch.copy(0)
    assert watch.told.items() >= {"checkpoint": "safe", "trouble": "full", "warning": "odd"}.items()
    watch.replicator.is_replicated = True
    watch.look()
    assert watch.told["trouble"] == ""


def test_spares_are_asked_at_once_and_then_every_ten_seconds(watch):
    assert watch.copy(9, 1, 9, 1) == [("enlist_spares", 0), ("enlist_spares", 10), ("enlist_spares", 20)]


@pytest.mark.parametrize(("error", "times"), [(None, [0, 2, 3, 5]), (OSError("full"), [0, 3])])
def test_a_copy_follows_each_look_but_waits_three_seconds_after_a_failure(watch, error, times):
    watch.replicator.is_replicated = False
    watch.replicator.replicate.side_effect = error
    assert [now for name, now in watch.copy(2, 1, 2) if name == "replicate"] == times


def test_a_copy_is_followed_by_a_look_without_a_pause(watch):
    watch.replicator.is_replicated = False
    watch.copy()
    watch.look()
    assert watch.replicator.record.call_count == 2


def test_a_stop_ends_both_threads_and_tells_nothing_more(watch):
    watch.copy()
    watch.replicator.record.side_effect = lambda now: watch.watching.stop()
    assert (watch.look(), watch.told) == ("ended", {})
    assert (watch.copy(), watch.outcome) == ([], "ended")


def test_a_watch_that_is_superseded_looks_no_more(watch):
    watch.replicator.is_superseded = True
    assert (watch.look(), watch.replicator.record.call_count) == ("ended", 0)
    assert watch.watching.finish() is False


@pytest.mark.parametrize(("is_replicated", "work"), [(True, ["record"]), (False, ["record", "replicate"] * 2)])
def test_the_end_waits_for_the_copy_in_hand_and_then_tries_twice(watch, is_replicated, work):
    watch.copy()
    watch.replicator.reset_mock()
    watch.replicator.is_replicated = is_replicated
    watch.threads.return_value.join = watch.copy
    assert watch.watching.finish() is True
    assert watch.outcome == watch.look() == "ended"
    assert [name for name, *_ in watch.replicator.method_calls] == work


def test_a_stray_is_warned_of_at_its_second_sight_until_a_save_matches(watch):
    watch.folder.backups.set_start(START)
    watch.folder.write("v0/step-1", files(""))
    watch.look(after=200)
    watch.look(after=9.75)
    assert watch.told["warning"] == ""
    watch.look(after=0.25)
    warning = (
        "the job has saved /out/v0/step-1, but no checkpoint matches /out/step-*, so a restart would lose that work"
    )
    assert watch.told["warning"] == warning
    watch.folder.write("v0/step-1", files("", at=1))
    watch.folder.write("v0/step-2", files(""))
    watch.look(after=100)
    assert watch.told["warning"] == warning
    watch.replicator.has_seen_save = True
    watch.look()
    assert watch.told["warning"] == ""


def test_a_draft_that_is_gone_at_the_second_sight_is_no_stray(watch):
    watch.folder.backups.set_start(START)
    watch.folder.write("v0/step-1", files(""))
    watch.look()
    (watch.folder.path / "v0/step-1").unlink()
    watch.look()
    assert watch.told["warning"] == ""


@pytest.mark.parametrize(
    ("path", "at", "is_stray"),
    [
        ("work/a/b/c/d/ckpt-1", 100, True),
        ("work/a/b/c/d/ckpt-1", 99, False),
        ("work/a/b/c/d/e/ckpt-1", 100, False),
        ("work/.cache/ckpt-1", 100, False),
        ("work/ckpt-1.log", 100, False),
        ("work/out/step-1", 100, False),
        ("other/ckpt-1", 100, False),
    ],
)
def test_a_stray_is_new_and_lies_near_the_top_of_the_workdir(tmp_path, path, at, is_stray):
    Folder(tmp_path).write(path, files("", at=at))
    series = Folder(tmp_path / "work/out", workdir=str(tmp_path / "work")).series
    assert unmatched.find(series, 100 * SECOND) == (str(tmp_path / path) if is_stray else "")


def test_nothing_above_the_workdir_is_searched_but_the_checkpoints_own_folder(tmp_path):
    folder = Folder(tmp_path / "out", workdir=str(tmp_path / "out/work"))
    folder.write("../ckpt-1", files(""))
    assert unmatched.find(folder.series, 0) == ""
    folder.write("ckpt-2", files(""))
    assert unmatched.find(folder.series, 0) == str(folder.path / "ckpt-2")


@pytest.mark.parametrize(("most", "is_found"), [(2, False), (3, True)])
def test_the_search_gives_up_in_a_large_tree(tmp_path, monkeypatch, most, is_found):
    monkeypatch.setattr(unmatched, "_MOST_ENTRIES", most)
    folder = Folder(tmp_path / "out", workdir=str(tmp_path / "out"))
    folder.write("a/b/ckpt-1", files(""))
    assert bool(unmatched.find(folder.series, 0)) == is_found
