"""Checks again, before a restart, what may have changed on this node since the plan was made."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

from ..protocol.checks import ProbeNote
from ..protocol.pool import Fitness
from ..protocol.recipes import Part
from ..protocol.rules import Timings


class NodeCheck:
    def __init__(self, name: str, timings: Timings, send: Callable[[str, ProbeNote], None]) -> None:
        """`send` gets a note to another node's `hear`, unless the link fails. Any thread may call it."""
        self._name = name
        self._timings = timings
        self._send = send

    def run(self, part: Part, check: float, nodes: Sequence[str]) -> Fitness:
        """Check the node, at the same time as the other `nodes` do. It blocks, so it gets a thread of its own."""
        return Fitness()

    def hear(self, node: str, note: ProbeNote) -> None:
        """Take a note from another node, on the supervisor's main thread. It may come before `run` has begun."""

    def variables(self, part: Part, dropped_rails: Sequence[int]) -> Mapping[str, str | None]:
        """Return the variables that the last check has changed for the next attempt. None unsets one."""
        return {}
