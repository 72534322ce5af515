"""How far training is, read from the lines that trainers print anyway."""

from __future__ import annotations

import math
import re
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Optional, Tuple, Union

from .units import duration

Line = Union[str, Tuple[Optional[float], str]]  # a line, or its time and the line

NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan\b|inf\b)"
BEFORE_A_FIGURE = r"['\"]? ?[:= ] *['\"]?(?:tensor\(|np\.float\d\d\()?"  # and after its name
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# tqdm's, such as ` 40%|████      | 40/100 [01:20<02:00,  2.00s/it, loss=1.5]`.
_BAR = re.compile(
    r"(?P<percent>\d{1,3})%\|[^|]*\| *(?P<step>\d{1,12})/(?P<total>\d{1,12}) \[[\d:]+<(?P<eta>[\d:]{1,12}|\?), *"
    r"(?:(?P<rate>\d{1,12}(?:\.\d{0,20})?) ?(?P<unit>s/\w{1,30}|\w{1,30}/s)|\?\w*/s)(?P<postfix>[^\]]*)\]"
)
_TRAINING_LABEL = re.compile(r"(?:^|\W)(?:train|training|epoch|steps?|iter|iterations?)\b(?! split)[^:]{0,30}: *$")
_TORCHTUNE_LABEL = re.compile(r"\d+\|\d+\|loss: (\S+): *$")  # the epoch, the step and the loss
_COUNTS_BATCHES = re.compile(r"\b(?:epoch|batch)[:= \[]+\d|\btrain(?:: \d|\) )|^\s*\d+/\d+ ")
_EVALUATION = re.compile(r"\b(?:eval\w*|val|valid\w*|test\w*)\b")
_LOSS = re.compile(
    rf"(?<![\w/-])(?:(?:reduced_)?train[_/]|lm_|step_|(?:actor/)?pg_)?loss(?:_step)?{BEFORE_A_FIGURE}({NUMBER})"
)
_OTHER_LOSS = re.compile(r"\b(?:val|valid|validation|eval|test|aux|z|balancing)[ :]+$")
_STEP = re.compile(
    r"(?<![\w/])(?:global_step/max_steps|global_step|step|iteration|iter)['\"]?[:= ] *['\"\[]?"
    r"(\d{1,12})(?![\d.]\d)(?: *(?:/|of) *(\d{1,12}))?"
)
# The speeds that trainers print, each with how to turn its figure into seconds a step.
_SPEEDS: tuple[tuple[re.Pattern[str], Callable[[float], float]], ...] = (
    (re.compile(r"train_speed\(s/it\)': '?(\d+\.?\d*)"), lambda seconds: seconds),
    (re.compile(r"train_speed\(iter/s\)': '?(\d+\.?\d*)"), lambda rate: 1 / rate),
    (re.compile(r"elapsed time per iteration \(ms\): *(\d+\.?\d*)"), lambda milliseconds: 0.001 * milliseconds),
    (re.compile(r"elapsed time per iteration \(s\): *(\d+\.?\d*)"), lambda seconds: seconds),
)
_REMAINING = re.compile(r"remaining_time': '([\d dhms]{1,40})'")
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_LONGEST_LINE = 4000


class Progress(NamedTuple):
    """How far training is. A figure that no line has given is None."""

    step: int | None = None
    total: int | None = None
    loss: float | None = None
    seconds_per_step: float | None = None
    eta: float | None = None  # seconds from `time`
    time: float | None = None

    @property
    def diverged(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)

    def to_json(self) -> dict[str, Any]:
        """Return the figures for `--json`. JSON has no NaN, so such a loss is null and `diverged` is true."""
        figures = {key: value for key, value in self._asdict().items() if key != "time"}
        return {**figures, "loss": None if self.diverged else self.loss, "diverged": self.diverged}

    def describe(self) -> str:
        """Return the figures in a line, such as `step 40/94  loss 1.54  1.95 s/step  ETA 1m45s`."""
        parts = []
        if self.step is not None:
            parts.append(f"step {self.step}/{self.total}" if self.total else f"step {self.step}")
        if self.loss is not None:
            parts.append(f"loss {self.loss:.4g}")
        if pace := self.seconds_per_step:
            parts.append(f"{pace:.2f} s/step" if pace >= 1 else f"{1 / pace:.1f} steps/s")
        if self.eta:
            parts.append(f"ETA {duration(self.eta)}")
        return "  ".join(parts)


