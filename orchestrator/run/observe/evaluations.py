"""The results of evaluations, read from the lines that trainers print anyway.

A metric gets the name that Transformers uses: `eval_loss`, whether the job calls it `val_loss` or `validation loss`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.node import progress
from orchestrator.node.progress import NUMBER, Progress

LOSS = "eval_loss"

_METRIC = re.compile(
    rf"(?<![\w/-])(?:eval|validation|valid|val)[_/ ]([a-z][\w/-]{{0,60}})['\"]? *[:= ] *['\"]?(?:tensor\()?({NUMBER})"
)
# Settings such as `eval_steps=500` look like metrics. So a line counts only if it has one that is surely a score.
_SCORE = re.compile(r"(?:^|[_/])(?:loss|acc|accuracy|ppl|perplexity|f1|bleu|rouge|reward)(?:[-\dl]{0,3})$")
_COST = re.compile(r"runtime$|_per_second$|_time$|^num_tokens$")  # of the evaluation itself
_MEGATRON = re.compile(rf"validation loss at iteration \d+(?: on validation set)? \| lm loss value: *({NUMBER})")
_LONGEST_LINE = 4000


class Evaluation(NamedTuple):
    step: int | None  # the last training step that was printed before it
    metrics: dict[str, float]


class Curves(NamedTuple):
    """Training and evaluations over time."""

    points: list[Progress]
    evaluations: list[Evaluation]


def metrics_in(line: str) -> dict[str, float]:
    """Return the evaluation metrics that a line reports."""
    if "val" not in line and "Val" not in line:  # a quick test that most lines fail
        return {}
    found = {}
    for piece in line.lower().split("\r"):
        text = piece[:_LONGEST_LINE]
        if megatron := _MEGATRON.search(text):
            found[LOSS] = float(megatron[1])
        named = {name: float(value) for name, value in _METRIC.findall(text) if not _COST.search(name)}
        if any(_SCORE.search(name) for name in named):
            found.update({f"eval_{name}": value for name, value in named.items()})
    return found


def best_loss(metrics: Iterable[dict[str, float]]) -> float | None:
    """Return the lowest evaluation loss, or None if none is a number."""
    losses = (each[LOSS] for each in metrics if LOSS in each)
    return min(filter(math.isfinite, losses), default=None)


def curves(lines: Iterable[tuple[float, str]], limit: int = 1000) -> Curves:
    """Return at most `limit` points of training, and as many evaluations, in one pass over a node's timed lines."""
    tracker = progress.Tracker()
    evaluations: list[Evaluation] = []

    def noting_evaluations() -> Iterator[tuple[float, str]]:
        for time, line in lines:
            yield time, line  # the tracker reads it first, as it may name the step too
            metrics = metrics_in(line)
            is_redrawn = "%|" in line and bool(evaluations) and evaluations[-1].metrics == metrics  # in a progress bar
            if metrics and not is_redrawn:
                evaluations.append(Evaluation(tracker.now.step if tracker.now else None, metrics))

    points = progress.series(noting_evaluations(), limit, tracker)
    stride = math.ceil(len(evaluations) / limit) or 1
    return Curves(points, evaluations[::-stride][::-1])
