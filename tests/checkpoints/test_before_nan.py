"""The checkpoint that is held from before a NaN loss, and the rollback to it."""

from dataclasses import replace

import pytest

from orchestrator.node.checkpoints import restore
from orchestrator.node.checkpoints.chooser.choice import Criteria
from orchestrator.node.checkpoints.manifests import names
from orchestrator.node.protocol import Refusal
from orchestrator.node.protocol.checkpoints import Scan, StoreManifest
from orchestrator.node.protocol.loss import Loss
from tests.checkpoints.cluster import SECOND


class Trainer:
    """Logs a loss and saves every ten steps, and keeps only its newest checkpoint. Its clock may be off."""

    def __init__(self, cluster, clock_ahead=0.0, name="step-{step}"):
        self.cluster = cluster
        self._clock_ahead = clock_ahead
        self._name = name
        self._last = cluster.resumption.name
        self.loss = Loss(attempt=cluster.start.attempt, started_at=self._now())

    def _now(self):
        return self.cluster.now / SECOND + self._clock_ahead

    def train(self, *steps, finite=True, logs=True, copies=True):
        cluster = self.cluster
        for step in steps:
            cluster.pass_time(60)
            if logs and finite:
                self.loss = replace(self.loss, finite_step=step, finite_at=self._now(), nan_at=None)
            elif logs:
                self.loss = replace(self.loss, nan_at=self.loss.nan_at or self._now())
            cluster.replicator.loss = self.loss
            name = self._name.format(step=step, epoch=step // 10)
            cluster.save(name, {"w": f"a{step}", "done": ""}, {"shard": f"b{step}"})
            for node in cluster.members if self._last else ():
                cluster.remove(node, self._last)
            self._last = name
            if copies:
                cluster.replicate()
            else:
                cluster.look()
                cluster.look()


def roll_back(cluster, loss, had=""):
    cluster.end()
    cluster.start = replace(cluster.start, attempt=cluster.start.attempt + 1, epoch=cluster.start.epoch + 1)
    criteria = Criteria(cluster.start, before_nan=loss, had=had)
    resumptions = restore.restart(cluster, cluster.first, cluster.members, cluster.spares, criteria)
    cluster._begin(resumptions)
    return cluster.resumption.name


def diverged(cluster, **options):
    trainer = Trainer(cluster, **options)
    trainer.train(10, 20)
    trainer.train(30, finite=False, logs=False)  # ruined, before any line says so
    trainer.train(40, 50, 60, 70, finite=False)
    return trainer


def saves_with_copies(cluster, node):
    return {path.split("/")[0] for path in cluster.contents(node, names.BACKUP_STORE) if path.count("/") > 1}


@pytest.mark.parametrize("clock_ahead", [0, 600, -600])
def test_the_last_sound_checkpoint_outlasts_the_jobs_rotation_and_a_lost_disk(disks, clock_ahead):
    cluster = disks("abs", members="ab")
    trainer = diverged(cluster, clock_ahead=clock_ahead)
    assert cluster.replicator.before_nan == "step-20"
    assert all(len({each for each in saves_with_copies(cluster, node) if "save" in each}) <= 3 for node in "abs")

    cluster.lose_disk("b")
    assert roll_back(cluster, trainer.loss) == "step-20"
    assert cluster.contents("b", "step-20") == {"w": b"a20", "done": b"", "shard": b"b20"}


def test_a_save_outlasts_the_jobs_rotation_though_no_copy_ever_gets_its_turn(disks):
    cluster = disks()
    trainer = Trainer(cluster)
    trainer.train(10, 20, 30, 40, copies=False)
    trainer.train(50, 60, 70, 80, finite=False, copies=False)
    assert cluster.replicator.before_nan == "step-40"
    assert len(saves_with_copies(cluster, "a")) <= 3
    assert roll_back(cluster, trainer.loss) == "step-40"
    assert cluster.contents("b", "step-40") == {"w": b"a40", "done": b"", "shard": b"b40"}


def test_a_slow_copy_neither_loses_a_later_sound_save_nor_is_broken_off_for_it(disks):
    cluster = disks()
    trainer = Trainer(cluster)
    trainer.train(10, 20)

    def go_on_training():
        cluster.during_copy = lambda: None
        trainer.train(40, 50, copies=False)
        trainer.train(60, 70, 80, finite=False, copies=False)
        on_disk.append(len(saves_with_copies(cluster, "a")))

    on_disk = []
    cluster.during_copy = go_on_training
    trainer.train(30)
    assert on_disk == [4]  # the last safe one, the one on its way, the held one, and links to the job's own newest
    assert cluster.replicate() == "step-80"
    cluster.lose_disk("a")
    assert roll_back(cluster, trainer.loss) == "step-50"


def test_a_save_is_held_though_the_finite_loss_is_heard_only_after_the_job_has_deleted_it(disks):
    cluster = disks()
    trainer = Trainer(cluster)
    trainer.train(10)
    trainer.train(20, logs=False, copies=False)
    trainer.loss = replace(trainer.loss, finite_step=20)
    trainer.train(30, 40, 50, 60, finite=False, copies=False)
    assert roll_back(cluster, trainer.loss) == "step-20"


def test_a_save_is_kept_once_one_scan_has_seen_it_finished(disks, monkeypatch):
    cluster = disks()
    trainer = Trainer(cluster)
    trainer.train(10)
    ask = cluster.ask

    def ask_too_late(requests):
        if any(isinstance(each, Scan) and each.writing == "step-20" for each in requests.values()):
            for node in "ab":
                cluster.remove(node, "step-20")
        return ask(requests)

    monkeypatch.setattr(cluster, "ask", ask_too_late)
    trainer.train(20)
    trainer.train(30, finite=False)
    assert roll_back(cluster, trainer.loss) == "step-20"
    assert cluster.contents("b", "step-20") == {"w": b"a20", "done": b"", "shard": b"b20"}


def test_a_copy_that_goes_on_between_the_links_and_the_hold_leaves_the_new_save(disks, monkeypatch):
    cluster = disks()
    trainer = Trainer(cluster)
    trainer.train(10, 20)
    trainer.train(30, logs=False, copies=False)
    ask = cluster.ask

    def copy_once_it_is_stored(requests):
        answers = ask(requests)
        if any(isinstance(each, StoreManifest) for each in requests.values()):
            monkeypatch.setattr(cluster, "ask", ask)
            cluster.replicator.replicate()
        return answers

    monkeypatch.setattr(cluster, "ask", copy_once_it_is_stored)
    trainer.train(40, copies=False)
    trainer.train(50, finite=False, copies=False)
    assert roll_back(cluster, trainer.loss) == "step-40", cluster.resumption.notes


def test_a_save_that_is_still_open_leaves_no_links(disks):
    cluster = disks()
    cluster.open_files.add(f"{cluster.folders['a']}/step-10/w")
    Trainer(cluster).train(10)
    assert not saves_with_copies(cluster, "a")


def test_a_sound_save_that_was_only_glimpsed_forbids_a_start_from_step_0(disks):
    cluster = disks()
    trainer = Trainer(cluster)
    cluster.save("step-10", {"w": "a10", "done": ""})
    cluster.look()
    cluster.remove("a", "step-10")
    trainer.loss = replace(trainer.loss, finite_step=12, finite_at=cluster.now / SECOND)
    trainer.train(20, finite=False)
    with pytest.raises(Refusal, match="cannot resume from step-10"):
        roll_back(cluster, trainer.loss, had=cluster.replicator.had_sound)


def test_checkpoints_that_count_epochs_go_by_their_time(disks):
    cluster = disks()
    trainer = Trainer(cluster, name="step-{epoch}")
    trainer.train(10, 20)
    trainer.train(30, 40, 50, 60, finite=False)
    assert roll_back(cluster, trainer.loss) == "step-2"


def test_a_rollback_sets_the_later_ones_aside_for_good(disks):
    cluster = disks()
    assert roll_back(cluster, diverged(cluster).loss) == "step-20"
    assert not cluster.contents("a", "step-70")
    assert [data for path, data in cluster.contents("a").items() if path.startswith(names.ASIDE)].count(b"a70") == 1
    cluster.end()
    assert cluster.restart() == "step-20"


def test_an_attempt_that_resumes_from_a_ruined_checkpoint_goes_back_to_the_held_one(disks):
    cluster = disks()
    diverged(cluster)
    cluster.end()
    assert cluster.restart() == "step-70"
    trainer = Trainer(cluster)
    trainer.train(80, 90, 100, finite=False)
    assert roll_back(cluster, trainer.loss) == "step-20"


def test_the_hold_moves_on_once_the_loss_is_finite_again(disks):
    cluster = disks()
    diverged(cluster).train(80)
    assert (cluster.replicator.held, cluster.replicator.before_nan) == ("step-80", "")


def test_a_rollback_starts_over_only_where_no_checkpoint_was_ever_sound(disks):
    cluster = disks()
    trainer = Trainer(cluster)
    trainer.train(10, 20, finite=False)
    with pytest.raises(Refusal, match="cannot resume from step-5"):
        roll_back(cluster, trainer.loss, had="step-5")
    assert roll_back(cluster, trainer.loss) == ""


def test_a_late_rollback_spares_what_a_later_attempt_has_saved(disks):
    cluster = disks()
    loss = diverged(cluster).loss
    roll_back(cluster, loss)
    Trainer(cluster).train(30, 40)
    assert roll_back(cluster, loss) == "step-40"


def test_a_new_run_can_start_from_it(disks):
    cluster = disks()
    diverged(cluster)
    cluster.end()
    assert cluster.up(command="train --lr 0.1", origin=("run1", "step-20")) == "step-20"
    assert cluster.contents("a", "step-20")["w"] == b"a20"


def test_a_fresh_start_moves_it_aside(disks):
    cluster = disks()
    diverged(cluster)
    cluster.end()
    cluster.up(fresh=True)
    assert b"a20" in [data for path, data in cluster.contents("a").items() if path.startswith(names.ASIDE)]