def latest(lines: Iterable[Line]) -> Progress | None:
    """Return the newest figures in one node's lines. With (time, text), a speed that is not printed is measured."""
    return Tracker().read(lines)


def series(lines: Iterable[Line], limit: int = 1000, tracker: Tracker | None = None) -> list[Progress]:
    """Return at most `limit` points, spread up to the last. A point has a loss only if one was printed.

    Where there are more, each stretch of steps keeps its extremes, so that no spike or NaN is lost.
    """
    points: list[Progress] = []
    for point in (tracker or Tracker()).follow(lines):
        if not points or point.step is None or point.step != points[-1].step:
            points.append(point)
        elif point.loss is not None and not points[-1].diverged:  # several ranks may print a step
            points[-1] = point
    if len(points) <= limit:
        return points
    stride = math.ceil(len(points) / max(1, limit // 2 - 1))
    kept = {0, len(points) - 1}
    for start in range(0, len(points), stride):
        kept.update(start + place for place in _extremes(points[start : start + stride]))
    return [points[place] for place in sorted(kept)]


def _extremes(points: list[Progress]) -> list[int]:
    """Return the places of the highest loss, and of the first NaN or else the lowest. With no loss, the first place."""
    finite = {place: each.loss for place, each in enumerate(points) if each.loss is not None and not each.diverged}
    diverged = [place for place, each in enumerate(points) if each.diverged]
    if not finite:
        return diverged[:1] or [0]
    highest = max(finite, key=finite.__getitem__)
    lowest = min(finite, key=finite.__getitem__)
    return [highest, diverged[0] if diverged else lowest]


def loss_in(text: str) -> float | None:
    """The training loss that a line reports."""
    text = text.lower()
    if "train_runtime" in text or "train_loss  " in text:  # the closing summary holds the average
        return None
    for match in _LOSS.finditer(text):
        if _OTHER_LOSS.search(text[max(0, match.start() - 12) : match.start()]) or "validation loss at" in text:
            continue
        loss = float(match[1])
        # Transformers filters a NaN loss out of its average, and so prints 0.
        return math.nan if loss == 0 and has_nan_gradient(text) else loss
    return None


def has_nan_gradient(text: str) -> bool:
    """True for a line of Transformers, or of a trainer that is built on it, whose gradient norm is NaN."""
    return re.search(r"'grad_norm': '?nan", text) is not None


class Tracker:
    """Joins what is spread over lines: Transformers has the step in its bar and the loss in a line of its own."""

    def __init__(self) -> None:
        self.now: Progress | None = None
        self._timed: tuple[int, float] | None = None  # the step and time that the speed is measured from
        self._measured: float | None = None  # seconds a step

    def read(self, lines: Iterable[Line]) -> Progress | None:
        """Take in these lines, and return the newest figures."""
        for _ in self.follow(lines):
            pass
        return self.now

    def follow(self, lines: Iterable[Line]) -> Iterator[Progress]:
        """Yield the figures after each change, with a loss only if that line had one."""
        for line in lines:
            time, text = (None, line) if isinstance(line, str) else line
            # A quick test that most lines fail. "oss" and "tep" match with or without a capital.
            if "%|" in text or "oss" in text or "tep" in text or "iter" in text or "LOSS" in text:
                for piece in text.split("\r"):
                    yield from self._read(time, _COLOUR.sub("", piece[:_LONGEST_LINE]).lower())

    def _read(self, time: float | None, text: str) -> Iterator[Progress]:
        start = 0
        for bar in _BAR.finditer(text):
            label = text[start : bar.start()][-80:]
            start = bar.end()
            if torchtune := _TORCHTUNE_LABEL.search(label):
                yield self._advance(_from_bar(bar)._replace(loss=loss_in(f"loss {torchtune[1]}")), time)
            elif self._is_training(label, int(bar["total"])):
                yield self._advance(_from_bar(bar), time)
        if reported := _from_words(text[start:]):
            yield self._advance(reported, time)

    def _is_training(self, label: str, total: int) -> bool:
        """Return True if a bar counts training steps, and not downloads, data or evaluation."""
        if label.strip() and not label.rstrip().endswith("]:"):
            return bool(_TRAINING_LABEL.search(label))
        now = self.now
        if now is None or now.total in (None, total):
            return True
        # The bar of an evaluation has no label either.
        return now.loss is None and (now.step == now.total or total > (now.total or 0))

    def _advance(self, reported: Progress, time: float | None) -> Progress:
        """Merge one line's figures into `now`. Return the result, with a loss only if the line had one."""
        before = self.now or Progress()
        step = before.step if reported.step is None else reported.step
        total = reported.total or before.total
        same_step = step == before.step

        pace = reported.seconds_per_step
        if not pace:
            measured = self._measure(step, time)
            pace = measured if measured and not same_step else before.seconds_per_step

        eta = reported.eta
        if eta is None and same_step:
            eta = before.eta
        if eta is None and pace and total and step is not None:
            eta = max(0, total - step) * pace

        loss = before.loss if reported.loss is None else reported.loss
        self.now = Progress(step=step, total=total, loss=loss, seconds_per_step=pace, eta=eta, time=time)
        return self.now._replace(loss=reported.loss)

    def _measure(self, step: int | None, time: float | None) -> float | None:
        """Return the seconds a step, from the times at which lines arrived."""
        if step is None or time is None:
            return None
        if self._timed is None or step < self._timed[0]:
            self._timed = step, time
        earlier_step, earlier_time = self._timed
        if step > earlier_step and time - earlier_time >= 1:  # lines arrive in batches; less would be noise
            self._measured = (time - earlier_time) / (step - earlier_step)
            self._timed = step, time
        return self._measured


def _from_bar(bar: re.Match[str]) -> Progress:
    pace = None
    if rate := float(bar["rate"] or 0):
        pace = rate if bar["unit"].startswith("s/") else 1 / rate
    eta = None
    if bar["eta"] != "?":
        eta = 0
        for part in bar["eta"].split(":"):
            eta = 60 * eta + int(part or 0)
    loss = loss_in(bar["postfix"])
    return Progress(step=int(bar["step"]), total=int(bar["total"]), loss=loss, seconds_per_step=pace, eta=eta)


def _from_words(text: str) -> Progress | None:
    """Return the figures in a line such as `step 40/94 loss 1.54`, if they are surely about training."""
    loss = loss_in(text)
    counter = _STEP.search(text)
    if not counter:
        if loss is None or not _is_of_training(text):
            return None
        return Progress(loss=loss, seconds_per_step=_pace(text), eta=_eta(text))

    total = int(counter[2]) if counter[2] else None
    if loss is None:
        # Without a loss, only a counter that opens the line or is a trainer's key is trusted to be training's.
        opens_line = not text[: counter.start()].strip(" [")
        if not opens_line and not (total and "/max_steps" in text):
            return None
    return Progress(step=int(counter[1]), total=total, loss=loss, seconds_per_step=_pace(text), eta=_eta(text))


def _is_of_training(text: str) -> bool:
    """True if a line that has a loss and no step is a trainer's, such as `Train Epoch: 1 [640/60000] Loss: 1.5`."""
    if "{" in text:
        return True
    before_loss = text.partition("loss")[0]
    if _EVALUATION.search(before_loss):
        return False
    return text.lstrip().startswith(("loss", "epoch")) or bool(_COUNTS_BATCHES.search(before_loss))


def _eta(text: str) -> int | None:
    remaining = _REMAINING.search(text)
    if not remaining:
        return None
    return sum(int(number) * _SECONDS_IN[unit] for number, unit in re.findall(r"(\d+)([dhms])", remaining[1]))


def _pace(text: str) -> float | None:
    """Return the seconds a step that the line reports."""
    for pattern, to_seconds in _SPEEDS:
        if (match := pattern.search(text)) and 0 < float(match[1]) < 1e9:
            return to_seconds(float(match[1]))
    return None
