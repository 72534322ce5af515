"""The report of a run, from the records on this machine."""

import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence

from orchestrator import hosts
from orchestrator.failures.model import Verdict
from orchestrator.inventory.model import Job
from orchestrator.node.progress import Progress
from orchestrator.node.secrets import MASK, looks_like_token, looks_secret
from orchestrator.plan.model import Plan
from orchestrator.report import axes, charts, curves, excerpts
from orchestrator.report.masking import PageMasker, values_in
from orchestrator.report.page import Callout, Chart, Page, Section, Table, Tone
from orchestrator.run.observe import explain
from orchestrator.run.records.runs import Attempt, Run
from orchestrator.run.records.status import Status, status
from orchestrator.run.state import attempt_state
from orchestrator.run.state.time_split import TimeSplit
from orchestrator.text import duration

_TONES: dict[str, Tone] = {"succeeded": "good", "failed": "bad", "unknown": "warn"}
_MOST_ATTEMPTS = 20
_MOST_VALUES = 4


def run_page(run: Run, missing: Sequence[str] = ()) -> Page:
    """Return the report of a run. `missing` names the nodes whose output could not be brought up to date."""
    now = status(run)
    attempts = run.attempts()[-_MOST_ATTEMPTS:]
    verdicts = {attempt.number: explain.verdict(attempt) for attempt in attempts}
    plan = run.latest.plan()
    masker = PageMasker(secret_values(run, plan))
    training = {f"attempt {attempt.number}": curves.of_attempt(attempt) for attempt in attempts}
    sections = [
        curves.training_section(training),
        curves.evaluation_section(training),
        _time(now.time) if now.time else None,
        _attempts(attempts, verdicts, now),
        curves.hardware_section(attempts),
        _plan(plan, run.latest),
        excerpts.section(attempts, verdicts, masker),
    ]
    points = next((each.points for each in reversed(training.values()) if each.points), [])
    return Page(
        title=f"{run.name} {run.id}",
        subtitle=_command(run.cluster.job),
        state=now.state,
        tone=_TONES.get(now.state, "plain"),
        figures=list(_figures(now, plan, points)),
        callouts=_callouts(verdicts.get(now.attempt), attempts, plan, missing),
        sections=[section for section in sections if section],
        masker=masker,
    )


def _callouts(
    verdict: Verdict | None, attempts: Sequence[Attempt], plan: Plan | None, missing: Sequence[str]
) -> list[Callout]:
    callouts = [_verdict(verdict)] if verdict else []
    for attempt in attempts:
        if straggler := attempt_state.last_straggler(attempt.states()):
            callouts.append(Callout("warn", f"A straggler in attempt {attempt.number}", f"{straggler.describe()}."))
    if missing:
        callouts.append(Callout("warn", "This report may be incomplete", f"{hosts.fold(missing)} did not answer."))
    for caution in plan.warnings if plan else ():
        where = f"{hosts.fold(caution.nodes)}: " if caution.nodes else ""
        callouts.append(Callout("warn", "Warning at the start", where + caution.message, fix=caution.fix))
    return callouts


def _command(job: Job) -> str:
    if job.roles:
        return "; ".join(f"{role}: {_command(own)}" for role, own in job.by_role().items())
    command = job.command if isinstance(job.command, str) else shlex.join(job.command or ())
    return f"template {job.template} {command}".strip() if job.template else command


def secret_values(run: Run, plan: Plan | None) -> Iterator[str]:
    """Yield every value that this run may have been given as a secret."""
    job = run.cluster.job
    yield from (os.environ.get(name, "") for name in job.secrets)
    yield from (value for name, value in os.environ.items() if looks_like_token(name, value))
    jobs = job.by_role().values()
    for own in jobs:
        yield from values_in(f"{_command(own)}\n{own.setup or ''}")
    planned = [node.env for node in plan.nodes] if plan else []
    for env in (*(own.params for own in jobs), *planned, *(node.env for node in run.cluster.nodes)):
        yield from (str(value) for name, value in env.items() if looks_secret(name))


def _figures(now: Status, plan: Plan | None, points: Sequence[Progress]) -> Iterator[tuple[str, str]]:
    """Yield the headline numbers, as (name, value)."""
    yield "Started", axes.moment(now.created, "%Y-%m-%d %H:%M")
    if now.ended or now.live:
        yield "Took" if now.ended else "So far", duration(max(0.0, (now.ended or time.time()) - now.created))
    yield "Nodes", str(len({node.name for node in now.nodes}))
    gpus = sum(len(node.gpus) for node in plan.nodes) if plan else 0
    if gpus:
        yield "GPUs", str(gpus)
    yield "Attempts", str(now.attempt)
    if now.training_share is not None:
        yield "Time spent training", f"{now.training_share:.0%}"
    if points and (last := points[-1]).step is not None:
        yield "Step", f"{last.step} of {last.total}" if last.total else str(last.step)
    if losses := [point.loss for point in points if point.loss is not None]:
        yield "Loss", f"{losses[-1]:.4g}"


def _time(spent: TimeSplit) -> Section:
    """Return the table of what the run's time went into."""
    parts = [
        ("Training", spent.training, "Steps that no attempt had made before"),
        ("Starting", spent.starting, "The launch, setup, imports and loading"),
        ("Repeated", spent.repeated, "Steps that an earlier attempt had made"),
        ("Waiting", spent.waiting, "The queue, hangs, noticing failures, and stopping"),
    ]
    whole = sum(seconds for _, seconds, _ in parts) or 1
    rows = [[name, duration(seconds), f"{seconds / whole:.0%}", meaning] for name, seconds, meaning in parts]
    return Section("Time", tables=[Table(["Spent on", "Time", "Share", "Which is"], rows)])


