"""A run and its attempts, as they are recorded under `$ORCH_HOME/runs/<id>/`.

Each `...Record` class is the stored format of one JSON file, so its fields cannot be renamed. To store something new,
add such a class, and a method that reads it and one that writes it.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from orchestrator import files
from orchestrator.errors import OrchError, Unreachable
from orchestrator.inventory import roles, workdir
from orchestrator.inventory.model import Cluster, Job, Node
from orchestrator.node.protocol.loss import OnNan
from orchestrator.node.protocol.orders import Standing
from orchestrator.node.protocol.roles import Roles
from orchestrator.node.protocol.rules import Rules, Timings
from orchestrator.node.protocol.runs import FINAL, Code, History, News, Problem, Report, Stacks, Where
from orchestrator.node.protocol.samples import Sample
from orchestrator.node.protocol.series import Series
from orchestrator.node.supervise.logfile import LogFile
from orchestrator.plan.model import Plan
from orchestrator.run.records.store import Chunk, locked, store_of, try_lock
from orchestrator.run.state import attempt_state, pool_state
from orchestrator.run.state.attempt_state import Reports

T = TypeVar("T")
_UNSAVED_BYTES = 1 << 18  # of each node's output that is kept in memory while the disk takes none
_TIME_SCALE = "ORCH_TEST_TIME_SCALE"  # for tests; see docs/internals/testing.md


@dataclass(frozen=True)
class RunRecord:
    """`run.json`: who made the run, and when."""

    name: str = ""
    created: float = 0.0
    source: str = ""  # the inventory
    from_nodes: bool | None = None  # its job is as the nodes told it; the first release did not say
    owner: str = ""  # empty for a run of the first release


@dataclass(frozen=True)
class ClusterRecord:
    """`cluster.json`: the run's nodes and job."""

    nodes: tuple[Node, ...] = ()
    job: Job = field(default_factory=Job)


@dataclass(frozen=True)
class AttemptRecord:
    """`<attempt>/attempt.json`: an attempt's members, in rank order."""

    nodes: tuple[str, ...]
    created: float


@dataclass(frozen=True)
class StatesRecord:
    """`<attempt>/states.json`: each member's last known report."""

    nodes: dict[str, Report]


@dataclass(frozen=True)
class DownRecord:
    """`down.json`: the attempt during which the user last stopped the run."""

    attempt: int


@dataclass(frozen=True)
class QueueRecord:
    """`queue.json`: what a run waits for before it can start."""

    waits_for: str = ""  # in words; empty once it has its GPUs
    gave_up: str = ""  # why it will never start
    seen: float = 0.0  # when the nodes last showed a ticket of it, for a run that waits on another machine
    pid: int = 0  # of the controller that holds its tickets


@dataclass(frozen=True)
class CodeRecord:
    """The part of `code.json` that every command may want."""

    code: Code


@dataclass(frozen=True)
class CheckpointsRecord:
    """`checkpoints.json`: where each node has the run's checkpoints. To find that out may take a container."""

    series: dict[str, Series]


@dataclass(frozen=True)
class ControllerRecord:
    """`controller.json`: the process on this machine that launched the run. It may have ended."""

    mode: str  # attached or background
    pid: int
    first_attempt: int = 0  # of its launch


@dataclass(frozen=True)
class PostsRecord:
    """`posts.json`: what has become of the run's notifications."""

    error: str = ""  # about one that did not arrive, in words
    final_for: int = 0  # the attempt after which the nodes are known to have posted nothing more


