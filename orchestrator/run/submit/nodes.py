"""The nodes of a launch: the members, with spares in the ranks of the unfit, and the spares that stand by."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.node.lifecycle import marks
from orchestrator.node.protocol.orders import RemoveRuns
from orchestrator.node.protocol.roles import machine_of
from orchestrator.node.protocol.runs import RESTART
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.run.contact.visit import stop_request
from orchestrator.run.records.runs import Run
from orchestrator.run.state import replacement
from orchestrator.text import count

_CONNECT_SECONDS = 15.0


class Superseded(NotReady):
    """Another command has stopped or restarted the run while this one was launching it."""

    def __init__(self) -> None:
        super().__init__("an `orch down`, or another `orch restart`, came first; nothing was started")


def reach(run: Run, connector: Connector, generation: int = 0) -> Outcomes[Session]:
    """Connect to the members and the spares."""
    names = [*run.members, *run.spares]
    if run.latest.number:
        return _clear(run, connector, generation, names)
    return _reach(run, connector, names, None)


def choose(run: Run, reached: Outcomes[Session], reporter: Reporter, suspects: Collection[str] = ()) -> Fleet:
    """Return the members in rank order, with a spare in the place of each that is out of reach or suspect."""
    members = run.members
    stand_ins = replacement.replacements(members, run.spares, reached.results, suspects, run.roles)
    names = [stand_ins.get(name, name) for name in members]
    if missing := {name: reached.errors[name] for name in members if name in reached.errors and name not in stand_ins}:
        fix = "Add a node with `spare: true` to stand in." if run.latest.number and reached.results else ""
        raise NotReady(f"{count(len(missing), 'node')} of {len(members)} cannot be reached", fix, missing.values())
    tell_of_stand_ins(stand_ins, reached.errors, reporter)
    return Fleet(reached.results[name] for name in names)


def to_stand_by(run: Run, reached: Outcomes[Session], members: Fleet, reporter: Reporter) -> Fleet:
    """Return the spares that join the run's pool, and hang up on the other nodes that are no members."""
    job = run.cluster.job
    others = [name for name in dict.fromkeys([*run.spares, *run.members]) if name not in members.sessions]
    names = [name for name in others if name in reached.results]
    if job.counts_nodes:  # every other node of the inventory is a spare then, and few of them can ever be needed
        machines = list(dict.fromkeys(map(machine_of, names)))[: job.restarts]
        marked = [machine_of(name) for name in names if run.node(name).spare]
        names = [name for name in names if machine_of(name) in (machines or marked[:1])]  # a drain needs no restart
    else:
        for name in others:
            if name in reached.errors and name in run.spares:
                reporter.warn(f"the spare {name} does not stand by: {reached.errors[name].message}")
    for name in reached.results.keys() - {*names, *members.sessions}:
        reached.results[name].close()
    return Fleet(reached.results[name] for name in names)


def tell_of_stand_ins(stand_ins: Mapping[str, str], errors: Mapping[str, NodeError], reporter: Reporter) -> None:
    for name, spare in stand_ins.items():
        reason = f"cannot be reached ({errors[name].message})" if name in errors else "was lost or keeps failing"
        if spare != name:
            reporter.note(f"{spare} takes the place of {name}, which {reason}.")


def _reach(run: Run, connector: Connector, names: list[str], timeout: float | None) -> Outcomes[Session]:
    known = {node.name: node for node in run.cluster.nodes}
    reached = connector.try_connect([known[name] for name in names if name in known], timeout)
    reached.errors |= {name: NodeError(name, "it is not in the inventory") for name in names if name not in known}
    return reached


def _clear(run: Run, connector: Connector, generation: int, names: list[str]) -> Outcomes[Session]:
    """Connect, and end what is left of earlier attempts, also on a node that is back but will not be used again."""
    reached = _reach(run, connector, names, _CONNECT_SECONDS)
    latest = run.latest
    held = Fleet(reached.results.values()).each(
        lambda session: session.ask(stop_request(latest, session.name, generation, RESTART))
    )
    if any(marks.forbids(answer.mark, generation) for answer in held.results.values()):
        raise Superseded
    return Outcomes({name: reached.results[name] for name in held.results}, reached.errors | held.errors)


def forget(run: Run, fleet: Fleet) -> None:
    """Leave no trace on the nodes of a run that never started."""
    fleet.each(lambda session: session.ask(RemoveRuns(session.name, [run.id])))
