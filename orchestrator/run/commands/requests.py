"""`orch drain` and `orch down --after-checkpoint`: leave a request with the nodes, and wait until they carry it out.

The nodes store the request and decide when its moment has come, so leaving the wait changes nothing.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing

from orchestrator.errors import InputError, NotReady, OrchError
from orchestrator.hosts import fold_machines
from orchestrator.node.protocol.orders import Order, Poll, Polled, Standing, Verb
from orchestrator.node.protocol.pool import UserRequest
from orchestrator.node.protocol.roles import machine_of
from orchestrator.remote.session import Session
from orchestrator.run.commands import down
from orchestrator.run.contact.visit import Contact
from orchestrator.run.controller.driver import Controller
from orchestrator.run.controller.machine import ControllerMachine
from orchestrator.run.records.runs import Attempt, Run
from orchestrator.run.records.status import Status, status
from orchestrator.run.state import attempt_state, pool_state
from orchestrator.text import suggestion

_OUTLIVES = "The nodes do that by themselves, also if you leave with Ctrl-C."
_SPARES_PATIENCE = 5.0  # a coordinator that has only just begun has not heard its spares yet
_RELEASE_PATIENCE = 10.0


def down_after_checkpoint(run: Run, contact: Contact) -> Status:
    """Stop the run once its next checkpoint is complete and copied. One that is not under way is stopped at once."""
    contact.ask_again(run)
    if not run.standing().is_live:
        return down.down(run, contact)
    _require_checkpoints(run, instead="`orch down` stops it now.")
    _submit(run, contact, node="", at_once=False)
    contact.reporter.note(f"Run {run.id} stops once its next checkpoint is complete and copied. {_OUTLIVES}")
    with contact.reporter.phase("Waiting for"):
        for machine in _follow(run, contact):
            contact.reporter.progress(_awaited(machine, node="", at_once=False))
    return down.down(run, contact)


def drain(run: Run, node: str, contact: Contact, *, at_once: bool = False) -> Status:
    """Have a spare take a node's place. Returns once the job runs without the node, or the run has ended."""
    contact.ask_again(run)
    _require_node_in_pool(run, node)
    # A machine is a node for each of its roles, and leaves them all in one restart.
    members = [name for name in run.members if machine_of(name) == node]
    spares = [name for name in run.spares if machine_of(name) == node]
    if members:
        _require_spares(run, members, contact)
    if members and not at_once:
        _require_checkpoints(run, instead=f"`orch drain {node} --now` does not wait for one.")
    last_with_node = run.latest
    for name in spares:
        _submit(run, contact, name, at_once)
    if not members:
        contact.reporter.note(f"{node} runs no part of run {run.id}, and no longer stands by for it.")
        return status(run)

    requests = [_submit(run, contact, name, at_once) for name in members]
    when = "now" if requests[0].at_once else "at the next checkpoint"
    contact.reporter.note(f"A spare takes the place of {node} {when}. {_OUTLIVES}")
    with contact.reporter.phase("Waiting for"):
        for machine in _follow(run, contact):
            for request in requests:
                _raise_if_refused(request, machine.standing)
            left = [request for request in requests if not _runs_without(machine, request.node)]
            if not left:
                break
            contact.reporter.progress(_awaited(machine, left[0].node, left[0].at_once))
    return _confirm_drained(last_with_node, members, contact)


def _require_checkpoints(run: Run, instead: str) -> None:
    """Raise if no checkpoint of the run will ever be seen, so that waiting for one would never end."""
    from orchestrator.templates import prepare

    if not prepare.has_checkpoints(run.cluster.job):
        raise InputError(f"run {run.id} has no checkpoints to wait for: its job does not say where they are", instead)
    if any(not series.folder for series in run.checkpoint_places().values()):
        raise InputError(f"the checkpoints of run {run.id} cannot be seen from outside its container", instead)


def _require_node_in_pool(run: Run, node: str) -> None:
    names = [machine_of(name) for name in (*run.members, *run.spares)]
    if node not in names:
        raise InputError(f'run {run.id} has no node "{node}"', suggestion(node, names) or "`orch status` names them.")
    if not run.standing().is_live:
        raise NotReady(f"run {run.id} is not under way, so there is nothing to drain", "See `orch status`.")


