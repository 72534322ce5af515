"""What release fdb1b10 stored beside a job's checkpoints, as far as it is still read."""

from dataclasses import field
from typing import Dict, Tuple

from ..frozen import frozen

OldFiles = Dict[str, Tuple[int, int, int]]  # size, seconds and mode, by path from the checkpoints' folder


@frozen
class OldStart:
    time: float
    rank: int
    disks: Tuple[int, ...]
    stale: Dict[str, OldFiles] = field(default_factory=dict)  # what failed attempts had left


@frozen
class Seal:
    name: str
    parts: Dict[int, OldFiles]
    markers: int
    is_final: bool = False  # it had been resumed from, so every disk has every part


@frozen
class TrainingRecord:
    training: Dict[str, str]
