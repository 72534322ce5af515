"""Where a job's checkpoints are. A run's record stores this, so its fields keep their names."""

from dataclasses import dataclass
from typing import Optional

from .commands import Container, Environment


@dataclass(frozen=True)
class Series:
    """Describes a job's series of checkpoints on one node: where they are, and how a complete one is known."""

    folder: str  # on the node itself; empty where only the container has it
    seen_as: str  # by the job, which may be in a container
    pattern: str  # of a checkpoint's name, which is its path from the folder
    done: str = ""  # the file that the job writes last; `../NAME` for a pointer
    layout: str = ""  # that of a template's framework
    keep: int = 0  # how many of the run's checkpoints stay; 0 for all
    workdir: str = ""  # on the node itself, where that is known
    container: Optional[Container] = None
    inside: Optional[Environment] = None  # the way to a folder that only the container has
