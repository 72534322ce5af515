"""Gives every node of a run's pool its supervisor: at the launch, and again after a reboot."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import QUIET, Reporter
from orchestrator.node.protocol.orders import Order, Poll, Standing, Verb
from orchestrator.node.protocol.recipes import Enrol
from orchestrator.node.protocol.runs import RESTART, Where
from orchestrator.plan.model import Plan
from orchestrator.remote import images
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.run.contact import code
from orchestrator.run.controller.machine import Ownership
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records.runs import Run
from orchestrator.run.submit import nodes
from orchestrator.text import count


@dataclass(frozen=True)
class Pool:
    """A launch's members and spares, each with the request that enrols it. It holds secrets, so it is never stored."""

    enrolments: dict[str, Enrol]  # the members in rank order, and then the spares
    options: LaunchOptions

    @property
    def _first(self) -> Enrol:
        return next(iter(self.enrolments.values()))

    @property
    def generation(self) -> int:
        return self._first.manifest.generation

    @property
    def first_attempt(self) -> int:
        return self._first.manifest.attempt

    @property
    def members(self) -> list[str]:
        return list(self.enrolments)[: self._first.size]

    @property
    def ownership(self) -> Ownership:
        addresses = {name: each.recipe.address for name, each in self.enrolments.items()}
        return Ownership(self.generation, self.first_attempt, addresses)

    @property
    def needs_relay(self) -> bool:
        """True where the supervisors may be unable to reach each other, as nothing has shown that they can."""
        return len(self.enrolments) > 1 and not self._first.recipe.rules.is_network_proved

    def enrol(self, fleet: Fleet, reporter: Reporter) -> dict[str, Standing]:
        """Start the supervisors. If a member's cannot be started, all leave again, and this raises.

        They run `setup` at once, but start no job until a controller has introduced them to each other.
        """
        try:
            answers = fleet.each(lambda session: session.ask(self.enrolments[session.name]), reporter)
        except KeyboardInterrupt:
            self._call_off(fleet)
            raise
        refusals = [error for name, error in answers.errors.items() if name in self.members]
        is_superseded = None in answers.results.values()
        if refusals or is_superseded:
            self._call_off(fleet)
        if is_superseded:
            raise nodes.Superseded
        if refusals:
            raise cannot_start(refusals, len(self.members))
        for name, error in answers.errors.items():
            reporter.warn(f"the spare {name} does not stand by: {error.message}", error.fix)
        return {name: standing for name, standing in answers.results.items() if standing}

    def take_back(self, run: Run, session: Session, missed_attempt: int) -> Standing | None:
        """Start a new supervisor on a node that has lost its own. Returns None where a stop mark forbids that."""
        alone = Fleet([session])
        images.get_ready(alone, run.cluster.job, QUIET)
        if run.cluster.job.sync or run.has_own_folder:  # a reboot may have emptied the workdir
            code.deliver(run, alone, Plan(()), self.options, QUIET)
        enrolment = self.enrolments[session.name]
        recipe = enrolment.recipe
        if recipe.copying:  # and the disk with the checkpoints too
            recipe = replace(recipe, copying=replace(recipe.copying, had=run.last_safe_checkpoint()))
        return session.ask(replace(enrolment, recipe=recipe, missed_attempt=missed_attempt))

    def _call_off(self, fleet: Fleet) -> None:
        """Tell the supervisors that this launch has started to leave again."""
        order = Order(Verb.CALL_OFF, self.generation, cause=RESTART, force=True)  # this cause is not notified
        run = self._first.manifest.run
        timings = self._first.recipe.rules.timings

        def call_off(session: Session) -> None:
            where = Where(run, session.name, self.first_attempt)
            with suppress(NodeError):  # a supervisor that is not told gives up by itself
                session.ask(Poll(where, is_member=False, orders=(order,), wait=timings.parting))

        fleet.each(call_off)


def cannot_start(problems: list[NodeError], size: int) -> NotReady:
    return NotReady(f"{count(len(problems), 'node')} of {size} cannot start; nothing was started", "", problems)
