"""Warnings about a job that still runs. All output passes through here, so most is only searched, or skipped."""

import math
import re
from collections.abc import Iterator

from orchestrator.failures import signatures
from orchestrator.failures.progress import loss_in
from orchestrator.failures.world import Claim, claim_in
from orchestrator.text import decode

_SOCKETS = re.compile(rb"Using network Socket")
_NAN = re.compile(rb"oss['\"]? ?[:= ] *['\"]?(?:tensor\()?-?(?:nan|NaN|NAN|inf|0\.?0*'?, 'grad_norm': '?nan)")
# Each starts with literal text, which `re` finds as quickly as `bytes.find` does.
_WORLD = [re.compile(pattern) for pattern in (rb"orld[ _][sS]ize", rb"ORLD_SIZE", rb"ank:? \d+ ?(?:/|of) ?\d")]
_START_UP = 4 << 20  # bytes of a node within which its libraries say how the job has formed
_END_OF_A_FLOOD = 1 << 13
_LINES_PER_BLOCK = 20


class Watcher:
    def __init__(self, rdma_planned: set[str], nnodes: int) -> None:
        self._rdma_planned = rdma_planned if nnodes > 1 else set()
        self._nnodes = nnodes
        self._given: set[str] = set()
        self._read: dict[str, int] = {}
        self._claims: dict[str, Claim] = {}

    def feed(self, node: str, block: bytes) -> list[tuple[str, str]]:
        """The (message, fix) pairs that these whole lines give rise to. Each kind is given once."""
        self._read[node] = self._read.get(node, 0) + len(block)
        if self._read[node] - len(block) > _START_UP:
            block = block[-_END_OF_A_FLOOD:]
        warnings = []
        for kind, check in (("sockets", self._sockets), ("nan-loss", self._nan), ("never-formed", self._alone)):
            if kind not in self._given and (message := check(node, block)):
                self._given.add(kind)
                warnings.append((message, signatures.BY_KIND[kind].fix))
        return warnings

    def _sockets(self, node: str, block: bytes) -> str | None:
        if node in self._rdma_planned and _SOCKETS.search(block):
            return f"{node}: RDMA was planned, but the collective library uses TCP sockets, which is much slower"
        return None

    def _nan(self, node: str, block: bytes) -> str | None:
        for line in _lines_with(_NAN, block[-_END_OF_A_FLOOD:]):  # a loss that is NaN stays so
            loss = loss_in(line)
            if loss is not None and not math.isfinite(loss):
                return f"{node}: the loss is {'NaN' if math.isnan(loss) else 'infinite'}"
        return None

    def _alone(self, node: str, block: bytes) -> str | None:
        if self._nnodes < 2 or node in self._claims or self._read[node] - len(block) > _START_UP:
            return None
        claims = [claim for pattern in _WORLD for line in _lines_with(pattern, block) if (claim := claim_in(line))]
        if not claims:
            return None
        claim = self._claims[node] = max(claims, key=lambda claim: (claim.size, claim.leads))
        if all(each.size == 1 for each in self._claims.values()):
            return f"the nodes never formed one job: {node} reports a world size of 1 in a run of {self._nnodes} nodes"
        leaders = [name for name, each in self._claims.items() if each.leads and each.size == claim.size]
        if len(leaders) > 1:
            return f"the nodes never formed one job: {leaders[0]} and {leaders[1]} both have a rank 0"
        return None


def _lines_with(pattern: re.Pattern[bytes], block: bytes) -> Iterator[str]:
    end = 0
    for _ in range(_LINES_PER_BLOCK):
        match = pattern.search(block, end)
        if not match:
            return
        floor, ceiling = max(0, match.start() - 500), match.end() + 500
        start = max(floor, block.rfind(b"\n", floor, match.start()) + 1, block.rfind(b"\r", floor, match.start()) + 1)
        end = block.find(b"\n", match.end(), ceiling)
        end = ceiling if end < 0 else end
        yield decode(block[start:end])
