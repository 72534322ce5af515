"""Charts as shapes, which `chart.html` draws in SVG. Places are in percent of the plot, from its top left corner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from orchestrator.report import axes

Points = Sequence[tuple[float, float | None]]  # None breaks the curve
Labels = Sequence[tuple[float, str]]

_COLOURS = ("#3b74e0", "#e08a1e", "#1f9d76", "#a45ee5", "#d6456b", "#1aa3c4", "#8a8f2a", "#7d8597")
_STATES = {"succeeded": "#1f9d76", "failed": "#d6455a", "lost": "#e08a1e", "stopped": "#9aa3b5"}
_LARGEST = 1e100  # NaN and infinity are not below it either
_MOST_MARKED, _MOST_ROW_LABELS, _MOST_COLUMN_LABELS = 30, 56, 12


class Span(NamedTuple):
    row: str
    start: float
    end: float
    state: str
    text: str


class Curve(NamedTuple):
    name: str
    colour: str
    path: str
    dots: Sequence[tuple[float, float, str]]  # x, y, and what hovering there shows
    marked: bool  # the dots show without hovering


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    hover: str
    text: str = ""


@dataclass
class Figure:
    height: int
    x_labels: Labels
    y_labels: Labels
    legend: Sequence[tuple[str, str]] = ()  # name, colour
    x_title: str = ""
    curves: Sequence[Curve] = ()
    boxes: Sequence[Box] = ()


def lines(curves: Mapping[str, Points], x: axes.Scale, y: axes.Scale, x_title: str = "") -> Figure:
    """Too many curves to tell apart share one colour: what matters then is the one that leaves the pack."""
    pieces = {name: list(_unbroken(points)) for name, points in curves.items()}
    everything = [point for own in pieces.values() for piece in own for point in piece] or [(1, 1)]
    across, up = x([point[0] for point in everything]), y([point[1] for point in everything])
    many, drawn = len(curves) > len(_COLOURS), []
    for index, (name, own) in enumerate(pieces.items()):
        placed = [[(across.percent(a), round(100 - up.percent(b), 2), a, b) for a, b in piece] for piece in own]
        path = "".join("M" + " ".join(f"{left},{top}" for left, top, _, _ in piece) + "h0" for piece in placed)
        dots = [
            (left, top, f"{name}, {f'{x_title} {across.describe(a)}'.strip()}: {up.describe(b)}")
            for piece in placed
            for left, top, a, b in ([] if many else piece)
        ]
        drawn.append(Curve(name, "#3b74e080" if many else _COLOURS[index], path, dots, len(dots) <= _MOST_MARKED))
    legend = [(curve.name, curve.colour) for curve in drawn if len(drawn) > 1 and not many]
    y_labels = [(100 - place, label) for place, label in up.placed_ticks()]
    return Figure(160, across.placed_ticks(), y_labels, legend, x_title, drawn)


def _unbroken(points: Points) -> Iterator[list[tuple[float, float]]]:
    usable = ((x, y) if y is not None and abs(y) < _LARGEST and abs(x) < _LARGEST else None for x, y in points)
    return (list(filter(None, piece)) for drawn, piece in groupby(usable, bool) if drawn)


def timeline(spans: Sequence[Span]) -> Figure:
    rows = list(dict.fromkeys(span.row for span in spans))
    across, tall = axes.times([time for span in spans for time in (span.start, span.end)]), 100 / len(rows)
    colours = {span.state: _STATES.get(span.state, _COLOURS[0]) for span in spans}
    boxes = []
    for span in spans:
        left, top = across.percent(span.start), (rows.index(span.row) + 0.1) * tall
        hover = f"{span.row}, {span.text}: {span.state}\n{axes.moment(span.start)} to {axes.moment(span.end)}"
        width = max(0.3, across.percent(span.end) - left)
        boxes.append(Box(left, top, width, 0.8 * tall, colours[span.state], hover, span.text * (width > 8)))
    return Figure(30 * len(rows), across.placed_ticks(), _centred(rows, len(rows)), [*colours.items()], boxes=boxes)


def history_map(rows: Sequence[str], times: Sequence[float], percent: Sequence[Sequence[float | None]]) -> Figure:
    def colour(value: float) -> str:
        return f"hsl(220 70% {94 - 0.55 * min(100, value):.0f}%)"

    half = (times[1] - times[0]) / 2 if times[1:] else 0
    boxes = _cells(rows, [axes.moment(time) for time in times], percent, colour, "%", written=False)
    x_labels = axes.times([times[0] - half, times[-1] + half]).placed_ticks()
    legend = [(f"{value}%", colour(value)) for value in (0, 25, 50, 75, 100)]
    return Figure(min(900, 16 * len(rows)), x_labels, _centred(rows, _MOST_ROW_LABELS), legend, boxes=boxes)


def link_map(nodes: Sequence[str], busbw: Sequence[Sequence[float | None]]) -> Figure:
    top = max((value for row in busbw for value in row if value), default=1)

    def colour(value: float) -> str:
        return f"hsl({150 * (value / top) ** 2:.0f} 60% 45%)"

    boxes = _cells(nodes, nodes, busbw, colour, " GB/s", written=len(nodes) <= _MOST_COLUMN_LABELS)
    legend = [(f"{top * share:.3g} GB/s", colour(top * share)) for share in (0, 0.5, 0.75, 1)]
    labels = _centred(nodes, _MOST_COLUMN_LABELS), _centred(nodes, _MOST_ROW_LABELS)
    return Figure(min(900, 36 * len(nodes)), *labels, legend, boxes=boxes)


def _cells(
    rows: Sequence[str],
    columns: Sequence[str],
    values: Sequence[Sequence[float | None]],
    colour: Callable[[float], str],
    unit: str,
    written: bool,
) -> list[Box]:
    wide, tall = 100 / max(1, len(columns)), 100 / max(1, len(rows))
    boxes = []
    for down, (row, own) in enumerate(zip(rows, values, strict=True)):
        for across, (column, value) in enumerate(zip(columns, own, strict=True)):
            if value is not None:
                texts = f"{row}, {column}: {value:.3g}{unit}", f"{value:.3g}" * written
                boxes.append(Box(across * wide, (down + 0.04) * tall, wide, 0.92 * tall, colour(value), *texts))
    return boxes


def _centred(names: Sequence[str], most: int) -> Labels:
    return [((index + 0.5) * 100 / len(names), name) for index, name in enumerate(names)][
        :: (len(names) - 1) // most + 1 or 1
    ]