class Attempt:
    """The records of one attempt of a run: its plan, and its members' reports and logs."""

    def __init__(self, run: Run, number: int) -> None:
        self.run = run
        self.number = number

    @cached_property
    def path(self) -> Path:
        return self.run.path / str(self.number)

    def read(self, name: str, kind: type[T]) -> T | None:
        """Return the attempt's record `<name>.json`, or None if there is none."""
        return self.run.store.read(self.path / f"{name}.json", kind)

    def write(self, name: str, record: object) -> None:
        self.run.store.write(self.path / f"{name}.json", record)

    @cached_property
    def _record(self) -> AttemptRecord:
        return self.read("attempt", AttemptRecord) or AttemptRecord((), self.run.created)

    @property
    def names(self) -> list[str]:
        """The members' names, in rank order."""
        return list(self._record.nodes)

    @property
    def created(self) -> float:
        return self._record.created

    def names_in(self, role: str) -> list[str]:
        """Return the members of one role, in rank order."""
        return [name for name in self.names if self.run.role_of(name) == role]

    @property
    def trainers(self) -> list[str]:
        """The members of the main role, whose output has the run's progress."""
        return self.names_in(self.run.cluster.job.main_role)

    def plan(self) -> Plan | None:
        return self.read("plan", Plan)

    def refusal(self) -> Problem | None:
        """Return what kept a queued run, or an earlier release's next attempt, from starting."""
        return self.read("refusal", Problem)

    @property
    def is_restarting(self) -> bool:
        """True if an earlier release has recorded that it set out to make another attempt."""
        return self.read("restarting", dict[str, str]) is not None

    def where(self, node: str) -> Where:
        """Return the address by which a request names this attempt on a node."""
        return Where(self.run.id, node, self.number)

    def log(self, node: str) -> LogFile:
        return LogFile(f"{self.path}/nodes/{node}")

    def unsaved_output(self, node: str) -> deque[Chunk]:
        """Return the last of a node's output that this machine's disk did not take."""
        return self.run.store.output.setdefault(self.path / node, deque())

    def save_output(self, node: str, position: int, chunks: list[Chunk]) -> None:
        """Write chunks to a node's log, from `position` on. If the disk fails, the last of them stay in memory."""
        log = self.log(node)
        try:
            if position > len(log):
                raise FileNotFoundError(0, "a part of the log is gone")
            log.write(position, chunks)
            self.unsaved_output(node).clear()
        except OSError as error:
            self.run.store.error = self.run.store.error or error
            self._keep_in_memory(node, chunks)

    def _keep_in_memory(self, node: str, chunks: list[Chunk]) -> None:
        unsaved = self.unsaved_output(node)
        unsaved.extend(chunks)
        sizes = deque(len(data) for _, _, data in unsaved)
        excess = sum(sizes) - _UNSAVED_BYTES
        while sizes and excess > sizes[0]:
            excess -= sizes.popleft()
            unsaved.popleft()

    def history(self, node: str) -> list[Sample]:
        """Return the supervisor's samples of GPUs and network, timed by the node's clock."""
        return (self.read(f"nodes/{node}/history", History) or History([])).samples

    def stacks(self, node: str) -> Stacks:
        """Return the stacks that the node saved when the job hung."""
        return self.read(f"nodes/{node}/stacks", Stacks) or Stacks([])

    def save_files(self, node: str, news: News) -> None:
        """Store the samples and stacks that came with a node's news."""
        if news.history:
            self.write(f"nodes/{node}/history", news.history)
        if news.stacks:
            self.write(f"nodes/{node}/stacks", news.stacks)

    def states(self) -> dict[str, Report]:
        """Return each member's last known report, in rank order."""
        stored = (self.read("states", StatesRecord) or StatesRecord({})).nodes
        return {name: stored.get(name) or Report() for name in self.names}

    def save_states(self, news: Reports) -> None:
        """Merge new reports into the stored ones. Any number of commands may do so at once."""
        with locked(self.path):
            merged = {name: attempt_state.updated(old, news.get(name, old)) for name, old in self.states().items()}
            self.run.store.write(self.path / "states.json", StatesRecord(merged))

    def unsettled(self, *, logs: bool = False) -> list[str]:
        """Return the nodes that have not ended. With `logs`, also those that have output which is not here yet."""
        names = []
        for name, report in self.states().items():
            chunks_on_node = report.entries + 1 if report.gap else report.entries  # a gap's mark is a chunk too
            if report.state not in FINAL or (logs and len(self.log(name)) < chunks_on_node):
                names.append(name)
        return names

    def remove(self) -> None:
        self.run.forget(self.path, "attempt.json")