def _require_spares(run: Run, members: list[str], contact: Contact) -> None:
    """Raise unless a spare that no other drain is waiting for stands by for each of a machine's roles."""
    node = machine_of(members[0])
    deadline = time.monotonic() + _SPARES_PATIENCE
    while True:
        standing = run.standing()
        others = [each.node for each in standing.pending if each.node not in ("", *members)]
        elsewhere = [name for name in standing.spares if machine_of(name) != node]
        if run.roles.stand_ins([*others, *members], elsewhere, run.members).keys() >= set(members):
            return
        may_yet_be_heard = set(run.spares) - {*standing.spares, *standing.drained}
        if not may_yet_be_heard or time.monotonic() > deadline:
            break
        time.sleep(0.5)
        contact.ask_again(run)
    raise NotReady(
        f"no spare stands by to take the place of {node}; the run goes on as it is",
        "To free the node all the same, stop the run: `orch down --after-checkpoint`.",
    )


def _submit(run: Run, contact: Contact, node: str, at_once: bool) -> UserRequest:
    """Give the request to every node within reach. One that was made before is not made anew, unless to hurry it."""
    standing = run.standing()
    earlier = [each for each in standing.pending if each.node == node and (each.at_once or not at_once)]
    highest = max((each.number for each in (*standing.pending, *standing.refused_drains)), default=0)
    number = max(highest + 1, int(time.time() * 1000))
    request = earlier[0] if earlier else UserRequest(number, node, at_once)
    order = Order(Verb.REQUEST, standing.generation, request=request)
    latest = run.latest

    def tell(session: Session) -> Polled:
        return session.ask(Poll(latest.where(session.name), is_member=False, orders=(order,)))

    answers = contact.each(run, [*run.members, *run.spares], tell)
    told = [answer.standing for answer in answers.results.values()]
    if not any(pool_state.is_going_on(each) and each.generation == standing.generation for each in told):
        raise NotReady(f"no node of run {run.id} has taken the request", "See `orch status`.", answers.errors.values())
    contact.ask_again(run)
    return request


def _follow(run: Run, contact: Contact) -> Iterator[ControllerMachine]:
    """Yield what is known of the run, again and again, until it has ended."""
    generation = run.standing().generation
    with closing(Controller(run, contact.connector, contact.reporter)) as controller:
        controller.follow(run.latest, contact.sessions(run, run.members))
        controller.skip_old_notices()
        for _ in controller.steps():
            if controller.machine.standing.generation != generation:
                break
            yield controller.machine
    contact.ask_again(run)
    if run.standing().generation != generation or run.standing().is_restart_typed:
        raise OrchError(f"`orch restart` has launched run {run.id} anew, without the request", "Ask again.")


def _awaited(machine: ControllerMachine, node: str, at_once: bool) -> str:
    """Return what the request waits for now, in words that follow "Waiting for"."""
    reports = machine.view.reports
    if node and node not in reports:
        return "the checkpoint to reach the spare, and the job to start"
    if attempt_state.first_cause(reports):
        return "the job to save and end" if attempt_state.is_active(reports) else "the nodes to agree on what follows"
    if silent := sorted({name for report in reports.values() for name in report.silent if name in reports}):
        return f"{fold_machines(silent)} to answer again, or to be given up"
    if node and not machine.standing.spares:
        return "a spare: none stands by any more"
    if at_once or not attempt_state.has_started(reports):
        return "the job to run on every node"
    for report in reports.values():
        if report.checkpoint:
            return f"a checkpoint after {report.checkpoint.path}"
    return "the next checkpoint"


def _raise_if_refused(request: UserRequest, standing: Standing) -> None:
    for each in standing.refused_drains:
        if each.node == request.node and each.number >= request.number:
            node = machine_of(each.node)
            raise NotReady(f"{node} could not be drained: {each.refusal}", "The run goes on where it was.")


def _runs_without(machine: ControllerMachine, node: str) -> bool:
    """True once the job has started on other nodes, which by then have their files of the checkpoint."""
    reports = machine.view.reports
    return node not in reports and all(report.started for report in reports.values())


def _confirm_drained(last_with_node: Attempt, members: list[str], contact: Contact) -> Status:
    """Return the run's status once the node has let go of it. Raises if the run has failed, or the node is silent."""
    run = last_with_node.run
    node = machine_of(members[0])

    def await_release(session: Session) -> Polled:
        return session.ask(Poll(last_with_node.where(session.name), is_member=False, wait=_RELEASE_PATIENCE))

    errors = list(contact.each(run, members, await_release).errors.values())
    contact.refresh(run)
    now = status(run)
    if not now.live:
        down.await_last_copy(run, contact)
    if now.state in ("failed", "unknown"):
        raise OrchError(f"run {run.id} has not gone on without {node}: it is {now.state}", f"See `orch why {run.id}`.")
    if errors:
        contact.reporter.warn(f"{node} has left the run, but cannot be reached: {errors[0].message}")
    else:
        contact.reporter.note(f"{node} is drained: run {run.id} has let go of its GPUs.")
    return now