def _culprit(verdict: Verdict) -> str:
    if verdict.everywhere:
        return f"every node of {verdict.role}" if verdict.role else "every node"
    return verdict.place


def _verdict(verdict: Verdict) -> Callout:
    victims = f"As a result, {hosts.fold(verdict.victims)} stopped too." if verdict.victims else ""
    return Callout("bad", f"{_culprit(verdict)}: {verdict.cause}", victims, verdict.evidence, verdict.fix)


def _attempts(attempts: Sequence[Attempt], verdicts: Mapping[int, Verdict | None], now: Status) -> Section | None:
    """Return the timeline and the table of attempts."""
    if not attempts:
        return None
    spans_by_node: dict[str, list[charts.Span]] = {}
    rows = []
    for attempt, following in zip(attempts, [*attempts[1:], None], strict=True):
        verdict = verdicts[attempt.number]
        spans = _spans(attempt, verdict, following.created if following else now.ended or time.time())
        for span in spans:
            spans_by_node.setdefault(span.row, []).append(span)
        took = duration(max(0.0, max(span.end for span in spans) - attempt.created))
        why = f"{_culprit(verdict)}: {verdict.cause}" if verdict else ""
        state = attempt_state.run_state(attempt.states()).value
        began = axes.moment(attempt.created)
        rows.append([str(attempt.number), began, took, _nodes(attempt), state, why])
    chart = Chart("Timeline", charts.timeline(_folded(spans_by_node)), wide=True)
    return Section("Attempts", "", [chart], [Table(["Attempt", "Began", "Took", "Nodes", "State", "Cause"], rows)])


def _nodes(attempt: Attempt) -> str:
    if not attempt.run.cluster.job.roles:
        return hosts.fold(attempt.names)
    by_role = attempt.run.roles.split(attempt.names)
    return "; ".join(f"{role}: {hosts.fold_machines(names)}" for role, names in by_role.items())


def _spans(attempt: Attempt, verdict: Verdict | None, at_the_latest: float) -> list[charts.Span]:
    """Return each node's part in an attempt. A node that recorded no end gets `at_the_latest`."""
    spans = []
    for name, report in attempt.states().items():
        start = attempt_state.moment(report, report.started) or attempt.created
        state = report.state.value
        if verdict and verdict.node == name and verdict.kind == "node-lost":
            state = "lost"
        elif verdict and not verdict.blameless and state in ("failed", "stopped"):
            # Whether a victim fails or is stopped first is a race, so the verdict decides.
            if name in verdict.victims:
                state = "stopped"
            elif name == verdict.node:
                state = "failed"
        end = attempt_state.moment(report, report.ended) or at_the_latest
        spans.append(charts.Span(name, start, end, state, f"attempt {attempt.number}"))
    return spans


def _folded(spans_by_node: Mapping[str, Sequence[charts.Span]]) -> list[charts.Span]:
    """Return the spans, with one row for all the nodes that fared alike."""
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, spans in spans_by_node.items():
        alike.setdefault(tuple((span.text, span.state) for span in spans), []).append(name)
    folded = []
    for names in alike.values():
        for same in zip(*(spans_by_node[name] for name in names), strict=True):
            start = min(span.start for span in same)
            end = max(span.end for span in same)
            folded.append(same[0]._replace(row=hosts.fold(names), start=start, end=end))
    return folded


def _plan(plan: Plan | None, attempt: Attempt) -> Section | None:
    """Return the variables that the nodes were given and the networks that were not chosen, with reasons."""
    if not plan:
        return None
    rows = []
    for variable in dict.fromkeys(name for node in plan.nodes for name in (*node.env, *node.reasons)):
        if variable.startswith("PET_") and all(n.env.get(variable) == n.env.get(variable[4:]) for n in plan.nodes):
            continue  # torchrun's copy of a variable that is listed anyway
        rows += _variable_rows(plan, variable)
    network = f" Network {plan.network}, {'proved' if plan.proved else 'not proved'}." if plan.network else ""
    rejected = [[name, why] for name, why in plan.rejected.items()]
    tables = [Table(["Variable", "Nodes", "Value", "Why"], rows, code=[0, 2])]
    if rejected:
        tables.append(Table(["Network not chosen", "Why"], rejected, code=[0]))
    return Section("Plan", f"What attempt {attempt.number} was given.{network}", tables=tables)


def _variable_rows(plan: Plan, variable: str) -> list[list[str]]:
    """Return a row for each distinct value and reason of one variable."""
    alike: dict[tuple[str, str], list[str]] = {}
    for node in plan.nodes:
        if variable in node.env or variable in node.reasons:
            value = MASK if looks_secret(variable) else node.env.get(variable, "(unset)")
            alike.setdefault((value, node.reasons.get(variable, "")), []).append(node.name)
    if variable == "NODE_RANK" and len(alike) > _MOST_VALUES:
        by_role = plan.by_role()
        reason = next(iter(alike))[1]
        return [
            [variable, role if len(by_role) > 1 else "all", f"0 to {len(own.nodes) - 1}", reason]
            for role, own in by_role.items()
        ]
    return [
        ["" if number else variable, "all" if len(names) == len(plan.nodes) else hosts.fold(names), value, reason]
        for number, ((value, reason), names) in enumerate(alike.items())
    ]
