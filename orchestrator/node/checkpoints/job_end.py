"""What a supervisor does itself when its job ends: it records the end, and looks for a new save."""

from __future__ import annotations

from contextlib import suppress

from ..protocol import Refusal
from ..protocol.checkpoints import EndAttempt
from ..protocol.series import Series
from ..threads import within
from .disk import container_access, listing
from .manifests import names

_DISK_SECONDS = 5.0


class SaveWatch:
    """A supervisor's view of its node's checkpoints. It waits only briefly for a disk that hangs."""

    def __init__(self, series: Series) -> None:
        self._series = series

    def end(self, succeeded: bool, resumed_from: str) -> bool | None:
        """Return whether the job has begun a newer checkpoint, which is the policy's sign of progress.

        None means that the checkpoints cannot be seen.
        """
        series = self._series
        with suppress(OSError, Refusal):
            within(_DISK_SECONDS, lambda: container_access.ask(series, EndAttempt(succeeded)))
        if not series.folder:
            return None
        try:
            found = within(_DISK_SECONDS, lambda: listing.checkpoint_names(series))
        except OSError:
            return None
        return any(names.is_later(series.pattern, name, resumed_from) for name in found)
