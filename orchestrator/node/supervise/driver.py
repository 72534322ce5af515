"""The supervisor's process: it turns what happens on the node into a `Supervisor`'s events, and performs its actions.

It needs neither the controller nor the helper, and its main thread never touches a disk. An error of its own costs a
warning, never the job.
"""

from __future__ import annotations

import json
import signal
import socket
import time
from collections import deque
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Callable

from .. import clock, ranges
from ..convert import dumps, from_json
from ..lifecycle import turns
from ..lifecycle.attempt import Do
from ..lifecycle.coordinator import Send
from ..lifecycle.notifications import Notify
from ..lifecycle.supervisor import (
    Action,
    Arm,
    Check,
    Claims,
    Event,
    Heard,
    Signal,
    Store,
    Stored,
    Supervisor,
    event_for,
)
from ..protocol.checks import ProbeNote
from ..protocol.copying import CopierOrder
from ..protocol.orders import Directory, Order, Standing, Verb
from ..protocol.pool import Fitness, Outcome, Record, StoredState
from ..protocol.recipes import Enrol
from ..protocol.runs import Reason
from ..runtime import processes
from ..threads import in_background, within
from . import claims, local_sockets, service_port
from .attempt_driver import AttemptDriver, SupervisorContext
from .checks.node_check import NodeCheck
from .copier_line import CopierLine
from .guard import Charge, GuardLine
from .job import slots
from .links import Links, Message
from .loop import Loop
from .poster import Poster
from .store import DISK_PATIENCE, RunFiles

_RELAYS = object()  # marks a client that passes messages on to other nodes
_LONGEST_TROUBLE = 200
_PAUSE_AFTER_ERROR = 0.02  # so that an error which repeats does not take a whole core
_LONGEST_WAIT = 1.0
# poll rounds up to milliseconds, which would spread the start. So the last moments before a deadline are slept.
_SLEEP_BELOW = 0.003
_WAKE_EARLY = 0.002


