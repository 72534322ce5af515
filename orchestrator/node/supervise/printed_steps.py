"""Finds the first and the last training step in a log, on the node or in the controller's mirror.

It reads only the two ends of the log, so a week of output costs no more than a minute of it.
"""

from __future__ import annotations

from dataclasses import replace

from ..progress import Progress, Tracker, latest
from ..protocol.steps import PrintedStep, Steps
from .logfile import LogFile

_GLANCE_BYTES = 1 << 19  # a job with no step this near to either end of its log is taken to print none
_MOST_BYTES = 1 << 25  # that are searched from either end, for a job that does print steps
_FIRST_WINDOW = 16  # entries
_FIRST_WINDOW_BYTES = 1 << 15  # in a flood of output, one entry holds hundreds of lines


def read(log: LogFile) -> Steps:
    """Return what the log says of training."""
    entries = len(log)
    if not entries:
        return Steps(entries)
    opening, tracked = _opening(log, _GLANCE_BYTES)
    if len(opening) < 2 and log.offset(entries) > _GLANCE_BYTES:
        if opening or latest(log.tail(_GLANCE_BYTES).decode(errors="replace").split("\n")):
            opening, tracked = _opening(log, _MOST_BYTES)
    if tracked is None:
        return Steps(entries)

    closing = _closing(log, entries, tracked)
    losses = [point.loss for point in closing if point.loss is not None]
    steps = Steps(entries, loss=losses[-1] if losses else None)
    if not opening or not closing or closing[-1].step is None:
        return steps
    newest = closing[-1]
    return replace(
        steps,
        first=opening[0],
        last=PrintedStep(closing[-1].step, _when_reached(closing)),
        interval=opening[1].step - opening[0].step if len(opening) > 1 else 1,
        total=newest.total,
        seconds_per_step=newest.seconds_per_step,
    )


def _opening(log: LogFile, most_bytes: int) -> tuple[list[PrintedStep], Progress | None]:
    """Return the first two steps, or fewer, and the figures as they stood where the reading ended."""
    tracker = Tracker()
    steps: list[PrintedStep] = []
    total = None
    for point in tracker.follow(log.timed_lines(most_bytes=most_bytes)):
        if point.total != total:  # the bar before was of something else, such as loading data
            total = point.total
            steps = []
        is_empty_bar = point.step == 0 and point.loss is None  # drawn before the job loads its checkpoint
        if point.step is not None and not is_empty_bar and (not steps or point.step > steps[-1].step):
            steps.append(PrintedStep(point.step, point.time or 0.0))
        if point.loss is not None and (len(steps) > 1 or point.step is None):
            break
    return steps[:2], tracker.now


def _closing(log: LogFile, entries: int, opening: Progress) -> list[Progress]:
    """Return the last figures, from far enough back to have each kind of figure that the opening has."""
    window = _FIRST_WINDOW
    while window > 1 and log.offset(entries) - log.offset(max(0, entries - window)) > _FIRST_WINDOW_BYTES:
        window //= 2
    while True:
        first = max(0, entries - window)
        tracker = Tracker()
        if first:
            tracker.now = Progress(total=opening.total, loss=opening.loss)  # or else any bar would pass for training
        points = list(tracker.follow(log.timed_lines(first)))
        has_steps = opening.step is None or len({point.step for point in points} - {None}) > 1
        has_loss = opening.loss is None or any(point.loss is not None for point in points)
        if (has_steps and has_loss) or first == 0 or log.offset(entries) - log.offset(first) > _MOST_BYTES:
            return points
        window *= 4


def _when_reached(points: list[Progress]) -> float:
    """Return when the last step was first printed. A progress bar draws it again, as after a save."""
    time = None
    for point in reversed(points):
        if point.step != points[-1].step:
            break
        time = point.time
    return time or 0.0
