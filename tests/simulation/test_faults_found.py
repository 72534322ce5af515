"""Faults of orch's that the simulator has found, each as the shortest schedule that shows it."""

from math import inf

import pytest

from tests.simulation import faults
from tests.simulation.scripts import in_training, last_reading, played, posts, quick_job


@pytest.mark.parametrize("seed", range(4))
def test_a_rank_0_that_was_replaced_does_not_post_the_restart_too(seed):
    cluster = played(in_training((faults.fail_gpu, "node0", 60)), seed, spares=2, job=quick_job(), length=5)
    assert len(posts(cluster)) == 3


@pytest.mark.parametrize("seed", range(4))
def test_readers_agree_where_a_loss_meets_the_time_limit(seed):
    script = in_training((faults.cut_off, "node1", 14))
    job = quick_job(restarts=0, time_limit=12)
    cluster = played(script, seed, size=4, job=job, takes_to_stop=inf, chatty=0)
    assert last_reading(cluster) in ("failed", "stopped")


@pytest.mark.parametrize("seed", range(4))
def test_two_coordinators_that_meet_after_a_split_post_the_success_once(seed):
    script = in_training((faults.cut_off, "node0", 20))
    cluster = played(script, seed, spares=1, job=quick_job(peer_timeout=60), length=5, coupling="none")
    assert posts(cluster) == ["succeeded"]
