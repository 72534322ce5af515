"""Which checkpoint is chosen, on real folders with no processes: one for each rank's disk."""

import os
import shutil
from pathlib import Path

import pytest

from orchestrator.node.checkpoints import choice, disk, names
from orchestrator.node.protocol.checkpoints import Series, Start
from tests.transfer.trees import plant


class Disks:
    def __init__(self, folder, done="done", count=2):
        self.series = [Series(str(folder / str(rank)), "out", "step-*", done) for rank in range(count)]
        self.attempts = 0
        self.begin(None)

    def begin(self, seal):
        self.attempts += 1
        for rank, series in enumerate(self.series):
            os.makedirs(f"{series.folder}/{names.BOOKS}", exist_ok=True)
            disk.begin(series, Start(self.attempts, rank, tuple(range(len(self.series)))), seal)

    def write(self, step, *files_by_rank):
        for series, files in zip(self.series, files_by_rank, strict=False):
            plant(Path(series.folder) / f"step-{step}", files if isinstance(files, dict) else dict.fromkeys(files, "x"))

    @property
    def holdings(self):
        return {rank: disk.look(series) for rank, series in enumerate(self.series)}

    def choose(self, is_new_run=False):
        return choice.choose(self.series[0], self.holdings, is_new_run)

    @property
    def chosen(self):
        seal = self.choose().seal
        return seal and seal.name

    def secure(self):
        """As the copiers do."""
        seal = self.choose().seal
        for rank, series in enumerate(self.series):
            disk.save(series, seal)
            for path in seal.parts.get(rank, ()):
                disk.hold(series, path, rank)
                copy = Path(self.series[(rank + 1) % len(self.series)].folder) / names.copy_of(path, rank)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(Path(series.folder) / path, copy)
        for series in self.series:
            disk.settle(series, seal.name)

    def lose(self, rank):
        shutil.rmtree(self.series[rank].folder)


@pytest.fixture
def disks(tmp_path):
    return Disks(tmp_path)


def test_the_highest_step_with_its_done_file_is_chosen(disks):
    for step in (9, 100, 20, "best", "100-merged"):
        disks.write(step, ["weights", "done"])
    disks.write(200, ["weights"])
    assert (disks.chosen, disks.choose().passed) == ("step-100", {"step-200": "no node has a whole done"})


def test_without_a_done_file_every_writer_must_have_begun_a_newer_one(tmp_path):
    disks = Disks(tmp_path, done="")
    disks.write(1, ["a"], ["b"])
    assert disks.chosen is None
    disks.write(2, ["a"], ["b"])
    disks.write(3, ["a"])
    disks.write(4, ["a"])
    assert disks.chosen == "step-1"


def test_what_a_failed_attempt_left_never_counts(tmp_path):
    disks = Disks(tmp_path, done="")
    for step in (1, 3):
        disks.write(step, ["a"])
    disks.begin(choice.resumed(disks.choose().seal, False))
    disks.write(2, ["a"])
    assert disks.chosen == "step-1"
    disks.write(4, ["a"])
    assert disks.chosen == "step-2"


@pytest.mark.parametrize(
    "newer",
    [
        (["a", "done"],),
        (["a", "done"], ["b"]),
        (["a"], ["b", "done"]),
        ({"a": "x", "done": "x"}, {"b": "x", "done": "x"}),
    ],
    ids=["no part", "no marker", "none on rank 0", "short shard"],
)
@pytest.mark.parametrize("sealed", [True, False])
def test_one_that_is_less_than_the_one_before_is_passed_over(disks, newer, sealed):
    disks.write(1, ["a", "done"], {"b": "x" * 9000, "done": "x"})
    if sealed:
        disks.secure()
    disks.write(2, *newer)
    assert disks.chosen == "step-1"


def test_a_done_file_in_json_must_be_whole(tmp_path):
    disks = Disks(tmp_path, done="state.json")
    disks.write(1, {"state.json": "{}"})
    disks.write(2, {"state.json": '{"step": '})
    assert disks.chosen == "step-1"


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_disk_costs_only_what_was_not_copied_even_if_the_job_has_deleted_the_rest(disks, lost):
    disks.write(1, {"shard": "zero", "done": ""}, {"shard": "one!"})
    disks.secure()
    disks.write(2, {"shard": "zero", "done": ""}, {"shard": "one!"})
    for series in disks.series:
        shutil.rmtree(f"{series.folder}/step-1")
    disks.lose(lost)
    seal = disks.choose().seal
    assert seal.name == "step-1"
    for rank, errands in choice.errands(disks.series[0], seal, disks.holdings).items():
        assert [errand.path for errand in errands] == ["step-1/shard", "step-1/done"]
        assert (Path(disks.series[errands[0].holder].folder) / errands[0].place).read_text() == ["zero", "one!"][rank]


def test_a_first_checkpoint_is_not_trusted_when_a_disk_is_gone(disks):
    disks.write(1, ["a", "done"], ["b"])
    disks.lose(1)
    assert disks.chosen is None and not disks.choose().lost


def test_losing_both_copies_of_a_safe_checkpoint_is_told_apart(tmp_path):
    disks = Disks(tmp_path, count=3)
    disks.write(1, ["a", "done"], ["b"], ["c"])
    disks.secure()
    disks.lose(1), disks.lose(2)
    assert (disks.chosen, disks.choose().lost) == (None, "step-1")


def test_a_new_run_does_not_bring_back_what_the_user_deleted(disks):
    disks.write(1, ["a", "done"])
    disks.write(2, ["a", "done"])
    disks.secure()
    shutil.rmtree(f"{disks.series[0].folder}/step-2")
    assert (disks.chosen, disks.choose(is_new_run=True).seal.name) == ("step-2", "step-1")


def test_a_copy_stays_until_a_newer_one_is_safe(disks):
    books = Path(disks.series[1].folder) / names.BOOKS
    disks.write(1, ["a", "done"])
    disks.secure()
    disks.write(2, ["a", "done"])
    disks.begin(disks.choose().seal)
    assert (books / "step-1/0/step-1/a").exists()
    disks.secure()
    assert [path.name for path in books.glob("step-*")] == ["step-2"]
