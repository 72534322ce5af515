"""What preparing a job yields for each node."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.node.protocol.copying import Copying
from orchestrator.node.protocol.recipes import LaterCommands


@dataclass(frozen=True)
class Launch:
    """The command that one node starts, and what the node needs to start it again by itself."""

    command: str | tuple[str, ...]  # shell text or an argument vector; empty where the job has no command
    env: dict[str, str] = field(default_factory=dict, repr=False)  # on top of the plan's; never stored
    secrets: tuple[str, ...] = ()  # the names in `env` whose values are masked in the output
    later_commands: dict[int, LaterCommands] = field(default_factory=dict)  # for restarts, by rank
    required_paths: tuple[tuple[str, str], ...] = ()  # each input that a restart needs, and what to say if it is gone
    copying: Copying | None = None  # for the copier of checkpoints
    probed: dict[str, Any] = field(default_factory=dict)  # the answers to a template's probes
