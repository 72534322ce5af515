"""A machine on which commands are typed, with its records in memory, and the commands themselves."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from math import inf
from typing import Any

from orchestrator.errors import OrchError
from orchestrator.events import Reporter
from orchestrator.node import ranges
from orchestrator.node.convert import to_json
from orchestrator.node.protocol.commands import Environment
from orchestrator.node.protocol.orders import ListRuns
from orchestrator.node.protocol.recipes import Enrol, Part, Recipe
from orchestrator.node.protocol.runs import ClaimGpus, Manifest, NodeState, Report
from orchestrator.remote.access import Access
from orchestrator.remote.fleet import Fleet
from orchestrator.run.commands import down, requests, restart, up
from orchestrator.run.contact import lookup
from orchestrator.run.contact.visit import Contact
from orchestrator.run.controller.driver import Controller
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records import adoption
from orchestrator.run.records.runs import ControllerRecord, Run
from orchestrator.run.records.status import Status, status
from orchestrator.run.submit import launch
from orchestrator.run.submit.enrolling import Pool
from tests.simulation.ssh import Connector
from tests.simulation.threads import Event
from tests.simulation.world import Machine, Process, Running, sleep

RUN_ID = "00000000"


class Laptop(Machine):
    """A user's machine, which also stands in for the run's `RecordStore`."""

    def __init__(self, cluster: Any, name: str) -> None:
        super().__init__(cluster.world, name)
        self.cluster = cluster
        self.records: dict[RecordPath, Any] = {}
        self.damaged: set[RecordPath] = set()
        self.output: dict[RecordPath, Any] = {}
        self.error = None
        self.lock: ControllerLock | None = None

    def read(self, path: RecordPath, kind: type) -> Any:
        return self.records.get(path)

    def write(self, path: RecordPath, record: object) -> None:
        self.records[path] = record


class RecordPath(str):
    """What the records need of a `Path`. No file has it, so the product finds each record in its store."""

    def __truediv__(self, name: str) -> RecordPath:
        return RecordPath(f"{self}/{name}")

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def parent(self) -> RecordPath:
        return RecordPath(self.rpartition("/")[0])

    def glob(self, pattern: str) -> list[RecordPath]:
        return []


def forget_records(run: Run, folder: RecordPath, listed_by: str) -> None:
    records = Running.process.machine.records
    for path in [path for path in records if path.startswith(f"{folder}/")]:
        del records[path]


class ControllerLock:
    def __init__(self, holder: Process) -> None:
        self._holder = holder
        holder.machine.lock = self
        holder.open_files.append(self)

    def close(self) -> None:
        if self._holder.machine.lock is self:
            self._holder.machine.lock = None


def take_control(run: Run, patience: float) -> ControllerLock | None:
    for _ in range(int(patience * 2)):
        if not Running.process.machine.lock:
            return ControllerLock(Running.process)
        sleep(0.5)
    return None


def living_controller(run: Run) -> ControllerRecord | None:
    laptop = Running.process.machine
    return laptop.records.get(run.path / "controller.json") if laptop.lock else None


class Command(Process, Reporter):
    """A process of `orch`. `result` is its status, or the error that it has shown."""

    def __init__(self, laptop: Laptop, verb: str, work: Callable[[Command], Status | None]) -> None:
        super().__init__(laptop)
        self.verb = verb
        self.cluster = laptop.cluster
        self.began = inf if verb == "restart" else self.world.now  # until its first stop, a `down` comes before it
        self.ended = inf
        self.result: Status | BaseException | None = None
        self.pool: Pool | None = None  # once it has launched
        self.is_following = False
        self.is_offline = False
        self.back_at = -inf  # when it first reached a node again
        self.leave = Event()
        self.cluster.commands.append(self)
        self.world.log(self.name, "types", verb)
        self.thread = self.start_thread(self._run, work)

    def __str__(self) -> str:
        return f"`{self.verb}` on {self.name}"

    def note(self, message: str) -> None:
        self.world.log(self, "says:", message)

    def warn(self, message: str, fix: str = "") -> None:
        self.world.log(self, "warns:", message)

    def _run(self, work: Callable[[Command], Status | None]) -> None:
        try:
            self.result = work(self)
        except (OrchError, KeyboardInterrupt) as error:
            self.result = error
        self.ended = self.world.now
        self.world.log(self, "ends:", self.result)
        self.end()
        self.cluster.promises.on_command_end(self)

    @property
    def caller(self) -> up.Caller:
        return up.Caller(Access(), self, show=None, leave=self.leave)

    @property
    def options(self) -> LaunchOptions:
        return LaunchOptions(probe=self.cluster.scenario.is_probed)


def type_up(command: Command) -> Status:
    return up.up(command.cluster.inventory, command.options, command.caller)


def type_down(command: Command) -> Status:
    with Contact() as contact:
        return down.down(_find_run(command, contact), contact)


def type_down_after_checkpoint(command: Command) -> Status:
    with Contact(reporter=command) as contact:
        return requests.down_after_checkpoint(_find_run(command, contact), contact)


def type_drain(command: Command, node: str, at_once: bool) -> Status:
    with Contact(reporter=command) as contact:
        return requests.drain(_find_run(command, contact), node, contact, at_once=at_once)


def type_restart(command: Command) -> Status:
    with Contact() as contact:
        run = _find_run(command, contact)
    return restart.restart(run, None, command.options, command.caller)


def type_status(command: Command) -> Status:
    with Contact() as contact:
        run = _find_run(command, contact)
        contact.find_restarts(run)
        contact.refresh(run, output=True)
        return status(run)


def _find_run(command: Command, contact: Contact) -> Run:
    """Return the run from this machine's records, or else from the nodes, as `-i INVENTORY` does."""
    inventory = command.cluster.inventory
    if not Run(RUN_ID).created:
        answers = contact.ask_all(inventory.nodes, lambda session: session.ask(ListRuns(session.name)))
        adoption.record_answers(Run(RUN_ID), answers, inventory)
        if Run(RUN_ID).created:
            lookup.ask_further_roles(Run(RUN_ID), contact)
    if not Run(RUN_ID).created:
        raise OrchError("there is no such run")
    return Run(RUN_ID)


