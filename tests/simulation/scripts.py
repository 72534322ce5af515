"""Plays a schedule that a test has written, under all the checks of a random one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from orchestrator.inventory.model import Job
from tests.simulation import faults
from tests.simulation.cluster import Cluster, Scenario
from tests.simulation.world import Broken, sleep

Script = Callable[[Cluster], object]


def job(**settings: Any) -> Job:
    return Job(command="train", **settings)


def quick_job(**settings: Any) -> Job:
    return job(**{"restarts": 3, "peer_timeout": 6, "stop_grace": 1, **settings})


def played(script: Script, seed: int = 0, **scenario: Any) -> Cluster:
    cluster = Cluster(Scenario(**scenario), seed, trace=True)
    try:
        cluster.play(script)
    except Broken as broken:
        pytest.fail("\n".join([*cluster.world.trace, str(broken)]), pytrace=False)
    return cluster


def in_training(*strikes: tuple[faults.Fault, str, float]) -> Script:
    """Return a script that lets each fault strike once an attempt has trained for three seconds."""

    def script(cluster: Cluster) -> None:
        for fault, node, seconds in strikes:
            assert cluster.wait_for_training()
            sleep(3.0)
            faults.strike(cluster, fault, node, seconds)
            sleep(1.0)

    return script


def members(cluster: Cluster) -> list[str]:
    """Return the members of each attempt."""
    return [" ".join(attempt.members) for attempt in cluster.promises.attempts]


def posts(cluster: Cluster) -> list[str]:
    return [each.text for launch in cluster.promises.launches.values() for each in launch.notifications]


def last_reading(cluster: Cluster) -> str:
    """Return the state that `orch status` shows in the end, on a laptop that has had no part in the run."""
    return cluster.commands[-1].result.state
