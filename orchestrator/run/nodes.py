"""The nodes of the next attempt: those of the last, with spares in the ranks of the unfit."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.node.protocol.runs import RESTART, RemoveRun
from orchestrator.node.supervise import marks
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.run import fencing, recovery, stop
from orchestrator.run.records import Attempt, Run
from orchestrator.text import count

_CONNECT_SECONDS = 15.0


class Offline(NotReady):
    """No node answers, so the fault may be this machine's."""


class Superseded(NotReady):
    def __init__(self) -> None:
        super().__init__("an `orch down`, or another `orch restart`, came first; nothing was started")


class Overtaken(Exception):
    """The supervisors have made the next attempt by themselves."""


def reach(run: Run, connector: Connector, generation: int = 0, failed: Attempt | None = None) -> Outcomes[Session]:
    """The members, and the spares where one may be needed. `failed` is for a restart that the user has not typed."""
    members, spares = run.members, run.spares
    if run.latest.number:
        return _clear(run, connector, generation, [*members, *spares], failed)
    if run.cluster.job.nnodes:
        return _reach(run, connector, [*members, *spares], None)
    reached = _reach(run, connector, members, None)
    if reached.errors and spares:
        reached.results |= _reach(run, connector, spares, None).results
    return reached


def choose(run: Run, reached: Outcomes[Session], reporter: Reporter, suspects: Collection[str] = ()) -> Fleet:
    members = run.members
    stand_ins = recovery.replacements(members, run.spares, reached.results, suspects)
    names = [stand_ins.get(name, name) for name in members]
    if missing := {name: reached.errors[name] for name in members if name in reached.errors and name not in stand_ins}:
        kind = NotReady if reached.results else Offline
        fix = "Add a node with `spare: true` to stand in." if run.latest.number and reached.results else ""
        raise kind(f"{count(len(missing), 'node')} of {len(members)} cannot be reached", fix, missing.values())
    tell_of_stand_ins(stand_ins, reached.errors, reporter)
    for name in reached.results.keys() - names:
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


def _clear(
    run: Run, connector: Connector, generation: int, names: list[str], failed: Attempt | None
) -> Outcomes[Session]:
    """Ends what is left of earlier attempts, also on a node that is back but will not be used again."""
    reached, latest = _reach(run, connector, names, _CONNECT_SECONDS), failed or run.latest
    held = Fleet(reached.results.values()).each(
        lambda session: session.ask(stop.request(latest, session.name, generation, RESTART))
    )
    if any(marks.forbids(answer.mark, generation) for answer in held.results.values()):
        raise Superseded
    if failed and fencing.is_overtaken(failed.number, held.results, generation):
        raise Overtaken
    if failed and fencing.may_be_overtaken(failed.states(), held.results):
        problems = [error for name, error in (reached.errors | held.errors).items() if name in failed.names]
        kind = NotReady if held.results else Offline
        raise kind("no node of the last attempt can be asked whether it has restarted by itself", "", problems)
    return Outcomes({name: reached.results[name] for name in held.results}, reached.errors | held.errors)


def forget(run: Run, fleet: Fleet) -> None:
    """Leave no trace on the nodes of a run that never started."""
    fleet.each(lambda session: session.ask(RemoveRun(session.name, run.id)))