class Run:
    """The records of one run. Making this object reads nothing, and the run need not exist."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.path = files.home() / f"runs/{id}"
        self.store = store_of(self.path)
        self._inventory: Cluster | None = None  # whose logins count in place of the recorded ones

    def create(self, cluster: Cluster, owner: str, created: float | None = None, from_nodes: bool = False) -> None:
        """Record a new run. `from_nodes` marks one that was started elsewhere, and is known only from its nodes."""
        self.save_cluster(workdir.filled(roles.assigned(cluster, partly=from_nodes), self.id))
        self._record = RunRecord(
            name=cluster.job.name,
            created=created or time.time(),
            source=cluster.source,
            from_nodes=from_nodes,
            owner=owner,
        )
        self.store.write(self.path / "run.json", self._record)

    @cached_property
    def _record(self) -> RunRecord:
        return self.store.read(self.path / "run.json", RunRecord) or RunRecord()

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def title(self) -> str:
        return f"Run {self.id} ({self.name})"

    @property
    def created(self) -> float:
        return self._record.created

    @property
    def owner(self) -> str:
        return self._record.owner

    @property
    def source(self) -> str:
        """The inventory that the run was started from."""
        return self._record.source

    @property
    def from_nodes(self) -> bool:
        """True if the run was started on another machine, so that its job is only what the nodes say it is."""
        if self._record.from_nodes is None:  # the first release did not record it
            return not (self.path / "controller.json").exists()
        return self._record.from_nodes

    @cached_property
    def cluster(self) -> Cluster:
        stored = self.store.read(self.path / "cluster.json", ClusterRecord) or ClusterRecord()
        recorded = Cluster(stored.nodes, stored.job, self.source)
        return _with_logins_of(self._inventory, recorded, self.id) if self._inventory else recorded

    def use_logins_of(self, inventory: Cluster) -> None:
        """Have this command reach the run's nodes as today's inventory says. Their workdirs stay the run's."""
        self._inventory = inventory
        for cached in ("cluster", "roles"):  # they are worked out again when needed, which for most runs is never
            vars(self).pop(cached, None)

    def save_cluster(self, cluster: Cluster) -> None:
        nodes = tuple(replace(node, vars={}) for node in cluster.nodes)  # a playbook's variables may hold passwords
        self.store.write(self.path / "cluster.json", ClusterRecord(nodes, cluster.job))
        self.cluster = cluster
        self.roles = roles.rules_of(cluster)

    def node(self, name: str) -> Node:
        for node in self.cluster.nodes:
            if node.name == name:
                return node
        raise Unreachable(name, "it is not in the inventory")

    @cached_property
    def roles(self) -> Roles:
        return roles.rules_of(self.cluster)

    def role_of(self, node: str) -> str:
        return self.roles.of(node).name

    @property
    def rules(self) -> Rules:
        """The job's time limits, in the form in which supervisors and controllers apply them."""
        job = self.cluster.job
        return Rules(
            peer_timeout=job.peer_timeout,
            hang_timeout=job.hang_timeout,
            stop_grace=job.stop_grace,
            collective_timeout=job.collective_timeout,
            time_limit=job.time_limit,
            roles=self.roles,
            on_nan=OnNan(job.on_nan),
            timings=Timings().scaled(float(os.environ.get(_TIME_SCALE, 1))),
        )

    def standing(self) -> Standing:
        """Return how the run stood when its nodes were last asked. An earlier release recorded none."""
        with suppress(files.Damaged):  # the nodes will tell it again
            return self.store.read(self.path / "standing.json", Standing) or Standing()
        return Standing()

    def save_standing(self, news: Standing) -> None:
        """Record the run's standing, unless a later one is on record. Any number of commands may do so at once."""
        with locked(self.path):
            known = self.standing()
            is_stale = (news.generation, news.attempt) < (known.generation, known.attempt)
            is_settled = news.generation == known.generation and pool_state.is_final(known) and not news.ending
            if news != known and not is_stale and not is_settled:
                self.store.write(self.path / "standing.json", news)

    @property
    def has_own_folder(self) -> bool:
        """True if the run's id is part of its workdir, so that no other run works there."""
        return any(self.id in (node.workdir or "") for node in self.cluster.nodes)

    @property
    def code(self) -> Code | None:
        """The identity of the run's snapshot, or None for a job without `sync`, and for a run of the first release."""
        with suppress(files.Damaged):
            record = self.store.read(self.path / "code.json", CodeRecord)
            return record.code if record and self.cluster.job.sync else None
        return None

    def checkpoint_places(self) -> dict[str, Series]:
        with suppress(files.Damaged):
            record = self.store.read(self.path / "checkpoints.json", CheckpointsRecord)
            return record.series if record else {}
        return {}

    def last_safe_checkpoint(self) -> str:
        """Return the path of the last checkpoint that a node has reported as safe, or nothing."""
        reports = [report for attempt in self.attempts() for report in attempt.states().values()]
        return next((report.checkpoint.path for report in reversed(reports) if report.checkpoint), "")

    def save_checkpoint_places(self, series: dict[str, Series]) -> None:
        if series:
            self.store.write(self.path / "checkpoints.json", CheckpointsRecord(self.checkpoint_places() | series))

    def posts(self) -> PostsRecord:
        with suppress(files.Damaged):  # the nodes will tell it again
            return self.store.read(self.path / "posts.json", PostsRecord) or PostsRecord()
        return PostsRecord()

    def save_posts(self, record: PostsRecord) -> None:
        self.store.write(self.path / "posts.json", record)

    def queue(self) -> QueueRecord | None:
        """Return what the run waits for, or None if it never had to wait."""
        return self.store.read(self.path / "queue.json", QueueRecord)

    def note_queue(self, record: QueueRecord) -> None:
        record = replace(record, pid=os.getpid())
        if record != self.queue():
            self.store.write(self.path / "queue.json", record)

    def attempts(self) -> list[Attempt]:
        """Return the attempts, oldest first. Those that exist only in this process's memory count too."""
        names = filter(str.isdecimal, _names_in(self.path))
        on_disk = {int(name) for name in names if os.path.exists(f"{self.path}/{name}/attempt.json")}
        numbers = (on_disk - _attempts_among(self.store.damaged)) | _attempts_among(self.store.records)
        return [Attempt(self, number) for number in sorted(numbers)]

    @property
    def latest(self) -> Attempt:
        """The newest attempt, or an empty attempt 0 before the first is recorded."""
        attempts = self.attempts()
        return attempts[-1] if attempts else Attempt(self, 0)

    @property
    def members(self) -> list[str]:
        """The nodes of the latest attempt, or those that the first is to have."""
        return self.latest.names or [node.name for node in self.cluster.active]

    @property
    def spares(self) -> list[str]:
        """The nodes that could take a member's place. Unused ones come first, and replaced ones last."""
        used = [name for attempt in self.attempts() for name in attempt.names]
        unused = [node.name for node in self.cluster.spares if node.name not in used]
        members = set(self.members)
        return [name for name in dict.fromkeys([*unused, *used]) if name not in members]

    def add_attempt(self, number: int, names: Sequence[str], reports: Reports, created: float | None = None) -> Attempt:
        """Record an attempt. Its `attempt.json` is written last, since that makes other commands see it."""
        attempt = Attempt(self, number)
        with suppress(OSError):
            for name in names:
                files.make_private_dir(attempt.path / "nodes" / name)
        attempt.write("states", StatesRecord(dict(reports)))
        attempt.write("attempt", AttemptRecord(tuple(names), created or time.time()))
        return attempt

    def mark_down(self, attempt: int) -> None:
        """Record that the user has stopped the run during this attempt."""
        self.store.write(self.path / "down.json", DownRecord(attempt))

    def is_down(self, since: int) -> bool:
        """True if `orch down` was typed during attempt `since` or a later one."""
        record = self.store.read(self.path / "down.json", DownRecord)
        return record is not None and record.attempt >= since

    def overlook_damage(self) -> list[OrchError]:
        """Make this process treat the run's damaged records as missing, and return what is wrong with each."""
        kinds = {"run": RunRecord, "cluster": ClusterRecord, "attempt": AttemptRecord, "states": StatesRecord}
        errors: list[OrchError] = []
        for path in sorted([*self.path.glob("*.json"), *self.path.glob("*/*.json")]):
            try:
                self.store.read(path, kinds.get(path.stem, Any))
            except files.Damaged as error:
                self.store.damaged.add(path)
                self.store.unsaved.add(path)
                errors.append(error)
        return errors

    def forget(self, folder: Path, listed_by: str) -> None:
        """Delete a folder of records. `listed_by` is the file in it whose presence makes commands list it."""
        (folder / listed_by).unlink(missing_ok=True)  # first, so that no command lists half of it
        shutil.rmtree(folder, ignore_errors=True)
        for path in [path for path in self.store.records if folder in path.parents]:
            del self.store.records[path]

    def remove(self) -> None:
        self.forget(self.path, "run.json")

    def take_control(self, patience: float) -> int | None:
        """Lock the run for one controller on this machine. Returns the lock's descriptor, or None if it is taken."""
        lock = os.open(self.path / "controller.lock", os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + patience
        while not try_lock(lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                os.close(lock)
                return None
            time.sleep(0.05)
        return lock

    def introduce(self, controller: ControllerRecord) -> None:
        """Record which process holds the lock that `take_control` gave."""
        self.store.write(self.path / "controller.json", controller)

    def controller(self) -> ControllerRecord | None:
        """Return the run's controller on this machine, or None if none is alive."""
        try:
            with open(self.path / "controller.lock", "rb") as lock:
                if try_lock(lock.fileno(), fcntl.LOCK_SH):
                    return None
        except FileNotFoundError:
            return None
        return self.store.read(self.path / "controller.json", ControllerRecord)


def _with_logins_of(inventory: Cluster, recorded: Cluster, run_id: str) -> Cluster:
    nodes = {node.name: node for node in recorded.nodes}
    today = workdir.filled(roles.assigned(replace(inventory, job=recorded.job), partly=True), run_id)
    for node in today.nodes:
        nodes[node.name] = replace(node, workdir=nodes.get(node.name, node).workdir)
    return replace(recorded, nodes=tuple(nodes.values()))


def way_to(node: Node) -> tuple[Any, ...]:
    """Return what tells one connection from another. Two runs may mean different machines by one name."""
    return node.name, node.host, node.user, node.port, node.connection, node.jump, node.state_dir


def all_runs() -> list[Run]:
    """Return the runs on record, oldest first. A record that cannot be read does not hide the others."""

    def created(run: Run) -> float:
        try:
            return run.created
        except OrchError:
            return 0.0

    found = map(recorded_run, _names_in(files.home() / "runs"))
    return sorted(filter(None, found), key=created)


def recorded_run(id: str) -> Run | None:
    """Return the run that has exactly this id, or None if there is no record of it."""
    if "/" in id or id in (".", ".."):
        return None
    run = Run(id)
    return run if os.path.exists(f"{run.path}/run.json") else None


def _attempts_among(records: Iterable[Path]) -> set[int]:
    folders = [path.parent.name for path in list(records) if path.name == "attempt.json"]
    return {int(name) for name in folders if name.isdecimal()}


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
