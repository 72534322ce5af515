"""What a node checks again before each restart."""

from dataclasses import dataclass
from typing import Tuple


@dataclass(frozen=True)
class ExpectedHardware:
    """What the plan found on a node, and the job relies on."""

    gpus: Tuple[int, ...] = ()


@dataclass(frozen=True)
class ProbeNote:
    """From one node's check to another's."""

    check: float  # as in `Beat`
