"""Runs probes between the nodes, and waits no longer than the decision needs."""

from __future__ import annotations

import os
import queue
import time
from collections.abc import Callable, Iterable, Sequence

from orchestrator.errors import NodeError
from orchestrator.node.protocol.probes import Dial, Dialled, Listen, Order, StopListening
from orchestrator.node.threads import in_background
from orchestrator.plan import proof
from orchestrator.plan.proof import Leg, ProbeTrial, Proof
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import PendingCall

# Each just past a retransmission of TCP's: 1, 3 and 7 s.
FIRST_LIMIT = 2.5
PATIENT_LIMIT = 7.5
_MOST_RETRIES = 3
_LATE = 2.0  # a round that overruns by this much had a node that stood still
_GRACE_FOR_EQUAL = 0.25
_GRACE_FOR_BETTER = 1.25

Trials = dict[Leg, ProbeTrial]


class Prober:
    """Sends test traffic between the nodes, each of which answers probes from construction until `close`."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._tokens = {session.name: os.urandom(16).hex() for session in fleet}
        self._listening = {s.name: s.submit(Listen(self._tokens[s.name])) for s in fleet}

    def __enter__(self) -> Prober:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for session in self._fleet:
            session.submit(StopListening(self._tokens[session.name]))

    def prove(self, proofs: Sequence[Proof]) -> Trials:
        """Probe until the best network is known. Before all are given up, the failures get more time."""
        trials: Trials = {}
        limit = FIRST_LIMIT
        for attempt in range(1 + _MOST_RETRIES):
            began = time.monotonic()
            trials = {leg: trial for leg, trial in trials.items() if trial.ok}
            self._round([each.legs for each in proofs], limit, trials, _Referee(proofs, trials).seconds_left)
            if proof.winner(proofs, trials) or (attempt and time.monotonic() - began < limit + _LATE):
                break
            limit = PATIENT_LIMIT
        return trials

    def try_all(self, lanes: Iterable[Sequence[Leg]]) -> Trials:
        """Try every leg, with a second chance for those that fail. Give each network a lane of its own."""
        trials: Trials = {}
        lanes = list(lanes)
        for limit in (FIRST_LIMIT, PATIENT_LIMIT):
            trials = {leg: trial for leg, trial in trials.items() if trial.ok}
            self._round(lanes, limit, trials, lambda: None)
        return trials

    def _ports(self) -> dict[str, int]:
        outcomes: Outcomes[int] = Outcomes()
        for name, call in self._listening.items():
            try:
                outcomes.results[name] = call.result()
            except NodeError as error:
                outcomes.errors[name] = error
        return outcomes.require("cannot listen for probes")

    def _round(
        self, lanes: Sequence[Sequence[Leg]], limit: float, trials: Trials, seconds_left: Callable[[], float | None]
    ) -> None:
        ports = self._ports()
        numbers: dict[Leg, int] = {}
        orders: dict[str, dict[int, list[Order]]] = {}
        for lane, legs in enumerate(lanes):
            for leg in legs:
                if leg not in trials and leg not in numbers:
                    numbers[leg] = len(numbers)
                    order = numbers[leg], leg.address, ports[leg.target], self._tokens[leg.target]
                    orders.setdefault(leg.source, {}).setdefault(lane, []).append(order)
        dialing = _Round(list(numbers), trials)
        try:
            for name, own in orders.items():
                dialing.start(self._fleet, name, list(own.values()), limit)
            while dialing.calls and (left := seconds_left()) != 0:
                if not dialing.listen(left):  # a better network is still silent: hear how far its probes got
                    dialing.cancel()
                    dialing.finish()
        finally:
            dialing.cancel()
        Outcomes(dict.fromkeys(ports.keys() - dialing.errors.keys()), dialing.errors).require("failed while probing")


class _Referee:
    """Decides when to stop probing. Once a network is proved, one that ranks higher gets a short while more."""

    def __init__(self, proofs: Sequence[Proof], trials: Trials) -> None:
        self._proofs = proofs
        self._trials = trials
        self._began = time.monotonic()
        self._first_proof: float | None = None

    def seconds_left(self) -> float | None:
        """Return how long to wait on: None while nothing is proved, and 0 when nothing better can come."""
        best = proof.winner(self._proofs, self._trials)
        if best is None:
            return None
        rivals = proof.rivals(self._proofs, best, self._trials)
        if not rivals:
            return 0
        self._first_proof = self._first_proof or time.monotonic()
        equal = all(rival.candidate.standing == best.candidate.standing for rival in rivals)
        grace = max(_GRACE_FOR_EQUAL if equal else _GRACE_FOR_BETTER, self._first_proof - self._began)
        return max(0.001, self._first_proof + grace - time.monotonic())


class _Round:
    """The nodes' calls in one round, and their results as they come."""

    def __init__(self, legs: list[Leg], trials: Trials) -> None:
        self.calls: dict[str, PendingCall[Dialled]] = {}
        self.errors: dict[str, NodeError] = {}
        self._legs = legs
        self._trials = trials
        self._inbox: queue.SimpleQueue[tuple[str | None, Dialled]] = queue.SimpleQueue()

    def start(self, fleet: Fleet, name: str, lanes: list[list[Order]], limit: float) -> None:
        call = fleet[name].submit(Dial(lanes, limit), on_event=lambda results, _: self._inbox.put((None, results)))
        self.calls[name] = call
        in_background(self._await, name, call)

    def _await(self, name: str, call: PendingCall[Dialled]) -> None:
        try:
            self._inbox.put((name, call.result()))
        except NodeError as error:
            self.errors[name] = error
            self._inbox.put((name, []))

    def listen(self, seconds: float | None) -> bool:
        """Take in all that has come, waiting so long for the first."""
        try:
            messages = [self._inbox.get(timeout=seconds)]
        except queue.Empty:
            return False
        while not self._inbox.empty():
            messages.append(self._inbox.get())
        for ended, results in messages:
            self._trials.update(
                {self._legs[number]: ProbeTrial(outcome, source) for number, outcome, source in results}
            )
            self.calls.pop(ended or "", None)
        return True

    def cancel(self) -> None:
        for call in self.calls.values():
            if not call.done():
                call.cancel()

    def finish(self) -> None:
        while self.calls:
            self.listen(None)
