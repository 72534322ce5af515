"""Who may take which of a node's GPUs. Pure: the node checks a claim by the rules by which a controller has made it.

Tickets hold nothing, and all nodes order them alike, so no two runs can wait for each other.
"""

from __future__ import annotations

from typing import Collection

from ..protocol.runs import Occupancy


def holders(seen: Occupancy, run: str, indexes: Collection[int]) -> list[str]:
    return sorted(other for other, held in seen.held.items() if other != run and set(held) & set(indexes))


def ahead(seen: Occupancy, run: str, arrival: int | None, indexes: Collection[int]) -> list[str]:
    """The runs that came earlier, and could take one of these GPUs that this run does not have already."""
    wanted = set(indexes).difference(seen.held.get(run, ()))
    earlier = [t for t in seen.tickets if t.run != run and (arrival is None or (t.arrival, t.run) < (arrival, run))]
    return [t.run for t in sorted(earlier, key=lambda t: (t.arrival, t.run)) if wanted.intersection(t.indexes)]
