"""When nothing of an attempt can be left, on nodes that cannot be asked. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf

from orchestrator.node.protocol.runs import FINAL, Holdings, Rules, Sequel
from orchestrator.run.states import Reports

_TIME_TO_DIE = 3.0
_CLOCK_DRIFT = 1.01


def dead_by(reports: Reports, rules: Rules, stopped: Mapping[str, float], vouched: float) -> float:
    """When every node has stopped its part; infinite where one that cannot be asked might run on.

    `stopped` has, for the nodes that were told to stop before they finished, a moment by which that had happened.
    `vouched` is the latest proof that a controller may have given.

    A lease needs proof of every unfinished node, so none is renewed after the first of them stopped. Nor is one renewed
    after those that have ended last heard any of the rest, unless by a controller.
    """
    unknown = [report for report in reports.values() if not report.over]
    if not unknown:
        return -inf
    supervised = not any(report.lost or report.frozen for report in unknown)
    if not (stopped and supervised and any(report.leased for report in reports.values())):
        return inf
    renewed = min(stopped.values())
    if ended := {name for name in stopped if reports[name].over and not reports[name].lost}:
        heard = [
            stopped[name] - ago
            for name in ended
            for peer, ago in reports[name].heard_at_stop.items()
            if peer not in ended
        ]
        renewed = min(renewed, max([vouched, *heard]))
    return renewed + (rules.silence_limit + rules.grace) * _CLOCK_DRIFT + _TIME_TO_DIE


def wait_before_restart(
    number: int, reports: Reports, rules: Rules, answers: Mapping[str, Holdings], pool: Sequence[str], generation: int
) -> float:
    """The seconds until `dead_by`, for a controller that has just told the `pool` to stop, and knows nothing else."""
    stopped = {
        name: min(0.0, known.report.stopped_at - held.time)
        for name, held in answers.items()
        for known in held.attempts
        if known.number == number and known.report.stopped_at is not None and name in reports
    }
    return inf if unmarked(pool, len(reports), answers, generation) else dead_by(reports, rules, stopped, inf)


def is_overtaken(number: int, answers: Mapping[str, Holdings], generation: int) -> bool:
    """By the answers to a stop: whether the supervisors have made an attempt after `number` by themselves."""
    later = (known for held in answers.values() for known in held.attempts if known.number > number)
    return any(not known.manifest or known.manifest.generation == generation for known in later)


def may_be_overtaken(reports: Reports, answered: Collection[str]) -> bool:
    """A restart in place needs every node, so it is enough that one has refused, or has answered a stop."""
    is_ruled_out = any(report.sequel is Sequel.NONE and report.state in FINAL for report in reports.values())
    return not is_ruled_out and not any(name in answered for name in reports)


def new_generation(seen: Iterable[int], wall_time: float, chance: float) -> int:
    """Above every mark seen and, with a clock that is about right, above those on nodes that were not asked."""
    return max([int(wall_time * 1e6), *seen]) + 1 + int(chance * 1000)


def unmarked(pool: Sequence[str], size: int, answers: Mapping[str, Holdings], generation: int) -> list[str]:
    """The nodes without the stop mark, if they are enough for a whole attempt, which might run there unseen."""
    left = [name for name in pool if name not in answers or answers[name].mark < generation]
    return left if len(left) >= size else []


def in_doubt(attempts: Sequence[Reports], answered: Collection[str]) -> list[str]:
    """Those that did not answer `down` and may hold something. Of the last attempt, no record counts as an answer."""
    last = list(attempts[-1]) if attempts else []
    unfinished = [name for reports in attempts for name, report in reports.items() if not report.over]
    return [name for name in dict.fromkeys(last + unfinished) if name not in answered]
