"""Where a value lies on a chart's axis, and the ticks that label it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from orchestrator.text import size

_MOST_TICKS = 5
_DAY = 86400
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    describe: Callable[[float], str]
    logarithmic: bool = False

    def percent(self, value: float) -> float:
        low, high, at = (math.log(x) if self.logarithmic else x for x in (self.low, self.high, value))
        return round(100 * (at - low) / (high - low), 2) if high > low else 50

    def placed_ticks(self) -> list[tuple[float, str]]:
        return [(self.percent(value), label) for value, label in self.ticks]


Scale = Callable[[Sequence[float]], Axis]  # makes the axis that holds these values


def moment(time: float, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(time, timezone.utc).strftime(layout)


def linear(values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    ticks = _multiples(low, high, _round_step(high - low)) if high - low > 1e-9 * (abs(high) + 1e-9) else [low]
    return Axis(low, high, [(tick, _number(tick)) for tick in ticks], _number)


def from_zero(values: Sequence[float]) -> Axis:
    return linear([0, *values, 1.05 * max(values) or 1])


def powers_of_ten(values: Sequence[float]) -> Axis:
    first, last = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    ticks = [10.0**power for power in range(first, last + 1, 1 + (last - first) // 8)]
    return Axis(10.0**first, 10.0**last, [(tick, _number(tick)) for tick in ticks], _number, logarithmic=True)


def sizes(values: Sequence[float]) -> Axis:
    known = sorted({int(value) for value in values})
    ticks = [(tick, size(tick)) for tick in known[:: -math.ceil(len(known) / _MOST_TICKS)]]
    return Axis(known[0], known[-1], ticks, lambda value: size(int(value)), logarithmic=True)


def times(values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    least = (high - low) / _MOST_TICKS
    step = next((step for step in _TIME_STEPS if step >= least), _DAY * math.ceil(least / _DAY))
    layout = "%m-%d %H:%M" if high - low > _DAY else "%H:%M" if step >= 60 else "%H:%M:%S"
    return Axis(low, high, [(tick, moment(tick, layout)) for tick in _multiples(low, high, step) or [low]], moment)


def _round_step(length: float) -> float:
    unit = 10.0 ** math.floor(math.log10(length / _MOST_TICKS))
    return next((unit * factor for factor in (1, 2, 5) if length / (unit * factor) <= _MOST_TICKS), unit * 10)


def _multiples(low: float, high: float, step: float) -> list[float]:
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e9 else f"{value:.6g}"
