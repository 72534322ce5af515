"""The interface through which many disks are asked at once: over SSH, between copiers, or in a test."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Collection, Iterable, Mapping, Protocol, Sequence

from ..protocol import Refusal
from ..protocol.checkpoints import DiskScan, Manifest, Scan
from ..protocol.series import Series
from .manifests.catalog import Catalog

NEWEST = 12  # so many checkpoints are looked at for a choice


class NodeFailed(Refusal):
    """A node that was needed has refused a request, or has not answered."""

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(f"{node}: {reason}")
        self.node = node
        self.reason = reason


@dataclass
class Answers:
    """The reply or error of each node that was asked."""

    replies: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def require(self, nodes: Collection[str] | None = None) -> dict[str, Any]:
        """Return the replies. Raises if one of these nodes has failed; by default, if any has."""
        for node, reason in self.errors.items():
            if nodes is None or node in nodes:
                raise NodeFailed(node, reason)
        return self.replies


class Pool(Protocol):
    """The disks of a run's nodes."""

    def ask(self, requests: Mapping[str, Any]) -> Answers:
        """Put each node's request to its disk, all at once. The replies are in the order of the requests."""


def scan_disks(
    pool: Pool,
    series: Series,
    members: Sequence[str],
    others: Iterable[str] = (),
    newest: int = NEWEST,
    known: Iterable[Manifest] = (),
) -> Catalog:
    """Scan every disk. Raises if a member does not answer; another node that does not is left out."""
    nodes = list(dict.fromkeys([*members, *others]))
    manifests = list(known)
    scans: dict[str, DiskScan] = {}
    # With no manifest known, one node goes first, so that the others need not all send theirs.
    rounds = [nodes] if manifests else [nodes[:1], nodes[1:]]
    for some in rounds:
        request = Scan(newest, known={manifest.id: manifest.revision for manifest in manifests})
        scans.update(pool.ask(dict.fromkeys(some, request)).require(members))
        manifests += [manifest for scan in scans.values() for manifest in scan.manifests]
    return Catalog(series, scans, members, manifests)
