"""A run over time: loss and speed from its logs, GPUs and network from its supervisors' samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median

from orchestrator.node import progress
from orchestrator.node.gpu_names import name_gpus, short_address
from orchestrator.node.protocol.samples import Sample
from orchestrator.report import axes, charts, usage
from orchestrator.report.page import Chart, Section
from orchestrator.run.observe import evaluations
from orchestrator.run.observe.evaluations import Curves
from orchestrator.run.observe.sampling import lines_for_curves
from orchestrator.run.records.runs import Attempt
from orchestrator.text import decode

History = list[Sample]

_TAIL_BYTES = 1 << 15
_MOST_GPU_ROWS = 32
_MOST_COLUMNS = 240
_MOST_METRICS = 8
# A chart's title, the field of each GPU that it shows, and how a node's GPUs are combined.
_GAUGES: tuple[tuple[str, str, Callable[[list[float]], float]], ...] = (
    ("Memory of the fullest GPU (GiB)", "memory_used", lambda figures: max(figures) / 1024),
    ("Hottest GPU (°C)", "temperature", max),
    ("GPU power (W)", "power", sum),
)


def of_attempt(attempt: Attempt, limit: int = 1000) -> Curves:
    """Return an attempt's training and evaluations, from the log of one node.

    That is the first node that printed a loss lately, or else the one that printed the most losses.
    """
    names = attempt.trainers
    for name in attempt.trainers:
        newest = progress.latest(decode(attempt.log(name).tail(_TAIL_BYTES)).split("\n"))
        if newest and newest.loss is not None:
            names = [name]
            break
    found = [evaluations.curves(lines_for_curves(attempt.log(name)), limit) for name in names]
    return max(found, key=lambda each: sum(point.loss is not None for point in each.points), default=Curves([], []))


def training_section(by_name: Mapping[str, Curves]) -> Section | None:
    """Return the charts of loss and speed, with a curve for each name, or None if the job printed neither."""
    paces = [point.seconds_per_step for each in by_name.values() for point in each.points if point.seconds_per_step]
    unit, seconds = ("minute", 60) if paces and median(paces) > 1 else ("second", 1)
    losses: dict[str, list[tuple[float, float]]] = {name: [] for name in by_name}
    speeds: dict[str, list[tuple[float, float]]] = {name: [] for name in by_name}
    for name, each in by_name.items():
        for index, point in enumerate(each.points):
            step = index if point.step is None else point.step
            if point.loss is not None:
                losses[name].append((step, point.loss))
            if point.seconds_per_step:
                speeds[name].append((step, seconds / point.seconds_per_step))
    drawn = []
    if any(losses.values()):
        drawn.append(Chart("Loss", charts.lines(losses, axes.linear, axes.linear, "step", named=True)))
    if any(speeds.values()):
        drawn.append(
            Chart(f"Throughput (steps a {unit})", charts.lines(speeds, axes.linear, axes.from_zero, "step", named=True))
        )
    note = " ".join(filter(None, (_divergence(name, each) for name, each in by_name.items())))
    return Section("Training", note, charts=drawn) if drawn else None


def _divergence(name: str, curves: Curves) -> str:
    """Return a sentence on the first loss that was no number, which a chart shows only as a gap; or else ""."""
    first = next((point for point in curves.points if point.diverged), None)
    if not first:
        return ""
    where = "" if first.step is None else f", first at step {first.step}"
    return f"The loss of {name} was NaN or infinite{where}."


def evaluation_section(by_name: Mapping[str, Curves]) -> Section | None:
    """Return a chart for each evaluation metric, the loss first, or None if the job printed none."""
    printed = {metric for each in by_name.values() for result in each.evaluations for metric in result.metrics}
    metrics = sorted(printed, key=lambda metric: (metric != evaluations.LOSS, metric))
    drawn = []
    for metric in metrics[:_MOST_METRICS]:
        lines = {name: _metric_points(each, metric) for name, each in by_name.items()}
        drawn.append(Chart(metric, charts.lines(lines, axes.linear, axes.linear, "step", named=True)))
    note = f"Not drawn: {', '.join(metrics[_MOST_METRICS:])}." if metrics[_MOST_METRICS:] else ""
    return Section("Evaluation", note, charts=drawn) if drawn else None


def _metric_points(curves: Curves, metric: str) -> charts.Points:
    points = []
    for index, result in enumerate(curves.evaluations):
        if metric in result.metrics:
            points.append((index if result.step is None else result.step, result.metrics[metric]))
    return points


def hardware_section(attempts: Sequence[Attempt]) -> Section | None:
    """Return the charts of GPUs and network, or None if no node recorded any samples."""
    histories = [(name, _history(attempt, name)) for attempt in attempts for name in attempt.names]
    histories = [(name, history) for name, history in histories if history]
    drawn = []
    if use := _use_map(histories):
        drawn.append(Chart("GPU use", use, wide=True))
    for title, key, combine in _GAUGES:
        drawn += _chart(title, [(name, _gauge(history, key, combine)) for name, history in histories])
    for title, kind, unit in (("RDMA sent (GB/s)", "rdma", 1e9), ("Network sent (MB/s)", "nics", 1e6)):
        drawn += _chart(title, [(name, _sent(history, kind, unit)) for name, history in histories])
    if len([chart for chart in drawn if not chart.wide]) % 2:
        drawn[-1].wide = True  # it would otherwise stand alone in half a row
    return Section("GPUs and network" if use else "Network", charts=drawn) if drawn else None


def _history(attempt: Attempt, name: str) -> History:
    """Return a node's samples, with their times on this machine's clock."""
    samples = attempt.history(name)
    offset = attempt.states()[name].offset or 0.0
    return [replace(sample, time=sample.time - offset) for sample in samples]


def _gauge(history: History, key: str, combine: Callable[[list[float]], float]) -> charts.Points:
    """Return one figure for each sample, combined from the field `key` of its GPUs."""
    points = []
    for sample in history:
        readings = [getattr(gpu, key) for gpu in sample.gpus]
        if known := [reading for reading in readings if reading is not None]:
            points.append((sample.time, combine(known)))
    return points


def _sent(history: History, kind: str, unit: float) -> charts.Points:
    """Return the rate at which a node sent over its `nics` or `rdma`, in `unit` bytes a second."""
    rates = [(after.time, usage.total(usage.traffic(before, after, kind))) for before, after in pairwise(history)]
    return [(time, rate.sent / unit) for time, rate in rates if rate]


def _chart(title: str, pieces: Sequence[tuple[str, charts.Points]]) -> list[Chart]:
    """Return a chart with a curve for each node, broken between attempts; or no chart if there is no data."""
    joined: dict[str, list[tuple[float, float | None]]] = {}
    for name, points in pieces:
        if points:
            joined.setdefault(name, []).extend([*points, (points[-1][0], None)])
    return [Chart(title, charts.lines(joined, axes.times, axes.from_zero))] if joined else []


def _use_map(histories: Sequence[tuple[str, History]]) -> charts.Figure | None:
    """Return a heat map of GPU use, with a row for each GPU or, where they are many, for each node."""
    gpus = {name: len(history[-1].gpus) for name, history in histories}
    per_gpu = sum(gpus.values()) <= _MOST_GPU_ROWS
    if not any(gpus.values()):
        return None
    start = min(history[0].time for _, history in histories)
    length = max(history[-1].time for _, history in histories) - start
    gaps = [after.time - before.time for _, history in histories for before, after in pairwise(history)]
    step = max(1.0, length / _MOST_COLUMNS, max(gaps, default=0.0))
    cells: dict[str, dict[int, list[float]]] = {}
    for name, history in histories:
        for sample in history:
            for index, gpu in enumerate(sample.gpus):
                if gpu.use is not None:
                    label = f"{name} {name_gpus([index], short_address(gpu.pci))}" if per_gpu else name
                    row = cells.setdefault(label, {})
                    row.setdefault(round((sample.time - start) / step), []).append(gpu.use)
    columns = range(round(length / step) + 1)
    percent = [[round(fmean(row[column])) if column in row else None for column in columns] for row in cells.values()]
    return charts.history_map(list(cells), [start + column * step for column in columns], percent) if cells else None
