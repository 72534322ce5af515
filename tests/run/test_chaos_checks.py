"""The chaos benchmark counts a broken promise, and nothing that the promise's limits allow."""

import math
from types import SimpleNamespace

import pytest

from benchmarks.chaos import checks
from benchmarks.chaos.play import Strike
from benchmarks.chaos.schedule import EVERY_KIND, draw
from tests.support.commands import Result
from tests.support.journal import Worker


def worker(attempt, node, writes):
    return Worker(attempt * 10, attempt * 10 + 1, node, 0, attempt, writes=writes)


def typed(verb, start, end, code=0):
    return SimpleNamespace(verb=verb, start=start, end=end, pids_left=set(), result=Result([], code, b"", b""))


def test_a_seed_fixes_rounds_of_two_or_three_faults_of_every_kind():
    rounds = [draw(1, number) for number in range(200)]
    assert rounds == [draw(1, number) for number in range(200)]
    assert {len(each.faults) for each in rounds} == {2, 3}
    assert {fault.kind for each in rounds for fault in each.faults} == set(EVERY_KIND)


@pytest.mark.parametrize(
    ("strikes", "counted"),
    [
        ([("kill_controller", 5, 5), ("fill_node_disk", 5, 20)], True),
        ([("freeze_node", 5, 6)], True),
        ([("freeze_node", 5, 9)], False),
        ([("kill_worker", 9, 9)], False),
        ([("kill_worker", 20, 20)], True),
    ],
)
def test_a_job_that_stops_at_ten_seconds(strikes, counted):
    game = SimpleNamespace(
        schedule=SimpleNamespace(size=1, peer_timeout=6),
        workers=[worker(1, "a", [0, 10])],
        strikes=[Strike(kind, "a", start, end) for kind, start, end in strikes],
    )
    assert bool(list(checks.healthy_jobs_stopped(game))) == counted


@pytest.mark.parametrize(
    ("strikes", "counted"),
    [
        ([("cut_off_node", 5, 40)], True),
        ([("pause_node", 5, 29)], False),
        ([("pause_node", 5, 25)], True),
        ([("kill_supervisor", 5, 5)], True),
        ([("kill_supervisor", 5, 5), ("refuse_ssh", 6, 25)], False),
        ([("refuse_ssh", 1, 2), ("kill_supervisor", 5, 5)], True),
        ([("freeze_supervisor", 5, math.inf)], True),
        ([("freeze_supervisor", 5, math.inf), ("cut_off_node", 6, 25)], False),
        ([("freeze_supervisor", 5, 22), ("cut_off_node", 6, 40)], True),
    ],
)
def test_an_old_attempt_that_writes_ten_seconds_into_the_next(strikes, counted):
    game = SimpleNamespace(
        schedule=SimpleNamespace(restarts=0),
        workers=[worker(1, "a", [0, 30]), worker(2, "b", [20, 40])],
        strikes=[Strike(kind, "a", start, end) for kind, start, end in strikes],
    )
    assert bool(list(checks.two_writers(game))) == counted


@pytest.mark.parametrize(
    ("commands", "counted"),
    [
        ([typed("down", 10, 12)], True),
        ([typed("down", 10, 12, code=1)], False),
        ([typed("restart", 5, 8), typed("down", 10, 12)], True),
        ([typed("restart", 5, 21), typed("down", 10, 12)], False),
        ([typed("down", 10, 12), typed("restart", 15, 21)], False),
        ([typed("down", 10, 12), typed("restart", 25, 27)], True),
    ],
)
def test_an_attempt_that_begins_at_twenty_seconds(commands, counted):
    game = SimpleNamespace(workers=[worker(1, "a", [0, 11]), worker(2, "a", [20, 30])], typed=commands)
    assert bool(list(checks.dishonest_downs(game))) == counted


@pytest.mark.parametrize(
    ("restarts", "strikes", "counted"),
    [(1, [], True), (2, [], False), (1, [("restart", 5, 6)], False)],
)
def test_three_attempts(restarts, strikes, counted):
    game = SimpleNamespace(
        schedule=SimpleNamespace(restarts=restarts),
        workers=[worker(number, "a", [number * 10, number * 10 + 5]) for number in (1, 2, 3)],
        strikes=[Strike(kind, "a", start, end) for kind, start, end in strikes],
    )
    assert bool(list(checks.extra_attempts(game))) == counted
