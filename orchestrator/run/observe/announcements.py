"""What a controller says as attempts begin and end."""

from __future__ import annotations

from orchestrator.hosts import fold_machines
from orchestrator.node.protocol.orders import Standing
from orchestrator.node.protocol.roles import machine_of
from orchestrator.plan.model import Plan
from orchestrator.run.observe import explain
from orchestrator.run.records.runs import Attempt, Run
from orchestrator.text import count


def of_start(attempt: Attempt) -> str:
    """Return the line that says on which nodes, network and GPUs an attempt has started."""
    run = attempt.run
    plan = attempt.plan() or Plan(())
    parts = [fold_machines(attempt.names)]
    if len(plan.nodes) == len(attempt.names):
        parts = []
        for role, own in plan.by_role().items():
            label = f"{role} with " if run.cluster.job.roles else ""
            machines = fold_machines(node.name for node in own.nodes)
            parts.append(f"{label}{count(own.world_size, 'rank')} on {machines}")
    if len(plan.nodes) > 1 and plan.network and not plan.network.startswith("127."):
        parts.append(f"network {plan.network}" + ("" if plan.proved else " (not proved)"))
    if run.cluster.job.gpus and len({node.gpus for node in plan.nodes}) == 1:
        parts.append(f"GPU {','.join(map(str, plan.nodes[0].gpus))}")
    if any(node.rdma for node in plan.nodes):
        parts.append("RDMA")
    again = f", attempt {attempt.number}" if attempt.number > 1 else ""
    return f"{run.title}{again}: {', '.join(parts)}"


def of_failure(attempt: Attempt) -> str:
    """Return the line that says where and why an attempt has failed."""
    verdict, _ = explain.last_verdicts(attempt, since=attempt.number)
    if not verdict:
        return f"Attempt {attempt.number} failed."
    return f"Attempt {attempt.number} failed on {verdict.place}: {verdict.cause}"


def of_replacements(last: Attempt, following: Attempt, standing: Standing) -> list[str]:
    """Return a line for each spare that has stepped in. The nodes keep the reasons only for their latest attempt."""
    told = standing.replacements if standing.attempt == following.number else ()
    reasons = {each.node: each.reason for each in told}
    pairs = zip(last.names, following.names, strict=False) if last.names else ((each.node, each.spare) for each in told)
    lines = []
    for node, spare in pairs:
        if node != spare:
            why = f", which {reasons[node]}" if node in reasons else ""
            lines.append(f"{machine_of(spare)} takes the place of {machine_of(node)}{why}.")
    return list(dict.fromkeys(lines))


def of_stand_ins(run: Run, number: int) -> list[str]:
    """Return a line for each spare that stepped in for this attempt, as a later look at the run words it."""
    lines = of_replacements(Attempt(run, number - 1), Attempt(run, number), run.standing())
    return [f"In attempt {number}, {line}" for line in lines]


def of_requests(standing: Standing) -> list[str]:
    """Return a line for each stop or drain that the user has asked for, and for the nodes that were drained."""
    lines = [f"Drained: {fold_machines(standing.drained)}"] if standing.drained else []
    for request in standing.pending:
        when = "now" if request.at_once else "at the next checkpoint"
        node = machine_of(request.node)
        lines.append(f"A spare takes the place of {node} {when}." if node else f"It stops {when}.")
    lines += [f"{machine_of(each.node)} could not be drained: {each.refusal}." for each in standing.refused_drains]
    return list(dict.fromkeys(lines))