def launch_without_plan(launcher: launch.Launcher) -> launch.Launched:
    """Take the place of `launch.launch`, with a pause where that plans and syncs."""
    command = Running.process
    run = launcher.run
    members, spares, _ = launch.connect(launcher)
    members.each(lambda session: session.ask(ClaimGpus((0,), run.id, False))).require("cannot start")
    sleep(command.world.random.choice([0.1, 0.1, 3.0]))
    arming = {session.name: Report(NodeState.ARMING, offset=session.clock_offset) for session in members}
    attempt = run.add_attempt(launcher.attempt, list(arming), arming)

    fleet = Fleet([*members, *spares.fleet])
    rules = replace(run.rules, is_network_proved=launcher.options.probe, has_spares=bool(spares.fleet))
    manifest = Manifest(
        run=run.id,
        created=run.created,
        attempt=attempt.number,
        attempt_created=attempt.created,
        nodes=(),
        job=to_json(run.cluster.job),
        plan=None,
        generation=launcher.generation,
    )
    part = Part(Environment(), plan=None, gpus=(0,))
    enrolments = {
        name: Enrol(
            recipe=Recipe(node=name, rules=rules, part=part, command="train", address=name),
            manifest=manifest,
            pool=ranges.pack(fleet.sessions),
            size=len(members),
            restarts=run.cluster.job.restarts,
            master_ports={"main": 29500},
        )
        for name in fleet.sessions
    }
    command.pool = Pool(enrolments, launcher.options)
    command.cluster.promises.on_launch(command, rules)
    launched = launch.enrol(attempt, command.pool, fleet, launcher.reporter)
    command.is_following = True
    return launched


def hand_over(launcher: launch.Launcher, pool: Pool, lock: ControllerLock, typed: object) -> None:
    """Take the place of `background.hand_over`."""

    def follow(command: Command) -> None:
        run = Run(RUN_ID)
        with Connector() as connector, closing(Controller(run, connector, command, pool)) as controller:
            controller.follow(run.latest)
            controller.stay()

    background = Command(Running.process.machine, "background", follow)
    background.pool = pool
    background.is_following = True
    ControllerLock(background)
