"""Follows the loss in a job's output, and notices when it stays NaN or infinite.

All output passes through `add`, which only puts by the pieces that may hold a loss. `review` reads a bounded number of
lines, so a flood of output costs the job next to nothing.
"""

from __future__ import annotations

import math
import re
from collections import deque
from dataclasses import replace
from itertools import groupby
from typing import Iterator

from ...progress import Progress, Tracker, has_nan_gradient, latest
from ...protocol.loss import Divergence, Loss

STEPS_TO_DIVERGE = 5
_MOST_BYTES_KEPT = 1 << 18  # between two reviews
_MOST_LINES_READ = 500  # in one review
_ENDS_OF_A_STRETCH = 40  # lines: enough for the steps to diverge, where eight ranks print each
_NOT_FINITE = re.compile(r"nan\b|inf\b")
_SKIPPED = ""  # stands for lines that were not read
_LONGEST_LINE = 4000
_SAME_STEP_SECONDS = 0.1  # lines with no step that come closer together are taken for several ranks' of one step
_FIRST_SUBJECT = re.compile(r"(?i)\b(?:(?P<evaluation>eval\w*|val|valid\w*|test)|train\w*|step|iter\w*|loss)(?![\w/-])")


class LossWatch:
    """Reads one attempt's output on one node. With `ends_at_divergence`, a later finite loss changes nothing."""

    def __init__(self, ends_at_divergence: bool = False) -> None:
        self._ends_at_divergence = ends_at_divergence
        self._unfinished: dict[int, bytes] = {}  # the last line of each stream, until it ends
        self._unread: deque[tuple[float, bytes]] = deque()
        self._unread_bytes = 0
        self._has_dropped_output = False  # since the last review
        self._tracker = Tracker()
        self._loss: Loss | None = None

        # The logged steps since the last finite loss.
        self._first_nan = Divergence()
        self._nan_steps: set[object] = set()
        self._counted_at = -math.inf

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def add(self, time: float, stream: int, data: bytes) -> None:
        """Take a piece of output, with the wall time at which it came."""
        data = self._unfinished.get(stream, b"") + data
        end = data.rfind(b"\n")
        end = max(end, data.rfind(b"\r", end + 1))
        self._unfinished[stream] = data[end + 1 :][-_LONGEST_LINE:]
        if end < 0 or not _may_show_progress(data):
            return
        self._unread.append((time, data[:end]))
        self._unread_bytes += end
        while self._unread_bytes > _MOST_BYTES_KEPT and len(self._unread) > 1:
            self._unread_bytes -= len(self._unread.popleft()[1])
            self._has_dropped_output = True

    def review(self) -> Loss | None:
        """Read what has come since the last review. Returns None until the job has printed a loss."""
        lines = [(time, text) for time, data in self._unread for text in _training_lines(data)]
        self._unread.clear()
        self._unread_bytes = 0
        if len(lines) > _MOST_LINES_READ:
            lines = _skimmed(lines)
        if self._has_dropped_output or len(lines) > _MOST_LINES_READ:
            lines = [(0.0, _SKIPPED), *lines[-_MOST_LINES_READ:]]
        self._has_dropped_output = False

        for time, text in lines:
            if self._ends_at_divergence and self._loss and self._loss.is_diverged:
                break
            if text == _SKIPPED and len(self._nan_steps) < STEPS_TO_DIVERGE:
                self._nan_steps.clear()  # a finite loss may have come between
            for point in self._tracker.follow([text]):
                if point.diverged:
                    self._note_nan(point, text, time)
                elif point.loss is not None:
                    self._note_finite(point, text, time)
        return self._loss

    def _note_finite(self, point: Progress, text: str, time: float) -> None:
        self._nan_steps.clear()
        loss = replace(self._loss or Loss(), nan_at=None, total_steps=point.total)
        if loss.divergence:
            loss = replace(loss, divergence=replace(loss.divergence, has_recovered=True))
        # Transformers prints a finite average for the interval in which the NaN began, so that proves no step sound.
        if not has_nan_gradient(text):
            loss = replace(loss, finite_step=point.step, finite_at=time)
        self._loss = loss

    def _note_nan(self, point: Progress, text: str, time: float) -> None:
        loss = self._loss or Loss()
        if not self._nan_steps:
            loss = replace(loss, nan_at=loss.nan_at or time)
            self._first_nan = Divergence(step=point.step, is_infinite=math.isinf(point.loss or 0.0))
            self._counted_at = -math.inf
        if len(self._nan_steps) < STEPS_TO_DIVERGE:
            self._count(text, time)
            if len(self._nan_steps) == STEPS_TO_DIVERGE:
                loss = replace(loss, divergence=replace(self._first_nan, noticed_step=point.step))
        self._loss = loss

    def _count(self, text: str, time: float) -> None:
        """Count a line's step, once however many ranks print it."""
        alone = latest([text])
        is_from_one_rank = text.lstrip().startswith("{")  # Transformers' and its kin's, which only the first prints
        if alone and alone.step is not None:
            self._nan_steps.add(alone.step)
        elif is_from_one_rank or time - self._counted_at >= _SAME_STEP_SECONDS:
            self._nan_steps.add((time, text))
            self._counted_at = time


def _may_show_progress(data: bytes) -> bool:
    """True if the bytes have the word "loss", in any usual case, or a progress bar."""
    return b"loss" in data or b"%|" in data or b"Loss" in data or b"LOSS" in data


def _training_lines(data: bytes) -> Iterator[str]:
    """Yield the lines that may show the training's loss or step."""
    for line in data.splitlines():
        if _may_show_progress(line):
            text = line[:_LONGEST_LINE].decode(errors="replace")
            if not _is_of_evaluation(text):
                yield text


def _skimmed(lines: list[tuple[float, str]]) -> list[tuple[float, str]]:
    """Return the lines without the middle of each long stretch in which all have a NaN, or none has."""
    kept = []
    for has_nan, group in groupby(lines, key=lambda line: bool(_NOT_FINITE.search(line[1].lower()))):
        stretch = list(group)
        if len(stretch) > 2 * _ENDS_OF_A_STRETCH:
            stretch[_ENDS_OF_A_STRETCH:-_ENDS_OF_A_STRETCH] = [] if has_nan else [(0.0, _SKIPPED)]
        kept += stretch
    return kept


def _is_of_evaluation(text: str) -> bool:
    """True for a line such as `Validation: step 3 loss nan`, which names an evaluation before any step or loss."""
    subject = _FIRST_SUBJECT.search(text)
    return subject is not None and subject["evaluation"] is not None
