"""Picks from a long log the few thousand lines that its curves need.

A chart has room for about a thousand points, and a log may have millions of steps. So the log is cut into *stretches*
of equal size, and each gives its last loss and its evaluations, with the lines that say which step these belong to.
Every loss is looked at all the same, so that a stretch also gives its highest, its lowest and its first NaN.
"""

from __future__ import annotations

import math
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import TypeVar

from orchestrator.node.progress import BEFORE_A_FIGURE, loss_in
from orchestrator.node.supervise.logfile import LogFile
from orchestrator.run.observe.evaluations import metrics_in
from orchestrator.text import decode, printable

_Key = TypeVar("_Key")

_READ_WHOLE_BELOW = 1 << 20
_STRETCHES = 500
_LONGEST_STRETCH = 1 << 22
_FIRST_BYTES = 1 << 12  # are cut finer, since the loss falls fastest there
_FIRST_STRETCH = 1 << 8
_OVERLAP = 1 << 13  # read on both sides of a stretch, so that its first and last lines are whole
_MOST_TRIES = 200  # lines of a stretch that have the word, and may yet have no figure
_MOST_OTHER_LOSSES = 20  # in a stretch, before its lines are read one by one
_MOST_EVALUATIONS = 8  # in a stretch
# Each pattern starts with plain text, which `re` finds quickly.
_EVALUATION = [re.compile(rb"val(?:id|idation)?[_/ ]"), re.compile(rb"Val(?:id|idation)?[_/ ]")]
_NAME_OF_A_LOSS = re.compile(rb"[\w/-]{0,40}(?:oss|LOSS)\w{0,10}")
_FIGURE = BEFORE_A_FIGURE.encode() + rb"(?:\x1b\[[0-9;]*m|)([-+]?(?:[.\d][-+.\deE]*|(?i:nan|inf)))"  # maybe coloured
_END_OF_LINE = re.compile(rb"[\r\n]|\Z")