class SupervisorDriver:
    """Runs a `Supervisor` on this node. Only the main thread feeds it; others go through `Loop.call_soon`."""

    def __init__(
        self,
        files: RunFiles,
        request: Enrol,
        listener: socket.socket,
        guard: GuardLine | None,
        copier: CopierLine | None,
        state: StoredState,
        missed_attempt: int,
        missed_outcome: Outcome | None,
    ) -> None:
        self._files = files
        recipe = request.recipe
        self._recipe = recipe
        self._pool = ranges.unpack(request.pool)
        self._planned_members = self._pool[: request.size]
        self._guard = guard
        self._copier = copier
        epoch = time.time() - clock.now()
        self._machine = Supervisor(
            name=recipe.node,
            pool=self._pool,
            rules=recipe.rules,
            state=state,
            now=clock.now(),
            epoch=epoch,
            missed_attempt=missed_attempt,
            missed_outcome=missed_outcome,
        )

        self._loop = Loop()
        self._server = local_sockets.Server(self._loop, listener, self._on_order)
        self._links = Links(self._loop, recipe, listens=len(self._pool) > 1)
        self._links.on_message = self._on_message
        self._links.on_unlinked = self._relay
        self._check = NodeCheck(recipe.node, recipe.rules.timings, self._send_note)
        self._context = SupervisorContext(
            loop=self._loop,
            recipe=recipe,
            manifest=request.manifest,
            files=files,
            copier=copier,
            epoch=epoch,
            feed=self._feed,
        )
        self._attempt: AttemptDriver | None = None
        self._directory = Directory()
        self._events: deque[Event] = deque()
        self._to_store: SimpleQueue[StoredState] = SimpleQueue()
        self._poster = Poster(files, recipe, on_error=self._on_post_failed)
        self._gpus = recipe.part.gpus if recipe.node in state.record.members else ()
        self._trouble = ""  # the last error of the supervisor's own, for a warning
        self._has_unseen_term = False
        self._has_left = False

    def run(self) -> None:
        """Supervise the run until the machine says to leave."""
        processes.adopt_orphans("orch-supervisor", not self._recipe.part.environment.container)
        self._loop.wake_on_signals()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_term)
        if self._copier:
            self._copier.listen(self._loop)
        in_background(self._store_states)
        if self._recipe.node in self._planned_members:
            in_background(self._check.note_memory_in_use, self._recipe.part)

        while not self._has_left:
            for work in (self._fire_timer, self._look_at_job, self._publish, self._wait):
                self._despite_errors(work)
        self._despite_errors(self._leave)

    def _on_term(self, *_: object) -> None:
        self._has_unseen_term = True
        self._loop.wake()

    def _despite_errors(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self._trouble = repr(error)[:_LONGEST_TROUBLE]
            time.sleep(_PAUSE_AFTER_ERROR)

    # The loop.

    def _fire_timer(self) -> None:
        if clock.now() >= self._machine.due:
            self._feed(Signal.TIME)
            self._links.drop_stale()

    def _look_at_job(self) -> None:
        # A shutdown sends TERM to the job too, which may exit with 0. So the machine must hear of the shutdown first.
        if self._has_unseen_term:
            self._has_unseen_term = False
            self._feed(Signal.TERMINATED)
        if self._attempt:
            self._attempt.look()

    def _publish(self) -> None:
        """Tell the guard and the helpers what has changed."""
        attempt = self._machine.attempt
        if self._attempt and attempt:
            self._attempt.publish(attempt.report, self._trouble)
            self._attempt.pass_loss_on(attempt.loss)
        self._tell_guard()
        self._tell_askers()

    def _tell_guard(self) -> None:
        if not self._guard:
            return
        attempt = self._machine.attempt
        charge = Charge()
        gpus = self._gpus
        if self._attempt and attempt:
            charge = self._attempt.guard_charge(attempt)
            if charge.attempt and attempt.outcome:  # processes survive KILL, so their GPUs are not free
                gpus = self._recipe.part.gpus
        self._guard.tell(replace(charge, gpus=gpus))

    def _tell_askers(self) -> None:
        """Send the run's standing to each helper that has asked for it, and was last told another."""
        askers = {client: told for client, told in self._server.clients.items() if isinstance(told, Standing)}
        if not askers:
            return
        standing = self._standing()
        for client, told in askers.items():
            if told != standing and local_sockets.offer(client, dumps(standing)):
                self._server.clients[client] = standing

    def _wait(self) -> None:
        """Wait until the next deadline, and serve the sockets and pipes meanwhile."""
        if self._has_left:
            return
        pause = self._machine.due - clock.now()
        if self._attempt:
            pause = min(pause, self._attempt.tick())
        if 0 < pause < _SLEEP_BELOW:
            time.sleep(pause)
        else:
            self._loop.turn(min(pause - _WAKE_EARLY, _LONGEST_WAIT))

    def _leave(self) -> None:
        """Release the claims, let the guard and the copier go, and finish the writing and posting."""
        self._publish()
        claims.release_all()
        if self._copier:
            ending = self._machine.state.ending
            is_restart = ending and ending.cause and ending.cause.kind is Reason.RESTART
            if not ending and self._machine.standing().may_go_on:  # its node is shutting down
                self._copier.tell(CopierOrder(hand_over=True))
            elif not is_restart:
                self._copier.tell(CopierOrder(finish=True))
            self._copier.close(self._loop)
        if self._guard:
            self._guard.socket.close()
            self._guard = None
        while self._attempt and self._attempt.is_still_writing():
            self._loop.turn(0.01)
            self._publish()
        if self._attempt:
            self._attempt.close()
        self._server.close()  # so that a slow webhook keeps nobody waiting
        self._poster.finish()

    def _standing(self) -> Standing:
        return replace(
            self._machine.standing(),
            port=self._links.port,
            copier_port=self._copier.port if self._copier else 0,
            directory=self._directory.digest,
            trouble=self._trouble,
        )

    # Events.

    def _feed(self, event: Event) -> None:
        """Give the machine an event, and perform its actions. An event that an action raises waits for its turn."""
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            self._despite_errors(partial(self._step, self._events[0]))
            self._events.popleft()

    def _step(self, event: Event) -> None:
        for action in self._machine.step(event, clock.now()):
            self._despite_errors(partial(self._perform, action))

    def _on_order(self, client: socket.socket, message: bytes) -> None:
        """Take an order that a helper has passed on from a controller."""
        order = from_json(Order, json.loads(message))
        if order.generation not in (None, self._machine.state.generation):
            return
        if order.verb is Verb.ASK:
            self._server.clients[client] = Standing()
        elif order.verb is Verb.RELAY and order.line:
            self._links.hear_relayed(order.line.encode())
        elif order.verb is Verb.RELAY:
            self._server.clients[client] = _RELAYS
        elif order.directory:
            self._directory = order.directory
            self._links.places = self._places(order.directory.ports)
        if event := event_for(order):
            self._feed(event)

    def _places(self, ports: ranges.Ranges) -> dict[str, tuple[str, int]]:
        """Return the address of each node of the pool, with its port from `ports`."""
        rows = zip(self._pool, ranges.unpack(self._directory.addresses), ranges.unpack(ports))
        return {name: (address, int(port)) for name, address, port in rows}

    def _on_message(self, node: str, message: Message, is_relayed: bool) -> None:
        """Take a message from another node's supervisor."""
        if isinstance(message, ProbeNote):
            self._check.hear(node, message)
            return
        now = clock.now()
        self._feed(Heard(node, message, is_relayed))
        if self._attempt:
            self._despite_errors(partial(self._attempt.hear_node, node, message, now))

    # Actions.

    def _perform(self, action: Action) -> None:
        if isinstance(action, Send):
            message = action.message
            try:
                if self._attempt:
                    message = self._attempt.with_rank_news(action.node, message)
            finally:
                self._links.send(action.node, message)
        elif isinstance(action, Do):
            assert self._attempt
            self._attempt.perform(action, self._places(self._directory.copier_ports))
        elif isinstance(action, Store):
            self._to_store.put(action.state)
        elif isinstance(action, Arm):
            self._arm(action)
        elif isinstance(action, Check):
            in_background(self._check_node, action)
        elif isinstance(action, Notify):
            self._poster.post(action)
        elif action is Claims.RELEASE_GPUS:
            self._gpus = ()
            claims.release_gpus()
            claims.release_port()
            claims.release_service_port()
        elif action is Claims.LEAVE:
            self._has_left = True

    def _arm(self, action: Arm) -> None:
        """Begin an attempt, with a new driver in place of the last one."""
        record = action.record
        places = self._places(self._directory.copier_ports)
        part = slots.part_for(self._recipe, has_spare=record.members != self._planned_members)
        filling = slots.Slots(
            record=record,
            planned_members=self._planned_members,
            addresses={name: address for name, (address, _) in places.items()},
            checked=self._check.variables(part, record.dropped_rails),
        )
        if self._attempt:
            self._attempt.close()
        if self._peers(record)[0] != self._recipe.node:
            claims.release_port()
        self._gpus = part.gpus
        self._attempt = AttemptDriver(self._context, filling, places, action)

    def _store_states(self) -> None:
        """Write the machine's states to disk, for ever. It runs in a thread of its own."""
        while True:
            state = self._to_store.get()
            if not self._to_store.empty():
                continue  # a later one takes its place
            error = ""
            try:
                within(DISK_PATIENCE, partial(self._files.store, state))
            except OSError as failure:
                error = failure.strerror or str(failure)
            self._loop.call_soon(partial(self._feed, Stored(state, error)))

    def _check_node(self, action: Check) -> None:
        """Check this node for the next attempt, and give the machine the result. It runs in a thread of its own."""
        record = self._machine.state.record
        recipe = self._recipe
        part = slots.part_for(recipe, has_spare=record.members != self._planned_members)
        obstacle = self._obstacle(part.gpus)
        try:
            fitness = self._check.run(part, action.check, action.nodes, obstacle)
        except Exception as error:  # a fault of the check is no reason to give up a node
            self._trouble = repr(error)[:_LONGEST_TROUBLE]
            fitness = Fitness(problem=obstacle)
        port = slots.master_port(recipe, record)
        if recipe.node not in self._peers(record)[1:] and not recipe.is_master_port_fixed:  # it may get rank 0
            port = claims.claim_port([port, *claims.USUAL_PORTS]) or port
        self._loop.call_soon(partial(self._feed, replace(fitness, check=action.check, master_port=port)))

    def _peers(self, record: Record) -> tuple[str, ...]:
        """Return the members of this node's role, in rank order."""
        return self._recipe.rules.roles.peers(self._recipe.node, among=record.members)

    def _obstacle(self, gpus: tuple[int, ...]) -> str:
        """Return what keeps this node from another attempt, whatever the state of its hardware."""
        run = self._files.run
        holders = turns.holders(claims.occupancy(), run, claims.not_yet_held(run, gpus))
        if holders and not self._recipe.shares_gpus:
            return f"has its GPUs held by {', '.join(holders)}"
        if self._copier and self._copier.is_gone:
            return "has lost its copier of checkpoints"
        port = service_port.taken(self._recipe)
        if port:
            return f"has its port {port} held by something else"
        return ""

    def _send_note(self, node: str, note: ProbeNote) -> None:
        self._loop.call_soon(partial(self._links.send, node, note))

    def _relay(self, node: str, line: bytes) -> None:
        """Offer the controllers a message for a node that has never answered directly."""
        for client, role in self._server.clients.items():
            if role is _RELAYS:
                local_sockets.offer(client, dumps([node, line.decode()]))

    def _on_post_failed(self, message: str) -> None:
        self._trouble = message
        self._loop.wake()
