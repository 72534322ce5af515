"""A node, and stand-ins for what the product asks of its process table and its claims."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from orchestrator.node.protocol.runs import Occupancy
from tests.simulation.disk import Disk
from tests.simulation.job import Job
from tests.simulation.world import Machine, Process, Running

STATE_DIR = "/state"


class Node(Machine):
    def __init__(self, cluster: Any, name: str) -> None:
        super().__init__(cluster.world, name)
        self.cluster = cluster
        self.disk = Disk()
        self.sockets: dict[str, Any] = {}
        self.supervisor: Any = None  # the last that was started here
        self.is_on = True
        self.is_dead = False  # it never comes back
        self.boots = 1
        self.hardware_faults = 0  # while there are any, it fails its check
        self.hung_drivers = 0  # while there are any, its check does not end
        # For each node, the last moment at which it is known here, through any chain of messages, to have been alive.
        self.news: dict[str, float] = {}

    @property
    def jobs(self) -> list[Job]:
        return [process for process in self.processes if isinstance(process, Job)]

    @property
    def holds_gpus(self) -> bool:
        return any(process.holds_gpus for process in self.processes)

    def lose_power(self) -> None:
        self.is_on = False
        for process in list(self.processes):
            process.end()
        self.disk.root.lose_power()

    def boot(self) -> None:
        if not self.is_on and not self.is_dead:
            self.is_on = True
            self.boots += 1
            self.zero = 20 - self.world.now * self.rate  # its clock begins anew


def _node() -> Node:
    return Running.process.machine


def _send(pids: Iterable[int], number: signal.Signals) -> None:
    wanted = set(pids)
    for process in list(_node().processes):
        if process.pid in wanted and isinstance(process, Job):
            process.signal(number)
        elif process.pid in wanted:
            assert number is signal.SIGKILL
            process.world.log(process.name, "has its supervisor killed by a helper")
            process.end()


def _family(pids: Iterable[int]) -> list[int]:
    parents = list(pids)
    return parents + [job.pid for job in _node().jobs if job.supervisor.pid in parents]


def _hold_gpus(holds: bool) -> None:
    process: Process = Running.process
    process.holds_gpus = holds


def _announce_restart(run: str, generation: int) -> None:
    Running.process.announced_restart = generation


PROCESS_TABLE = {
    "send": _send,
    "family": _family,
    "holding": sorted,
    "start_time": lambda pid: 1,
    "markers": lambda: [job.marker for job in _node().jobs],
    "marked": lambda marker, known=None: [job.pid for job in _node().jobs if job.marker == marker],
}
claims = SimpleNamespace(
    gpus=lambda call, request: _hold_gpus(True),
    inherit=lambda run: _hold_gpus(_node().holds_gpus),
    occupancy=lambda: Occupancy({}, []),
    owners=dict,
    announce_restart=_announce_restart,
    announced_restarts=lambda run: [each.announced_restart for each in _node().processes if each.announced_restart],
)
sysfs = SimpleNamespace(boot_id=lambda: f"boot {_node().boots}")
