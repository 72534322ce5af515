"""Waits for another run and for GPUs, and takes them. `sharing` decides; this asks the nodes."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hardware.survey import try_gather
from orchestrator.hosts import fold, fold_machines
from orchestrator.node.lifecycle import marks
from orchestrator.node.protocol.runs import ClaimGpus, LeaveLine, Occupancy, StandInLine, Ticket
from orchestrator.plan import shared_gpus
from orchestrator.plan.settings import Member
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.run.contact.visit import Contact
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records.runs import QueueRecord, Run
from orchestrator.run.records.status import Status, status
from orchestrator.run.state import fencing
from orchestrator.run.submit import nodes, sharing
from orchestrator.run.submit.sharing import Shares, Want
from orchestrator.text import count

_PAUSE = 1.0
_PATIENCE = 5.0  # without --queue: others that start at the same moment have taken their GPUs by then
_RECONNECT_EVERY = 20.0


class GoesOnWaiting(Exception):
    """The caller wants to leave, and the run is still in the queue."""


class NeverStarts(nodes.Superseded):
    """The run that this one waited for did not succeed."""


class Wait:
    """A run's wait for its turn. It stands in each node's queue with a ticket, which lasts while it is connected."""

    def __init__(
        self,
        run: Run,
        generation: int,
        options: LaunchOptions,
        connector: Connector,
        reporter: Reporter,
        leave: threading.Event,
        reached: Outcomes[Session],
    ) -> None:
        self._run = run
        self._generation = generation
        self._options = options
        self._connector = connector
        self._reporter = reporter
        self._leave = leave
        self._sessions: dict[str, Session] = {}
        self._errors = dict(reached.errors)
        self._usable: Shares = {}  # the GPUs that the job could open, whether or not they are free
        self._machines: dict[str, object] = {}
        self._is_first = not self._run.latest.number  # it is no restart
        self._since = run.latest.number + 1
        self._after = options.after if self._is_first else None
        self._contact = Contact(connector.access)
        self._said = ""
        self._inspect(reached.results.values())

    def until_served(self) -> tuple[Fleet, Shares]:
        """Wait, and return the run's nodes in rank order with the GPUs that have been claimed on each."""
        options = self._options
        began = time.monotonic()
        reconnected = began
        arrival = self._take_place()
        while True:
            wants = self._wants(arrival)
            other_run = self._unfinished_forerunner()
            waited_on = {} if other_run else self._candidates(wants)
            seen = self._stand(arrival, waited_on)
            as_if_idle = dict.fromkeys(seen, Occupancy({}, []))
            shares = sharing.allot_all(wants, self._run.roles, waited_on, as_if_idle if options.share else seen)
            if shares and self._claim(arrival, shares):
                return self._fleet(shares), shares

            if options.queue or other_run:
                self._tell(other_run or self._obstacles(wants, waited_on, seen))
            elif time.monotonic() - began > _PATIENCE:
                raise self._busy(wants, waited_on, seen)
            if time.monotonic() - reconnected > _RECONNECT_EVERY:
                self._reconnect()
                reconnected = time.monotonic()
            self._pause()

    def _take_place(self) -> int:
        """Return the run's place in the queue. Raises if it could never be served."""
        options = self._options
        has_place_already = self._is_first and options.arrival
        for want in self._wants(arrival=0):
            if not has_place_already and not sharing.candidates(want, self._usable):
                raise self._never(want)
        if not self._is_first:
            return 0  # a restart goes before all
        arrivals = [ticket.arrival for seen in self._stand(0, {}).values() for ticket in seen.tickets]
        options.arrival = options.arrival or fencing.new_generation(arrivals, time.time(), random.random())
        return options.arrival

    def _candidates(self, wants: list[Want]) -> Shares:
        """Return the nodes to wait on, or none if some role could not start even on an idle cluster."""
        found = [sharing.candidates(want, self._usable) for want in wants]
        if not all(found):
            return {}
        return {name: indexes for of_role in found for name, indexes in of_role.items()}

    def _pause(self) -> None:
        """Sleep for a random time, so that runs which collided do not collide again. Raises after `orch down`."""
        pause = _PAUSE if self._options.queue else _PAUSE / 3
        time.sleep(pause * (0.5 + random.random()))
        if self._run.is_down(0 if self._is_first else self._since):
            raise nodes.Superseded

    def reached(self) -> Outcomes[Session]:
        """Return the nodes that answer now, and what is wrong with the others."""
        return Outcomes(dict(self._sessions), dict(self._errors))

    def close(self) -> None:
        self._contact.__exit__()

    def _wants(self, arrival: int) -> list[Want]:
        """Return what each role asks for."""
        run = self._run
        members = run.roles.split(run.members)
        spares = run.roles.split(run.spares)
        return [
            Want(
                run=run.id,
                arrival=arrival,
                members=members[role],
                spares=spares.get(role, ()),
                gpus=job.gpus,
                any_nodes=bool(job.nnodes),
                suspects=self._options.suspects,
                machines=self._machines,
                service_port=self._service_port(members[role][0]),
            )
            for role, job in run.cluster.job.by_role().items()
        ]

    def _service_port(self, node: str) -> int | None:
        """Return the port to wait for on a node. A restart may still have its own, and --share waits for nothing."""
        ready = self._run.roles.of(node).ready
        return ready.port if ready and self._is_first and not self._options.share else None

    def _inspect(self, sessions: Iterable[Session]) -> None:
        """Find out which GPUs the job could open on these nodes."""
        fleet = Fleet(sessions)
        job = self._run.cluster.job
        on_host = replace(job.main, container=None)
        found = try_gather(fleet, on_host, self._reporter)
        self._errors |= found.errors
        for name, facts in found.results.items():
            member = Member(fleet[name].node, replace(job.for_role(fleet[name].node.role), container=None), facts, {})
            self._sessions[name] = fleet[name]
            self._machines[name] = member.machine
            self._usable[name] = shared_gpus.to_choose_from(job, member)
            self._errors.pop(name, None)

    def _reconnect(self) -> None:
        self._contact.__exit__()
        self._contact = Contact(self._connector.access)
        lost = [node for node in self._run.cluster.nodes if node.name in self._errors]
        if lost:
            self._inspect(self._connector.try_connect(lost, _PATIENCE).results.values())

    def _stand(self, arrival: int, waited_on: Shares) -> dict[str, Occupancy]:
        """Renew the run's ticket on every node, and return who is there. A ticket for no GPU only shows the run."""
        run = self._run

        def stand(session: Session) -> Occupancy:
            ticket = Ticket(arrival, run.id, waited_on.get(session.name, ()), run.name, run.owner)
            return session.submit(StandInLine(session.name, ticket)).result(patience=2 * _PATIENCE)

        answers = Fleet(self._sessions.values()).each(stand)
        self._errors |= answers.errors
        for name in answers.errors:
            self._sessions.pop(name).close()
            del self._usable[name]
        if any(marks.forbids(seen.mark, self._generation) for seen in answers.results.values()):
            raise nodes.Superseded
        return answers.results

    def _claim(self, arrival: int, shares: Shares) -> bool:
        """Claim the GPUs and services' ports on every node or on none. Returns whether they are the run's now."""
        claim = ClaimGpus((), self._run.id, self._options.share, self._run.owner, arrival)
        fleet = Fleet(self._sessions[name] for name in shares)
        claims = {name: replace(claim, indexes=shares[name], service_port=self._service_port(name)) for name in shares}
        if failed := fleet.each(lambda session: session.ask(claims[session.name])).errors:
            fleet.each(lambda session: session.ask(claim))
        return not failed

    def _fleet(self, shares: Shares) -> Fleet:
        """Leave the queue, and return the nodes that the run has got."""
        names = list(shares)
        run = self._run
        self._stand(0, {})
        if self._is_first and run.cluster.job.counts_nodes:
            by_role = run.roles.split(node.name for node in run.cluster.nodes if node.name in shares)
            names = [name for role in run.cluster.job.role_names for name in by_role[role]]
        else:
            nodes.tell_of_stand_ins(dict(zip(run.members, names, strict=True)), self._errors, self._reporter)
        others = Fleet(session for name, session in self._sessions.items() if name not in shares)
        others.each(lambda session: session.ask(LeaveLine()))
        if run.queue():
            run.note_queue(QueueRecord())
        return Fleet(self._sessions[name] for name in names)

    def _unfinished_forerunner(self) -> str:
        """Return in words the run that `--after` still waits for, or nothing. Raises if that run has not succeeded."""
        if not self._after:
            return ""
        other = Run(self._after)
        # A controller here keeps its records fresh, but takes an `orch restart` for the end.
        if not (other.controller() and status(other).live):
            self._contact.ask_again(other)
        now: Status = status(other)
        if now.state == "succeeded":
            self._after = None
            return ""
        if now.state in ("failed", "stopped") or not other.created:
            outcome = f"has {now.state}" if other.created else "is no longer on record"
            self._run.note_queue(
                QueueRecord(gave_up=f"It never started: run {other.id}, which it waited for, {outcome}.")
            )
            raise NeverStarts
        return f"run {other.id} to succeed"

    def _tell(self, waits_for: str) -> None:
        if waits_for != self._said:
            self._said = waits_for
            with suppress(OSError):
                self._reporter.note(f"{self._run.title} waits for {waits_for}.")
        self._run.note_queue(QueueRecord(waits_for))
        if self._leave.is_set():
            raise GoesOnWaiting

    def _obstacles(self, wants: list[Want], waited_on: Shares, seen: dict[str, Occupancy]) -> str:
        if not waited_on:
            return f"{fold(self._errors)} to come back" if self._errors else "nodes with enough GPUs"
        blocked = sharing.in_the_way(wants[0], waited_on, seen)
        ports = sharing.ports_in_the_way(wants, waited_on, seen)
        if ports and not blocked:
            machines = fold_machines(ports)
            return f"port {min(ports.values())} on {machines}, which another run's service has"
        holders = dict.fromkeys(run for held, _ in blocked.values() for run in held)
        earlier = dict.fromkeys(run for _, ahead in blocked.values() for run in ahead)
        words = f"GPUs on {fold(blocked or waited_on)}"
        if holders:
            words += f", held by {_named(holders, seen)}"
        if earlier:
            words += f", behind {_named(earlier, seen)}"
        return words

    def _busy(self, wants: list[Want], waited_on: Shares, seen: dict[str, Occupancy]) -> NotReady:
        problems = []
        for name, (held, ahead) in sharing.in_the_way(wants[0], waited_on, seen).items():
            reasons = []
            if held:
                reasons.append(f"its GPUs are held by {_named(held, seen)}")
            if ahead:
                reasons.append(f"{_named(ahead, seen)} came first")
            problems.append(NodeError(name, ", and ".join(reasons)))
        ports = sharing.ports_in_the_way(wants, waited_on, seen)
        if ports and not problems:
            problems = [NodeError(name, f"another run's service has port {port}") for name, port in ports.items()]
            fix = "Wait for it with --queue, or choose another port."
            return NotReady("a service's port is in use; nothing was started", fix, problems)
        fix = "Wait for them with --queue, or pass --share."
        return NotReady("too few GPUs are free; nothing was started", fix, [*problems, *self._errors.values()])

    def _never(self, want: Want) -> NotReady:
        """Return the error for a run that these nodes could not serve even if they were idle."""
        own = {name: indexes for name, indexes in self._usable.items() if name in (*want.members, *want.spares)}
        asker = self._run.role_of(want.members[0]) if self._run.cluster.job.roles else "the job"
        if want.gpus and own and not any(own.values()):
            return NotReady("no node has a GPU that the job can open", "Leave `gpus` out.", list(self._errors.values()))
        fit = sharing.eligible(want, self._usable)
        unfit = {name: indexes for name, indexes in own.items() if name not in fit}
        problems = [NodeError(name, f"the job can open {_listed(indexes)}") for name, indexes in unfit.items()]
        asked = _listed(want.gpus) if isinstance(want.gpus, tuple) else count(want.gpus or 0, "GPU")
        needs = count(len(want.members), "node") + (f" with {asked}" if want.gpus else "")
        fix = "Lower `gpus` or `nnodes`, or choose other nodes." if unfit else ""
        return NotReady(
            f"{asker} needs {needs}, and only {len(fit)} can serve", fix, [*problems, *self._errors.values()]
        )


def _listed(indexes: tuple[int, ...]) -> str:
    return f"GPU {', '.join(map(str, indexes))}" if indexes else "no GPU"


def _named(runs: Iterable[str], seen: dict[str, Occupancy]) -> str:
    owners = {run: owner for here in seen.values() for run, owner in here.owners.items()}
    return ", ".join(f"{run} of {owners[run]}" if run in owners else run for run in runs)