def lines_for_curves(log: LogFile) -> Iterator[tuple[float, str]]:
    """Yield the timed lines of a short log, or a sample of a long one that is spread evenly and has its end."""
    chunks = len(log)
    size = log.offset(chunks)
    if size < _READ_WHOLE_BELOW:
        yield from log.timed_lines()
        return
    length = min(_LONGEST_STRETCH, size // _STRETCHES)
    cuts = [*range(0, _FIRST_BYTES, _FIRST_STRETCH), *range(_FIRST_BYTES, size, length), size]
    with open(log.data_path, "rb") as file:
        for start, end in pairwise(cuts):
            before = min(start, _OVERLAP)
            data = os.pread(file.fileno(), before + min(end + _OVERLAP, size) - start, start - before)
            stretch = _Stretch(data, start=before, end=before + end - start)
            for spot in stretch.spots(is_last=end == size):
                (time, _, _), *_ = log.entries(_position_of(log, start - before + spot, chunks), 1)
                yield from ((time, line) for line in stretch.lines_that_explain(spot))


def _position_of(log: LogFile, offset: int, chunks: int) -> int:
    """Return the position of the chunk that holds this byte."""
    return bisect_right(range(1, chunks), offset, key=log.offset)


def _as_number(figure: bytes) -> float:
    try:
        return float(figure.rstrip(b".-"))  # it may end a sentence
    except ValueError:
        return math.nan


def _is_same(figure: float, loss: float | None) -> bool:
    """Return True if a line's loss is this figure. Transformers prints a NaN as 0."""
    return loss is not None and (figure == loss or math.isnan(loss))


def _extremes(losses: dict[_Key, float]) -> list[_Key]:
    """Return the keys of the highest loss, the lowest, and the first that is NaN or infinite."""
    diverged = [key for key, loss in losses.items() if not math.isfinite(loss)]
    finite = {key: loss for key, loss in losses.items() if math.isfinite(loss)} if diverged else losses
    if not finite:
        return diverged[:1]
    return [max(finite, key=finite.__getitem__), min(finite, key=finite.__getitem__), *diverged[:1]]


class _Stretch:
    """The bytes from `start` to `end` of `data`. A *spot* is the place of a word in one of its lines."""

    def __init__(self, data: bytes, start: int, end: int) -> None:
        self._data = data
        self._start = start
        self._end = end

    def spots(self, is_last: bool) -> list[int]:
        """Return each evaluation with the loss before it, and the last loss. With no loss, the end shows the step."""
        spots = []
        for spot in islice(self._evaluations(), _MOST_EVALUATIONS):
            spots += [self._last_loss(0, spot), spot]
        last_loss = self._last_loss(self._start, self._end)
        spots.append(last_loss)
        if last_loss is not None:
            spots += self._extreme_losses(last_loss)
        if (last_loss is None or is_last) and not metrics_in(self._line(self._end - 1)):
            spots.append(self._end - 1)
        by_line = {self._line_start(spot): spot for spot in spots if spot is not None}
        return sorted(by_line.values())

    def lines_that_explain(self, spot: int) -> list[str]:
        """Return the spot's line, after the latest progress bar and the line before it, where its step may be."""
        start = self._line_start(spot)
        earlier = {self._data.rfind(b"%|", max(0, start - _OVERLAP), start), start - 1}
        lines = [self._line(each) for each in sorted(earlier) if each >= 0]
        return [*(line for line in lines if not metrics_in(line)), self._line(spot)]

    def _last_loss(self, start: int, end: int) -> int | None:
        """Return a spot in the last line that reports a training loss, of those with a spot from `start` to `end`."""
        for word in (b"oss", b"LOSS"):
            position = end + len(word) - 1
            for _ in range(_MOST_TRIES):
                spot = self._data.rfind(word, start, position)
                if spot < 0:
                    break
                if loss_in(self._line(spot)) is not None:
                    return spot
                position = self._line_start(spot)
        return None

    def _extreme_losses(self, example: int) -> list[int]:
        """Return the spots of the highest loss, the lowest and the first NaN. `example` is the spot of any loss.

        To read every line takes many times as long as to search for the figures that have the example's name.
        """
        line_start = self._line_start(example)
        loss = loss_in(self._line(example))
        for name in _NAME_OF_A_LOSS.findall(self._data, line_start, self._line_end(example)):
            pattern = re.compile(re.escape(name) + rb"(?<![\w/-]" + re.escape(name) + rb")" + _FIGURE)
            figure = pattern.search(self._data, line_start)
            if figure and _is_same(_as_number(figure[1]), loss):
                if spots := self._extremes_by_pattern(pattern):
                    return spots
        return self._extremes_by_line()

    def _extremes_by_pattern(self, pattern: re.Pattern[bytes]) -> list[int]:
        """Return the spots of the extreme figures, or none if too many of them are other losses, such as `val loss`."""
        start = self._line_start(self._start)
        end = self._line_end(self._end - 1)
        figures = {printed: _as_number(printed) for printed in dict.fromkeys(pattern.findall(self._data, start, end))}
        for _ in range(_MOST_OTHER_LOSSES):
            spots = {printed: self._spot_of(printed, pattern, start, end) for printed in _extremes(figures)}
            others = [each for each, spot in spots.items() if not _is_same(figures[each], loss_in(self._line(spot)))]
            if not others:
                return list(spots.values())
            for printed in others:
                del figures[printed]
        return []

    def _spot_of(self, figure: bytes, pattern: re.Pattern[bytes], start: int, end: int) -> int:
        """Return a spot in the first line in which the pattern finds this figure."""
        while True:
            spot = self._data.index(figure, start, end)
            start = self._line_end(spot)
            if figure in pattern.findall(self._data, self._line_start(spot), start):
                return spot

    def _extremes_by_line(self) -> list[int]:
        losses = {}  # by spot
        for name in _NAME_OF_A_LOSS.finditer(self._data, self._line_start(self._start), self._end):
            if (loss := loss_in(self._line(name.start()))) is not None:
                losses[name.start()] = loss
        return _extremes(losses)

    def _evaluations(self) -> Iterator[int]:
        for pattern in _EVALUATION:
            position = self._line_start(self._start)
            for _ in range(_MOST_TRIES):
                found = pattern.search(self._data, position)
                if not found or found.start() >= self._end:
                    break
                if found.start() >= self._start and metrics_in(self._line(found.start())):
                    yield found.start()
                position = self._line_end(found.start())

    def _line(self, spot: int) -> str:
        return printable(decode(self._data[self._line_start(spot) : self._line_end(spot)]))

    def _line_start(self, spot: int) -> int:
        earliest = max(0, spot - _OVERLAP)
        return max(earliest - 1, self._data.rfind(b"\n", earliest, spot), self._data.rfind(b"\r", earliest, spot)) + 1

    def _line_end(self, spot: int) -> int:
        end = _END_OF_LINE.search(self._data, spot, spot + _OVERLAP)
        assert end
        return end.start()
