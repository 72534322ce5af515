"""Runs a `Replicator` for one attempt: its two threads, their pace, and what the supervisor is told."""

from __future__ import annotations

import os
import threading
import time
from math import inf
from typing import Callable, Sequence

from ...protocol import Refusal
from ...protocol.copying import BeginAttempt
from ...protocol.loss import Loss
from ...protocol.series import Series
from ...threads import in_background
from ..disk import listing, unmatched
from ..disk.backup_store import BackupStore
from ..pool import Pool
from .network import describe_error
from .replicator import Replicator

_FASTEST_SCAN = 0.5
_SCAN_PER_DISK = 0.05
_SLOWEST_SCAN = 60.0
_NEW_FOR = 10.0  # seconds after a checkpoint has appeared, in which slow scans earn no longer pause
_REST_PER_FILE = 0.0005  # about twenty times what it takes to scan one
_LONGEST_REST = 30.0
_RETRY_PAUSE = 3.0
_SPARES_EVERY = 10.0
_TRIES_AT_THE_END = 2


def pause_between_scans(disks: int) -> float:
    """Return the seconds between two scans, which grow with the cluster."""
    return min(max(_FASTEST_SCAN, _SCAN_PER_DISK * disks), _SLOWEST_SCAN)


class ReplicationLoop:
    """Starts recording and copying at once. `tell` takes the fields of `CopierNews` that have changed."""

    def __init__(
        self,
        pool: Pool,
        series: Series,
        members: Sequence[str],
        spares: Sequence[str],
        begin: BeginAttempt,
        tell: Callable[..., None],
    ) -> None:
        self._replicator = Replicator(pool, series, members, spares, begin)
        self._series = series
        self._tell = tell
        self._pause = pause_between_scans(len(members))
        self._began = time.monotonic()
        self._errors = {"record": "", "replicate": ""}
        self._unmatched = ""
        self._unmatched_warning = ""
        self._next_search = 0.0
        self._names = self._names_here()
        self._names_changed_at = -inf

        self._is_over = False
        self._is_ending = False
        self._recording = threading.Lock()
        self._may_record = threading.Event()
        self._may_replicate = threading.Event()
        self._may_replicate.set()
        in_background(self._keep_recording)
        self._replicating = in_background(self._keep_replicating)

    @property
    def had_sound(self) -> str:
        """The name of a checkpoint that was known to be sound, so that a rollback must not start from step 0."""
        return self._replicator.had_sound

    def note_loss(self, loss: Loss) -> None:
        self._replicator.loss = loss

    def stop(self) -> None:
        self._is_over = True
        self._may_record.set()
        self._may_replicate.set()

    def finish(self) -> bool:
        """Record what the job has left, and get it onto two disks. Returns False if a later attempt has taken over."""
        self._is_ending = True
        self._may_replicate.set()
        self._replicating.join()
        for _ in range(_TRIES_AT_THE_END):
            self._record()
            if self._replicator.is_replicated:
                break
            self._try("replicate", self._replicator.replicate)
        self.stop()
        return not self._replicator.is_superseded

    def _keep_recording(self) -> None:
        while not self._is_over and not self._replicator.is_superseded:
            began = time.monotonic()
            self._note_names()
            self._record()
            self._may_replicate.set()
            longer_pause = self._longer_pause(took=time.monotonic() - began)
            is_behind = self._names_here() != self._names  # the job has begun or deleted a save during the scan
            if not is_behind and not self._may_record.wait(self._pause):
                self._rest(longer_pause - self._pause)
            self._may_record.clear()

    def _note_names(self) -> None:
        names = self._names_here()
        if names != self._names:
            self._names = names
            self._names_changed_at = time.monotonic()

    def _longer_pause(self, took: float) -> float:
        """Return for how long to leave the job's disks alone after a scan that was slow, or found many files at rest.

        A busy node makes scans slow too. That must not let a new save come and go between two of them.
        """
        at_rest = min(self._replicator.files_at_rest * _REST_PER_FILE, _LONGEST_REST)
        if time.monotonic() < self._names_changed_at + _NEW_FOR:
            return at_rest
        return max(at_rest, min(5 * took, 2 * self._pause + 2.0))

    def _rest(self, seconds: float) -> None:
        """Put off a costly scan for so long, or until this node's job begins a save, or the loss turns NaN."""
        until = time.monotonic() + seconds
        while time.monotonic() < until and self._names_here() == self._names:
            loss = self._replicator.loss
            if (loss and loss.nan_at is not None) or self._may_record.wait(self._pause):
                return

    def _names_here(self) -> list[str]:
        try:
            return listing.checkpoint_names(self._series)
        except (OSError, Refusal):  # the scan reports it
            return []

    def _record(self) -> None:
        """Scan the disks once, and tell the supervisor how things stand."""
        with self._recording:
            self._try("record", lambda: self._replicator.record(time.monotonic()))
            self._search_for_unmatched()
            if self._is_over:
                return
            trouble = self._errors["record"]
            if not trouble and not self._replicator.is_replicated:
                trouble = self._errors["replicate"]
            warning = self._replicator.warning or self._unmatched_warning
            self._tell(
                checkpoint=self._replicator.safe,
                trouble=trouble,
                warning=warning,
                disk_warning=self._replicator.disk_warning,
                before_nan=self._replicator.before_nan,
            )

    def _keep_replicating(self) -> None:
        spares_due = 0.0
        retry_due = 0.0
        while self._may_replicate.wait() and not (self._is_over or self._is_ending):
            self._may_replicate.clear()
            if time.monotonic() >= spares_due:
                self._try("replicate", self._replicator.enlist_spares)
                spares_due = time.monotonic() + _SPARES_EVERY
            if not self._replicator.is_replicated and time.monotonic() >= retry_due:
                self._try("replicate", self._replicator.replicate)
                if self._errors["replicate"]:
                    retry_due = time.monotonic() + _RETRY_PAUSE
                self._may_replicate.clear()
                self._may_record.set()

    def _try(self, what: str, work: Callable[[], None]) -> None:
        """Do the work, and keep its error under `what`. No error may end a thread."""
        try:
            work()
            self._errors[what] = ""
        except Exception as error:
            self._errors[what] = describe_error(error)

    def _search_for_unmatched(self) -> None:
        """Warn if the job saves where `path` does not look. One sight is not enough, as it may be of a draft."""
        now = time.monotonic()
        series = self._series
        if self._replicator.has_seen_save:
            self._unmatched_warning = ""
        elif now >= self._next_search and not self._unmatched_warning:
            self._next_search = now + min((now - self._began) / 20, _SLOWEST_SCAN)
            start = BackupStore(series).start()
            earlier = self._unmatched
            self._unmatched = unmatched.find(series, start.began_ns) if start else ""
            if self._unmatched and earlier:
                shown = os.path.normpath(os.path.join(series.seen_as, os.path.relpath(self._unmatched, series.folder)))
                self._unmatched_warning = (
                    f"the job has saved {shown}, but no checkpoint matches {series.seen_as}/{series.pattern}, "
                    "so a restart would lose that work"
                )
