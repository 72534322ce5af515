"""Who gets a copy's bytes from whom. Pure.

The nodes form a chain, and each passes bytes on as they arrive. So every link carries the files once, all at the same
time, and many nodes take as long as one. A slow node leaves the chain, and is supplied from its end.
"""

from collections import deque
from collections.abc import Mapping, Sequence

REVIEW_EVERY = 2.0
_GIVE_UP_AFTER = 3  # suppliers that have failed a node; then the controller sends
_SLOW = 0.6  # of the best recent rate
_AHEAD = 2 << 20  # bytes; a supplier with less of a lead may be what a node waits for
_WORTH_A_TRIAL = 10.0  # seconds that the copy would still take


class Route:
    def __init__(self, holders: Sequence[str], needs: Mapping[str, int]) -> None:
        """`holders` have every file. `needs` has the bytes that each of the others lacks."""
        self._chain = [*holders, *needs]
        self._needs, self._left = dict(needs), dict(needs)
        self._failed: dict[str, set[str]] = {name: set() for name in needs}
        self._before: dict[str, int] = {}
        self._rates: deque[int] = deque(maxlen=3)
        self._blamed: dict[str, str] = {}  # a supplier, and the node that was slow behind it
        self._moves_left = 3 + len(needs) // 4  # all share the last link once they have left the chain
        self._swapped: set[str] = set()  # those that were moved up, to try them
        self._head_was_tried = False

    def supplier(self, name: str) -> str | None:
        """None is the controller."""
        failed = self._failed[name]
        if len(failed.intersection(self._chain)) >= _GIVE_UP_AFTER:
            return None
        earlier = self._chain[: self._chain.index(name)] if name in self._chain else self._chain
        return next((other for other in reversed(earlier) if other not in failed), None)

    def hear(self, name: str, received: int) -> None:
        self._left[name] = max(0, self._needs[name] - received)

    def fail(self, name: str, supplier: str) -> None:
        self._failed[name].add(supplier)

    def drop(self, name: str) -> None:
        """A node that can supply no other."""
        self._chain = [other for other in self._chain if other != name]

    def review(self) -> None:
        """Once in REVIEW_EVERY. It moves at most one node, and then lets the chain settle for a round."""
        before, self._before = self._before, dict(self._left)
        busy = [name for name in self._chain if self._left.get(name)]
        if not (before and busy):
            return
        rates = {name: before[name] - self._left[name] for name in busy}
        self._rates.append(max(rates.values()))
        slow = next((name for name in busy if rates[name] < _SLOW * max(self._rates) and self._is_fed(name)), None)
        if slow:
            self._relieve(slow)
        elif not self._head_was_tried and self._left[busy[0]] * REVIEW_EVERY > _WORTH_A_TRIAL * rates[busy[0]]:
            self._head_was_tried = True  # nothing is faster than the first, so only another shows that it is slow
            if busy[1:]:
                self._swap(*busy[:2])

    def _is_fed(self, name: str) -> bool:
        left = self._left.get(self.supplier(name) or "", 0)
        return not left or self._left[name] - left > _AHEAD

    def _relieve(self, name: str) -> None:
        """If a second node is slow behind the same supplier, it is the supplier that sends slowly."""
        supplier = self.supplier(name)
        if supplier in self._blamed and supplier in self._needs:
            self._set_aside(supplier)
            if (pardoned := self._blamed.pop(supplier)) not in self._chain:
                self._chain.append(pardoned)
        elif name != self._chain[-1] and supplier not in self._blamed:
            self._blamed |= {supplier: name} if supplier else {}
            self._set_aside(name)
        elif supplier and self._left.get(supplier) and not self._swapped & {name}:
            self._swap(supplier, name)

    def _swap(self, one: str, other: str) -> None:
        self._chain = [{one: other, other: one}.get(name, name) for name in self._chain]
        self._swapped.add(other)
        self._before = {}

    def _set_aside(self, name: str) -> None:
        if self._moves_left and self._chain != [name]:
            self._moves_left -= 1
            self._before = {}
            self.drop(name)
