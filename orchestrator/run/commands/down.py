"""`orch down`: end a run on every node that may hold something of it, now or later. It trusts no record."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.errors import OrchError
from orchestrator.hosts import fold_machines
from orchestrator.node.lifecycle import marks
from orchestrator.node.protocol.orders import Holdings
from orchestrator.node.protocol.runs import DOWN, Cause
from orchestrator.remote.fleet import Outcomes
from orchestrator.remote.session import Session
from orchestrator.run.contact.visit import Contact, stop_request
from orchestrator.run.records import adoption
from orchestrator.run.records.runs import Attempt, Run
from orchestrator.run.records.status import NodeStatus, Status, status
from orchestrator.run.state import fencing

_CONTROLLER_NOTICES = 3.0
_LOOK_AT_COPY_EVERY = 0.5


def everywhere(run: Run, contact: Contact, generation: int, cause: Cause, force: bool = False) -> Outcomes[Holdings]:
    """Stop the run on its members and spares, and record their answers.

    An answer may reveal an attempt on other nodes, so this goes on until no node is left to ask.
    """
    answers: Outcomes[Holdings] = Outcomes()
    with contact.reporter.phase("Stopping"):
        while True:
            asked = answers.results.keys() | answers.errors.keys()
            names = [name for name in (*run.members, *run.spares) if name not in asked]
            if not names:
                return answers
            found = _stop_on(names, run.latest, contact, generation, cause, force)
            answers.results |= found.results
            answers.errors |= found.errors
            is_outranked = any(marks.forbids(answer.mark, generation) for answer in found.results.values())
            has_stopped = cause == DOWN or not is_outranked
            adoption.record_answers(run, answers, stopped=cause if has_stopped else None)


def _stop_on(
    names: Sequence[str], attempt: Attempt, contact: Contact, generation: int, cause: Cause, force: bool
) -> Outcomes[Holdings]:
    def stop(session: Session) -> Holdings:
        return session.ask(stop_request(attempt, session.name, generation, cause, force))

    return contact.each(attempt.run, names, stop)


def _await_controller(run: Run) -> None:
    """Wait for a queued run's controller to end. It notices `down` within a second, and its tickets go with it."""
    if (lock := run.take_control(patience=_CONTROLLER_NOTICES)) is not None:
        os.close(lock)


def down(run: Run, contact: Contact, *, force: bool = False) -> Status:
    """Stop the run. In the result, exactly those nodes are `unknown` where something may be left or may start later."""
    damage = run.overlook_damage()
    if damage and not run.cluster.nodes:
        raise OrchError(damage[0].message, f"`orch down {run.id} -i INV` stops the run without it.")

    run.mark_down(run.latest.number)
    generation = fencing.new_generation((), time.time(), random.random())
    answers = everywhere(run, contact, generation, DOWN, force)
    highest_mark = max((answer.mark for answer in answers.results.values()), default=0)
    if highest_mark > generation:  # some clock was ahead of ours
        generation = highest_mark
        answers = everywhere(run, contact, generation, DOWN, force)
    run.mark_down(run.latest.number)  # the answers may have revealed later attempts
    pool = fencing.undrained([*run.members, *run.spares], run.standing())

    in_doubt = fencing.in_doubt([attempt.states() for attempt in run.attempts()], answers.results)
    if run.controller() and not run.attempts():
        _await_controller(run)
    in_doubt += fencing.unmarked(pool, len(run.members), answers.results, generation)
    if harmless := [name for name in answers.errors if name not in in_doubt]:
        contact.reporter.warn(
            f"{fold_machines(harmless)}: cannot be reached, but nothing of this run runs or can start there"
        )
    if damage and not in_doubt:
        raise OrchError(damage[0].message, "The run was stopped all the same.")
    stopped = _with_doubts(status(run), in_doubt, answers)
    if force or damage or not _has_checkpoints(run):
        return stopped

    from orchestrator.run.contact import checkpoints

    await_last_copy(run, contact)
    return checkpoints.with_checkpoint_as_it_is(run, stopped, contact)


def await_last_copy(run: Run, contact: Contact) -> None:
    """Wait while the nodes of a run that has ended copy its last checkpoint, so that any one may be switched off."""
    if not _has_checkpoints(run):
        return
    from orchestrator.run.contact import checkpoints  # it is slow to import

    with contact.reporter.phase("The job has ended. Copying its last checkpoint, also if you leave with Ctrl-C"):
        while checkpoints.is_being_copied(run, contact):
            time.sleep(_LOOK_AT_COPY_EVERY)


def _has_checkpoints(run: Run) -> bool:
    job = run.cluster.job
    return bool(run.attempts() and (job.checkpoints or job.template))


def _with_doubts(stopped: Status, in_doubt: Sequence[str], answers: Outcomes[Holdings]) -> Status:
    """Return the status with the nodes `in_doubt` as unknown, each with its reason, and no others."""
    nodes = {node.name: replace(node, state="stopped") if node.state == "unknown" else node for node in stopped.nodes}
    for name in in_doubt:
        if name in answers.errors:
            reason = answers.errors[name].message
        else:
            reason = "its state_dir took no stop mark, so a controller could start the run there again"
        nodes[name] = NodeStatus(name, state="unknown", exit_code=None, note=reason)
    return replace(stopped, nodes=tuple(nodes.values()))
