"""Tells whether an attempt has begun a new checkpoint on this disk, which is the policy's sign of progress."""

from __future__ import annotations

from ..protocol.checkpoints import Series
from ..supervise import store
from ..threads import within
from . import names

_DISK_SECONDS = 5.0


class SaveWatch:
    def __init__(self, series: Series) -> None:
        self._series = series
        self._found: str | None = None

    def begin(self) -> None:
        """Note what is there before an attempt starts."""
        self._found = self._newest()

    def has_saved(self, resumed_from: str) -> bool | None:
        """True if one is newer than any that the attempt found or was given; None where checkpoints cannot be seen."""
        newest = self._newest()
        if self._found is None or newest is None:
            return None
        given = resumed_from.rpartition("/")[2]
        return names.order(newest) > max(names.order(self._found), names.order(given))

    def _newest(self) -> str | None:
        """Return the name of the newest, whole or not."""
        if not self._series.folder:
            return None
        try:
            found = within(_DISK_SECONDS, lambda: store.names(self._series.folder))
        except OSError:
            return None
        return "".join(names.oldest_first(self._series.pattern, found)[-1:])
