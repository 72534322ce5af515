"""Reads from the end of a job's output what the policy needs to know of a failure. `orch why` reads far more."""

from __future__ import annotations

import re
from dataclasses import replace

from ..protocol.pool import Outcome

_TAIL_BYTES = 1 << 15
_LONGEST_LINE = 400
_ERROR = re.compile(r"\b\w*(?:Error|Exception)\b: ?\S|what\(\):|\bFATAL\b|\b[Ee]rror: ")
_LAUNCHERS_OWN = re.compile(r"ChildFailedError|SignalException|^\s")
_WORKER_DIED = "failed (exitcode: "  # torchrun's words
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f]")

# An error of one of these types is the program's own, whatever words its message has.
_MISTAKE = re.compile(
    r"(?:Key|Index|Name|Type|Value|Attribute|Import|ModuleNotFound|FileNotFound|Syntax|Assertion|ZeroDivision)Error\b"
)
_OF_THE_NETWORK = re.compile(r"(?i)connect|time.?d? ?out|network|socket|broken pipe|nccl|rccl|gloo")

# `failures/signatures` has the same faults, and a test keeps the two lists in step.
GPU_FAULTS = (
    r"uncorrectable (?:ECC|NVLink) error",
    r"GPU has fallen off the bus",
    r"HW Exception by GPU node",
    r"GPU Hang\b",
    r"Unable to determine the device handle for",
    r"GPU is lost",
    r"over nvlink or a hardware error",
)
LINK_FAULTS = (r"async (?:fatal )?event ?: (?:port error|local catastrophic error)",)


class OutputTail:
    def __init__(self) -> None:
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        self._tail += data[-_TAIL_BYTES:]
        del self._tail[:-_TAIL_BYTES]

    def evidence(self, blank: Outcome) -> Outcome:
        """Return `blank` with what the output says."""
        return read(self._tail.decode(errors="replace"), blank)


def read(output: str, blank: Outcome) -> Outcome:
    lines = [line[:_LONGEST_LINE] for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if _ERROR.search(line) and not _LAUNCHERS_OWN.search(line)]
    deaths = [line for line in lines if _WORKER_DIED in line]
    last = _CONTROL_CHARACTERS.sub("", (errors or deaths or lines or [""])[-1]).strip()

    signature = ""
    if errors and (found := _ERROR.search(last)):
        signature = last[found.start() :]  # what precedes it is a rank's prefix or a time
    return replace(
        blank,
        error_line=last,
        error_signature=signature,
        may_be_secondary=bool(_OF_THE_NETWORK.search(signature)) and not _MISTAKE.match(signature),
        has_gpu_fault=blank.has_gpu_fault or _shows_any(GPU_FAULTS, output),
        lost_link=blank.lost_link or _shows_any(LINK_FAULTS, output),
    )


def _shows_any(patterns: tuple[str, ...], output: str) -> bool:
    return any(re.search(pattern, output, re.IGNORECASE) for pattern in patterns)
