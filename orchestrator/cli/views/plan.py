"""A plan for people: each variable once, with its reason, and nodes that agree on one line."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.cli.views.console import Verbatim, grouped, is_terminal, paint, section, width, wrapped
from orchestrator.hosts import fold, fold_machines
from orchestrator.inventory.model import Cluster, Job, Role
from orchestrator.node.protocol.roles import machine_of
from orchestrator.plan.model import Plan
from orchestrator.plan.settings import TWINNED
from orchestrator.text import count, printable

_REASON_COLUMN = 28
_MOST_REJECTED = 12
_EXACT_NAMES = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA")


def lines(cluster: Cluster, plan: Plan) -> Iterator[str]:
    rdma = " and RDMA" if all(node.rdma for node in plan.nodes) else ""
    yield paint(f"{_size(plan)}, over {plan.network}{rdma}", "bold")
    for role, own in plan.by_role().items():
        yield ""
        if cluster.job.roles:
            yield paint(f"Role {role}: {_size(own)}, on {fold_machines(node.name for node in own.nodes)}", "bold")
            yield from _order_of_start(cluster.job.roles[role])
        yield from _of_role(cluster.job.for_role(role), own)
    yield from section("HCA ports left out", _left_out(plan))
    yield from section("Networks not chosen", _rejected(plan))
    if cluster.spares:
        yield from section("Spares", [f"  {paint(fold_machines(node.name for node in cluster.spares))}"])


def _size(plan: Plan) -> str:
    processes = "1 process" if plan.world_size == 1 else f"{plan.world_size} processes"
    return f"{count(len({machine_of(node.name) for node in plan.nodes}), 'node')}, {processes}"


def _order_of_start(role: Role) -> Iterator[str]:
    if role.needs:
        yield f"It starts after {' and '.join(role.needs)}."
    if role.ready:
        answer = f"answers GET {role.ready.path}" if role.ready.path else "is open"
        yield f"It is a service, and is ready once port {role.ready.port} {answer}."


def _of_role(job: Job, plan: Plan) -> Iterator[str]:
    yield from _variables(plan)
    for name in job.secrets:
        yield from _explained(f"{name}=(secret)", "taken from this machine's environment at the start")
    yield from section("Setup", _indented(job.setup or "", "  "))
    yield from section("Command", _commands({node.name: node.command or "" for node in plan.nodes}))


def _explained(subject: str, reason: str, indent: str = "") -> list[str]:
    """Put a subject and its reason in two columns. A pipe gets them on one line, for grep."""
    subject = indent + printable(subject).replace("\n", "\\n")
    lead = f"{subject:<{_REASON_COLUMN - 2}}  "
    margin = " " * _REASON_COLUMN
    if not is_terminal(sys.stdout) or not reason:
        return [(lead + printable(reason).replace("\n", " ")).rstrip()]
    if len(lead) > _REASON_COLUMN:
        return [subject, *wrapped(reason, margin, margin, width(sys.stdout), "dim")]
    return wrapped(reason, lead, margin, width(sys.stdout), "dim")


def _variables(plan: Plan) -> Iterator[str]:
    twins = [name for name in TWINNED if all(node.env.get(f"PET_{name}") == node.env.get(name) for node in plan.nodes)]
    names = dict.fromkeys(name for node in plan.nodes for name in node.reasons)
    for name in sorted(names, key=_order):
        if name == "NODE_RANK" and len(plan.nodes) > 1 and all(n.env.get(name) == str(n.rank) for n in plan.nodes):
            first = plan.nodes[0]
            last = plan.nodes[-1]
            yield from _explained(f"{name}=0..{last.rank}", f"in inventory order, from {first.name} to {last.name}")
        elif name.startswith("PET_") and name[4:] in twins:
            if name[4:] == twins[0]:
                yield from _explained("PET_*", "the same rendezvous values, as torchrun reads them")
        else:
            yield from _variable(plan, name)
    if any(value.startswith("=") for node in plan.nodes for name, value in node.env.items() if name in _EXACT_NAMES):
        yield paint("An = before a name makes NCCL and RCCL take exactly that name, not all that begin with it.", "dim")


def _order(name: str) -> int:
    """Sort the rendezvous variables first, then the network's, then the rest."""
    if name in TWINNED:
        return 0
    if name.startswith("PET_"):
        return 1
    if name.endswith("_IFNAME"):
        return 2
    if name.startswith("NCCL_IB"):
        return 3
    return 4


def _variable(plan: Plan, name: str) -> Iterator[str]:
    having = [node for node in plan.nodes if name in node.reasons]
    answers = grouped((node.name, (node.env.get(name), node.reasons[name])) for node in having)
    if len(answers) == 1 and len(having) == len(plan.nodes):
        value, reason = next(iter(answers))
        yield from _explained(name if value is None else f"{name}={value}", reason)
        return
    reasons = {reason for _, reason in answers}
    yield from _explained(name, next(iter(reasons)) if len(reasons) == 1 else "")
    for (value, reason), nodes in answers.items():
        shown = "(unset)" if value is None else value
        yield from _explained(f"{fold(nodes)}: {shown}", "" if len(reasons) == 1 else reason, "  ")


def _left_out(plan: Plan) -> Iterator[str]:
    reasons = (
        (node.name, (why, tuple(ports))) for node in plan.nodes for why, ports in grouped(node.left_out.items()).items()
    )
    for (why, ports), nodes in grouped(reasons).items():
        yield from _explained(f"{fold(nodes)}: {', '.join(ports)}", why, "  ")


def _rejected(plan: Plan) -> Iterator[str]:
    reasons = list(grouped(plan.rejected.items()).items())
    for why, labels in reasons[:_MOST_REJECTED]:
        more = f" and {len(labels) - 2} more" if len(labels) > 3 else ""
        yield from _explained(", ".join(labels[: 2 if more else 3]) + more, why, "  ")
    if len(reasons) > _MOST_REJECTED:
        yield f"  and {len(reasons) - _MOST_REJECTED} more, which --json lists"


def _commands(commands: Mapping[str, str | Sequence[str]]) -> Iterator[str]:
    texts = grouped((name, words if isinstance(words, str) else shlex.join(words)) for name, words in commands.items())
    for text, nodes in texts.items():
        if len(texts) > 1:
            yield f"  {printable(fold(nodes))}:"
        yield from _indented(text, "    " if len(texts) > 1 else "  ")


def _indented(text: str, indent: str) -> list[str]:
    return [Verbatim(indent + line) for line in printable(text).splitlines()]
