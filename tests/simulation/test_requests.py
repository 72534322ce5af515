"""`orch drain`, `orch down --after-checkpoint` and a node's shutdown, in scripted schedules."""

import pytest

from orchestrator.errors import NotReady
from tests.simulation import faults
from tests.simulation.laptop import Command, type_down_after_checkpoint
from tests.simulation.scripts import in_training, last_reading, members, played, posts, quick_job
from tests.simulation.world import sleep

watched_or_not = pytest.mark.parametrize("is_watched", [False, True], ids=["unwatched", "watched"])
STAYS = 1000  # seconds until the terminal is closed
LEAVES = 1


def result_of(cluster, verb):
    return next(command.result for command in cluster.commands if command.verb == verb)


@watched_or_not
@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("node", ["node0", "node1"])
def test_a_drain_waits_for_the_next_checkpoint_and_costs_no_restart(node, restarts, is_watched):
    script = in_training((faults.drain, node, STAYS))
    cluster = played(script, size=2, spares=1, job=quick_job(restarts=restarts), length=20, is_watched=is_watched)
    first, second = cluster.promises.attempts
    assert members(cluster) == ["node0 node1", "node0 node1".replace(node, "spare0")]
    assert len(first.saves) == 1
    assert second.record.restarts_left == restarts
    assert result_of(cluster, "drain").state == "running"
    assert posts(cluster) == [
        f"has started attempt 2\nspare0 takes the place of {node}, which was drained.",
        "succeeded",
    ]
    assert last_reading(cluster) == "succeeded"


def test_a_checkpoint_from_before_the_request_does_not_count():
    def script(cluster):
        attempt = cluster.wait_for_training()
        while not attempt.saves:
            sleep(1)
        sleep(1)
        faults.strike(cluster, faults.drain, "node1", STAYS)

    cluster = played(script, size=2, spares=1, job=quick_job(), length=30)
    assert len(cluster.promises.attempts[0].saves) == 2


def test_drain_now_waits_for_no_checkpoint_and_moves_a_job_of_one_node():
    cluster = played(in_training((faults.drain_now, "node0", STAYS)), size=1, spares=1, job=quick_job(), length=20)
    assert members(cluster) == ["node0", "spare0"]
    assert not cluster.promises.attempts[0].saves


def test_a_command_finds_an_attempt_that_is_only_on_a_spare_which_it_has_not_heard():
    def script(cluster):
        in_training((faults.drain_now, "node0", LEAVES), (faults.cut_ssh, "spare0", 15))(cluster)
        cluster.promises.has_user_stepped_in = True
        Command(cluster.laptops["owner"], "down", type_down_after_checkpoint)

    cluster = played(script, size=1, spares=1, job=quick_job(), length=100, is_watched=False)
    assert members(cluster) == ["node0", "spare0"]
    assert result_of(cluster, "down").attempt == 2


def test_a_drain_outlives_its_terminal_and_the_coordinator():
    script = in_training((faults.drain, "node1", LEAVES), (faults.die, "node0", 0))
    cluster = played(script, spares=2, job=quick_job(), length=20, is_watched=False)
    assert members(cluster)[-1] == "spare0 spare1 node2"
    assert result_of(cluster, "drain") is None


@pytest.mark.parametrize("drained", ["node1", "spare0"])
def test_a_drained_node_never_steps_in_again(drained):
    def script(cluster):
        in_training((faults.drain_now, drained, STAYS))(cluster)
        sleep(5)
        in_training((faults.fail_gpu, "node0", 20))(cluster)

    cluster = played(script, size=2, spares=1, job=quick_job(), length=30, is_watched=False)
    assert members(cluster)[-1] == "node0 node1".replace(drained, "spare0")
    assert last_reading(cluster) == "succeeded"


def test_with_no_spare_a_drain_is_refused_and_the_job_is_left_alone():
    cluster = played(in_training((faults.drain_now, "node1", STAYS)), size=2, job=quick_job(), length=10)
    assert isinstance(result_of(cluster, "drain"), NotReady)
    assert posts(cluster) == ["succeeded"]


def test_if_the_spare_fails_its_check_the_job_goes_on_where_it_was():
    script = in_training((faults.fail_gpu, "spare0", 100), (faults.drain_now, "node1", STAYS))
    cluster = played(script, size=2, spares=1, job=quick_job(restarts=0), length=20)
    assert members(cluster) == ["node0 node1", "node0 node1"]
    assert "spare0 has lost a GPU" in result_of(cluster, "drain").message
    assert last_reading(cluster) == "succeeded"


@watched_or_not
@pytest.mark.parametrize("terminal_stays", [LEAVES, STAYS])
def test_down_after_checkpoint_stops_at_the_next_one(terminal_stays, is_watched):
    script = in_training((faults.down_after_checkpoint, "node0", terminal_stays))
    cluster = played(script, size=2, job=quick_job(), length=30, is_watched=is_watched)
    (attempt,) = cluster.promises.attempts
    assert len(attempt.saves) == 1
    assert posts(cluster) == ["was stopped"]
    assert last_reading(cluster) == "stopped"


def test_down_after_checkpoint_outlasts_a_failure():
    script = in_training((faults.down_after_checkpoint, "node0", LEAVES), (faults.crash, "node1", 0))
    cluster = played(script, size=2, job=quick_job(), length=30, is_watched=False)
    assert [len(attempt.saves) for attempt in cluster.promises.attempts] == [0, 1]
    assert last_reading(cluster) == "stopped"


@watched_or_not
@pytest.mark.parametrize("seed", range(3))  # the job exits with 0 under some
@pytest.mark.parametrize("node", ["node0", "node1"])
def test_when_a_node_shuts_down_a_spare_goes_on(node, seed, is_watched):
    def script(cluster):
        in_training((faults.terminate_supervisor, node, 0))(cluster)
        faults.strike(cluster, faults.die, node)

    cluster = played(script, seed, size=2, spares=1, job=quick_job(), length=10, is_watched=is_watched)
    assert members(cluster) == ["node0 node1", "node0 node1".replace(node, "spare0")]
    assert last_reading(cluster) == "succeeded"
