from dataclasses import field
from typing import Any

from orchestrator.node.frozen import frozen
from orchestrator.node.protocol.runs import Again


@frozen
class Launch:
    command: str | tuple[str, ...]  # shell text or an argument vector; empty where the job has no command
    env: dict[str, str] = field(default_factory=dict, repr=False)  # on top of the plan's; never stored
    secrets: tuple[str, ...] = ()  # the names in `env` whose values are masked in the output
    again: Again | None = Again()  # None where the nodes cannot make a later attempt by themselves
    copying: Any = None  # for the copier of checkpoints


@frozen
class Lineage:
    """For a run with a folder of its own: the runs whose work it may continue."""

    run: str
    earlier: tuple[str, ...]  # the newest first; their folders differ from its own only in the id
    repeats: bool = False  # it is there to train again what they have finished
