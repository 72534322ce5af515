"""The ways in which one node could have caused a failure, from that node's evidence alone."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from orchestrator.failures import origins, phrases
from orchestrator.failures.clues import Clue
from orchestrator.failures.launchers import SIGNALS, Death, Sender, as_signal
from orchestrator.failures.model import NodeEvidence
from orchestrator.failures.reader import LogReader
from orchestrator.failures.signatures import BY_KIND, BY_SIGNAL, SIGNATURES
from orchestrator.failures.signatures.findings import BY_SENDER
from orchestrator.failures.signatures.model import Signature
from orchestrator.failures.tracebacks import FRAME
from orchestrator.failures.waiting import KINDS_OF_WAITING
from orchestrator.text import shortened

# Exit codes as Python gives them: a signal is negative.
_SIGABRT = -6
_SIGBUS = -7
_SIGKILL = -9
_SIGPIPE = -13
_ASKED_TO_STOP = (-1, -2, -15)  # HUP, INT and TERM
_NOT_FOUND = 127
_WARNINGS_AND_LIMITS = (-10, -12, -24, -25)  # USR1, USR2, XCPU and XFSZ
_KIND_OF_SIGNAL = {
    _SIGKILL: "killed",
    _SIGPIPE: "broken-pipe",
    **dict.fromkeys(_ASKED_TO_STOP + _WARNINGS_AND_LIMITS, "terminated"),
}
# Any rank at either end of a connection or a collective may report these.
_KINDS_THAT_A_WITNESS_REPORTS = (*KINDS_OF_WAITING, "cannot-connect", "collective-mismatch", "rank-mismatch")
_KINDS_THAT_END_IN_SIGKILL = ("host-out-of-memory", "time-limit", "preempted", "node-lost")
_KINDS_THAT_GARBAGE_BRINGS_ABOUT = (
    *("collective-mismatch", "rank-mismatch", "nan-loss", "file-damaged", "gpu-assert", "gpu-out-of-memory"),
    *("unused-parameters", "checkpoint-missing"),
)
# Raised by a peer's death as readily as by a server that is down.
_CONNECTION_ERROR = re.compile(
    r"Connection(?:Reset|Refused|Aborted)?Error|BrokenPipeError|^EOFError|Connection reset by"
)
_NO_SUCH_PROGRAM = re.compile(r"not found$|(?<!object file): No such file or directory$")
_LIBRARYS_GPU_CALL = re.compile(r"(?:Cuda|HIP) failure")
_TOLD_OF_A_TIME_OUT = re.compile(r"dump signal.* from (?:rank|another)|watchdog (?:got stuck|hang)|^\[F\d")
_STALE_AFTER = 600.0  # seconds; a node that ran on for this long did not die of an unknown exception
_PLACE_IN_TABLE = {signature.patterns: place for place, signature in enumerate(SIGNATURES)}


class Weight(IntEnum):
    """Kinds of evidence, strongest first. A lower number wins."""

    KNOWN_CAUSE = 0  # a known error, or a SIGKILL that orch did not send
    EXCEPTION = 1  # any other Python exception
    SIGNAL = 2  # any other signal
    UNEXPLAINED = 3  # a lost node, or an exit that nothing explains
    UNCONFIRMED = 4  # any of the above, if nothing shows that the process died of it, or it came after orch's TERM
    HINT = 5  # an inference, such as "only this node did not complain"
    CONNECTION = 6  # Python's own ConnectionError and its like
    SYMPTOM = 7  # a time-out, a failure to connect, or RDMA retries
    VICTIM = 8  # "Connection closed by peer" and its like


_WEIGHT_OF_ROLE = {
    "cause": Weight.EXCEPTION,
    "wrapper": Weight.UNEXPLAINED,
    "symptom": Weight.SYMPTOM,
    "stall": Weight.SYMPTOM,
    "victim": Weight.VICTIM,
}


@dataclass
class Candidate:
    """A possible explanation of the failure."""

    weight: Weight
    kind: str
    detail: str  # takes the place of `{line}` in the signature's cause
    evidence: list[str]
    time: float | None = None
    rank: int | None = None
    doubtful: bool = False  # the process probably handled the error
    full_weight: Weight | None = None  # what it weighed before `discount`
    signature: Signature | None = None  # None stands for the most general signature of its kind
    host: str = ""  # set if the error names the host that it came from
    relayed: bool = False  # another rank passed the error on, and printed it
    was_awaited: bool = False  # `rank` is the one that others waited for, and not the one that printed the error
    sender: Sender = ""  # who sent the signal, if one ended the process

    @property
    def only_waited(self) -> bool:
        """True for the error of a rank that waited for another, which is therefore not at fault."""
        return self.weight >= Weight.SYMPTOM and self.kind in _KINDS_THAT_A_WITNESS_REPORTS and not self.was_awaited

    @property
    def wording(self) -> Signature:
        """The signature that gives the cause and the fix."""
        return self.signature or BY_KIND[self.kind]

    @property
    def cause(self) -> str:
        return self.wording.cause.replace("{line}", self.detail)

    @property
    def order(self) -> tuple[int, bool, int, int]:
        """A sort key that puts the strongest candidate first. Of symptoms, the table has the most telling first."""
        full_weight = self.weight if self.full_weight is None else self.full_weight
        place = _PLACE_IN_TABLE[self.wording.patterns] if self.weight == Weight.SYMPTOM else 0
        if self.kind == "terminated":  # the node that saw who sent the signal speaks for all
            place = 1 if self.sender in ("", "launcher") else 0
        return self.weight, self.doubtful, full_weight, place

    def discount(self) -> None:
        """Lower the weight to `UNCONFIRMED`, unless it is already weaker."""
        if self.weight < Weight.UNCONFIRMED:
            self.full_weight = self.weight
            self.weight = Weight.UNCONFIRMED


class Suspect:
    """A node, with its log read and its candidates weighed."""

    def __init__(self, node: NodeEvidence) -> None:
        self.node = node
        self.log = LogReader(node.lines, node.first_rank, node.stderr)
        # The processes that died without being asked to stop.
        self.deaths = [death for death in self.log.launcher.deaths.values() if death.code not in _ASKED_TO_STOP]
        if node.state == "unknown" and self.log.stop_notice and not self.log.stop_notice.late:
            self.deaths = [death for death in self.deaths if death.code != _SIGKILL]  # it did not stop in time
        if self._failed_only_after_it_was_cancelled():
            self.deaths = []
        self._clues = self._clues_that_count()
        self.candidates = [] if node.state == "succeeded" else list(self._candidates())
        for candidate in self.candidates:
            if self.came_after_stop(candidate):
                candidate.discount()
        self.best = min(self.candidates, key=lambda candidate: candidate.order, default=None)

    @property
    def failed_at(self) -> tuple[float, str]:
        """A sort key that puts the earliest failure first: by orch's times, or else by the launcher's."""
        time = self.best.time if self.best else None
        return math.inf if time is None else time, self.log.launcher.timestamp or "~"  # "~" sorts after any digit

    def came_after_stop(self, candidate: Candidate) -> bool:
        """Return True if orch stopped this node, and nothing shows that the error came before that."""
        if self.node.state != "stopped":
            return False
        stopped_at = self.node.stopped_at
        return stopped_at is None or candidate.time is None or candidate.time >= stopped_at

    def has_rank(self, rank: int) -> bool:
        first = self.node.first_rank
        if first is not None and self.node.nproc:
            return first <= rank < first + self.node.nproc
        if rank in self.log.rank_reports.ranks:
            return True
        return any(death.rank == rank for death in self.log.launcher.deaths.values())

    @property
    def ranks_that_timed_out(self) -> set[int]:
        """The ranks whose own wait ran out. torch also tells the late rank of the others' time-out."""
        clues = [clue for clue in self._clues if clue.kind == "collective-timeout" and clue.role == "symptom"]
        return {clue.rank for clue in clues if clue.rank is not None and not _TOLD_OF_A_TIME_OUT.search(clue.line)}

    @property
    def ranks_that_lost_a_peer(self) -> set[int]:
        return {clue.rank for clue in self._clues if clue.kind == "peer-lost" and clue.rank is not None}

    @property
    def only_relays(self) -> bool:
        """True for the log of a batch script that has nothing but srun's word that a task ended with an error."""
        if not self.node.prefers_host_name or not self.deaths or self._clues or self.log.fatal_error:
            return False
        return all(death.line.startswith("srun: ") and death.code > 0 for death in self.deaths)

    def is_named_in(self, line: str) -> bool:
        """Return True if the line has this node's address or host name."""
        names = [self.node.address] if self.node.address else [self.node.name, *self.log.rank_reports.host_names]
        return any(re.search(rf"(?<![\w.-]){re.escape(name)}(?!\.\d|[\w-])", line) for name in names)

    @property
    def _something_died(self) -> bool:
        return bool(self.deaths) or self.node.state == "failed"

    def _failed_only_after_it_was_cancelled(self) -> bool:
        """Return True if the job's errors, and the exit codes that they brought about, all followed a cancellation."""
        if self.node.state != "unknown" or not self._was_cancelled:
            return False
        errors = [clue for clue in self.log.clues if not (clue.outlived or clue.handled or clue.doubtful)]
        if self.log.fatal_error:
            errors.append(self.log.fatal_error)
        # Ranks lose each other as a job is cancelled, and may say so before Slurm does.
        return all(clue.late or clue.role == "victim" for clue in errors) and all(death.late for death in self.deaths)

    def _clues_that_count(self) -> list[Clue]:
        """Return the clues that were not outlived, and are no after-effects of others."""
        found = [clue for clue in self.log.clues if not clue.handled or clue.confirmed or self._something_died]
        # Other ranks may print on after one has died, so the launcher's word overrules `outlived`.
        dead_ranks = {death.rank for death in self.deaths if death.code == 1}
        current = [
            clue
            for clue in found
            if not clue.outlived or (clue.traceback and clue.rank is not None and clue.rank in dead_ranks)
        ]
        if not current and dead_ranks:  # buffered output came after the traceback, and made it look outlived
            exceptions = [clue for clue in found if clue.traceback and clue.rank is None]
            if not self.log.launcher.stopped_workers:
                exceptions = [clue for clue in exceptions if clue.uncaught]
            return exceptions[-1:]

        # A warning counts after all if an error that it explains has followed.
        certain_kinds = {clue.kind for clue in current if not clue.doubtful}
        warnings = [clue for clue in found if clue.signature and certain_kinds.intersection(clue.signature.explains)]
        for clue in warnings:
            clue.doubtful = False
        current = warnings + [clue for clue in current if clue not in warnings]
        return [clue for place, clue in enumerate(current) if not self._is_after_effect(clue, current[:place], current)]

    def _is_after_effect(self, clue: Clue, earlier: list[Clue], current: list[Clue]) -> bool:
        """Return True if the clue follows from something else on this node. Within a log, order can be trusted."""
        if clue.late and self.node.state == "unknown" and not self.deaths:
            return True
        if self._tells_of_the_cancellation(clue):
            return True
        if clue.role == "stall":
            return self._something_died
        if clue.kind == "time-limit":  # more time would only have prolonged a wait
            return any(each.role == "stall" for each in earlier) and not self._something_died

        errors_before = [each for each in earlier if not each.doubtful and each.role != "stall"]
        may_be_garbage = clue.traceback and clue.kind in _KINDS_THAT_GARBAGE_BRINGS_ABOUT
        if clue.rank is not None and (may_be_garbage or (clue.role == "cause" and not clue.precise)):
            # A rank whose collective has timed out goes on with a dead communicator, or with garbage for a result.
            if any(each.kind == "collective-timeout" and each.rank == clue.rank for each in errors_before):
                return True
        if clue.kind == "gpu-error":
            if any(each.signature and clue.kind in each.signature.explains for each in errors_before):
                return True
        if clue.role == "wrapper":
            died_of_signal = any(death.code < 0 for death in self.deaths)
            has_cause = any((each.role == "cause" or each.relayed) and not each.doubtful for each in current)
            return bool(errors_before) or died_of_signal or has_cause
        if clue.kind == "rendezvous-timeout" or (clue.signature and clue.signature.master_unreachable):
            # After a failure, torchrun tries the rendezvous again and finds the master gone.
            return any(each.role != "wrapper" and each.kind != clue.kind for each in errors_before)
        return False

    def _tells_of_the_cancellation(self, clue: Clue) -> bool:
        """Return True for a report of a helper's end. A signal reaches helpers too, and they may say so first."""
        if not self._was_cancelled or self.deaths or not clue.signature:
            return False
        if clue.role == "wrapper" and clue.traceback and clue.traceback.was_caught:
            return True
        # A script that ends of an error leaves steps for Slurm to cancel, so only the whole job's end shows it.
        return self.log.launcher.job_cancelled and (clue.signature.silent_death or clue.kind == "terminated")

    def _candidates(self) -> Iterator[Candidate]:
        for clue in self._clues:
            yield self._from_clue(clue)

        # A log needs no launcher's report: one that ends in an error has failed.
        fatal = self.log.fatal_error
        if self.node.state == "unknown" and not self.deaths and fatal and not fatal.late:
            if all(clue.doubtful for clue in self._clues):
                if not (fatal.short_lived and self._was_cancelled):
                    yield self._from_last_words(fatal)

        for death in self.deaths:
            if not self._is_explained(death):
                yield self._from_death(death)

        if self.node.state == "lost":
            evidence = [f"its last line: {self.log.tail[-1]}"] if self.log.tail else []
            time = -math.inf if self.node.ended is None else self.node.ended
            yield Candidate(Weight.UNEXPLAINED, "node-lost", "", evidence, time=time)
        elif self.node.state == "failed":
            death = self._end_of_command()
            if not self.deaths and not self._is_explained(death):
                yield self._from_death(death)
        else:
            yield from self._hints()

    @property
    def _was_cancelled(self) -> bool:
        """True if a person or Slurm ended the job, which therefore still ran after whatever it had printed."""
        signalled = self.log.launcher.signalled
        return bool(signalled and signalled.sender not in ("", "launcher"))

    def _from_last_words(self, error: Clue) -> Candidate:
        detail = error.line.strip()
        candidate = Candidate(Weight.HINT, "unknown", detail, [error.line], time=error.time, rank=error.rank)
        message = error.line.partition("NCCL WARN ")[2]
        if message and self.log.library_trail.place(message):
            candidate.kind = "collective-error"
            self._place_in_library(candidate, message)
        elif fix := origins.advice(detail):
            candidate.signature = candidate.wording._replace(cause="{line}", fix=fix)
        return candidate

    def _end_of_command(self) -> Death:
        """Return how the node's command ended. A worker's signal says more than its launcher's exit code of 1."""
        reported = self.log.launcher.signalled or self.log.launcher.first_death
        return reported or Death(as_signal(self.node.exit_code or 1), line="", time=self.node.ended)

    def _is_explained(self, death: Death) -> bool:
        """Return True if some clue says why this process died."""
        if death.code == _SIGKILL:
            # A launcher reports a death at once, so one that followed a time-out is not what the ranks waited for.
            time_outs = [clue for clue in self._clues if clue.kind == "collective-timeout" and not clue.doubtful]
            if any(clue.before_any_death for clue in time_outs):
                return True
            return any(clue.kind in _KINDS_THAT_END_IN_SIGKILL for clue in self._clues)
        errors = [clue for clue in self._clues if not clue.doubtful and not self._is_stale(clue)]
        if death.code == _SIGBUS and any(clue.kind == "small-shm" for clue in errors):
            return True
        if death.rank is not None and any(clue.rank == death.rank for clue in errors):
            return True
        if death.code < 0 and death.code != _SIGABRT:
            return False
        # The watchdog aborts every rank that waits, and its lines may number them within a group.
        if death.code == _SIGABRT and not self.log.fatal_error:
            if any(clue.kind == "collective-timeout" for clue in errors):
                return True
        return any(clue.rank is None or death.rank is None for clue in errors)

    def _is_stale(self, clue: Clue) -> bool:
        if clue.signature or self.node.ended is None or clue.time is None:
            return False
        return self.node.ended - clue.time > _STALE_AFTER

    def _from_clue(self, clue: Clue) -> Candidate:
        evidence = [*clue.context, clue.line]
        if clue.led_to:
            evidence.append(f"which led to {clue.led_to}")
        candidate = Candidate(
            weight=_weight_of(clue),
            kind=clue.kind,
            detail=_detail_of(clue),
            evidence=evidence,
            time=clue.time,
            rank=self._rank_of(clue),
            doubtful=clue.doubtful or self._is_stale(clue),
            signature=clue.signature,
            host=clue.host,
            relayed=clue.relayed,
        )
        if clue.role == "wrapper" or clue.kind == "collective-error":
            self._add_earlier_error(candidate, clue)
        if candidate.wording is BY_KIND["collective-error"]:
            self._place_in_library(candidate, clue.library_error)
        elif candidate.wording is BY_KIND["gpu-error"] and _LIBRARYS_GPU_CALL.search(clue.line):
            if self.log.library_trail.place(clue.line):
                self._place_in_library(candidate, clue.line.rpartition("NCCL WARN ")[2].strip())
        elif not clue.signature:
            if fix := origins.advice(clue.line, clue.traceback):
                candidate.signature = candidate.wording._replace(fix=fix)
        if candidate.doubtful or not self._something_died:
            candidate.discount()
        return candidate

    def _place_in_library(self, candidate: Candidate, message: str) -> None:
        """Word a vague error of the collective library by its last message, if any, and by the library's trail."""
        trail = self.log.library_trail
        place = trail.place(message)
        cause = candidate.wording.cause
        if place:
            cause = f"the collective library failed to {place.failed_to}"
        elif message:
            cause = "the collective library failed"
        if message:
            cause += ": {line}"
            candidate.detail = message
            if not any(message in line for line in candidate.evidence):
                candidate.evidence.append(message)
        candidate.signature = candidate.wording._replace(cause=cause, fix=trail.advice(place) or candidate.wording.fix)
        if place and place.is_local and candidate.weight == Weight.SYMPTOM:  # no other node can have caused it
            candidate.weight = Weight.UNEXPLAINED

    def _rank_of(self, clue: Clue) -> int | None:
        """Return the clue's rank. A cause without one gets that of a process that died, or of another exception."""
        if clue.rank is not None or clue.role != "cause":
            return clue.rank
        ranks = [death.rank for death in self.deaths]
        ranks += [each.rank for each in self._clues if each.traceback and not each.doubtful]
        return next((rank for rank in ranks if rank is not None), None)

    def _add_earlier_error(self, candidate: Candidate, clue: Clue) -> None:
        """Add to a vague error the unknown error that came before it, which may then take its place as the cause."""
        errors = (self.log.fatal_error, self.log.first_error)
        error = next((each for each in errors if each and each.number < clue.number), None)
        if not error:
            return
        candidate.evidence.insert(0, error.line)
        if clue.role != "wrapper":
            return
        says_more = candidate.wording.quotes_line and (error is self.log.fatal_error or not clue.traceback)
        if says_more or phrases.FATAL.search(error.line):
            candidate.signature = None
            candidate.kind = "unknown"
            candidate.detail = error.line.strip()

    def _from_death(self, death: Death) -> Candidate:
        rank = death.rank
        if rank is None:
            rank = next((each.rank for each in self.deaths if each.code == death.code and each.rank is not None), None)
        error = self.log.fatal_error or self.log.first_error
        error_lines = [error.line] if error else []
        if death.code < 0:
            return self._from_signal(death, rank, error_lines)
        return self._from_exit_code(death, rank, error_lines)

    def _from_signal(self, death: Death, rank: int | None, error_lines: list[str]) -> Candidate:
        name = SIGNALS.get(-death.code, f"signal {-death.code}")
        kind = _KIND_OF_SIGNAL.get(death.code, "crashed")
        weight = Weight.KNOWN_CAUSE if kind == "killed" and not death.may_be_clean_up else Weight.SIGNAL
        evidence = [death.line or f"the command ended with {name} (exit code {128 - death.code})"]
        if kind == "crashed":
            evidence = error_lines + evidence
        detail = name
        fatal = self.log.fatal_error
        if death.code == _SIGABRT and fatal and not fatal.short_lived:
            detail = f"{name} after: {fatal.line.strip()}"
        signature = BY_SENDER.get(death.sender) or BY_SIGNAL.get(name)
        return Candidate(
            weight, kind, detail, evidence, time=death.time, rank=rank, signature=signature, sender=death.sender
        )

    def _from_exit_code(self, death: Death, rank: int | None, error_lines: list[str]) -> Candidate:
        report = [death.line] if death.line else []
        if self.log.nan and not error_lines:
            evidence = [self.log.nan.line, *report]
            return Candidate(Weight.UNEXPLAINED, "nan-loss", "", evidence, time=death.time, rank=rank)
        if report and not error_lines and (last_words := self.log.last_words(rank)):
            error_lines = [last_words]
        evidence = error_lines + report or list(self.log.tail) or ["it printed nothing"]
        kind = "command-not-found" if death.code == _NOT_FOUND else "unknown"
        detail = f"exited with code {death.code}"
        signature = None
        if fatal := self.log.fatal_error:
            detail += f" after: {shortened(fatal.line.strip(), 130)}"
            if not _NO_SUCH_PROGRAM.search(fatal.line):  # the loader and some launchers end with 127 too
                kind = "unknown"
            if kind == "unknown" and (fix := origins.advice(fatal.line.strip())):
                signature = BY_KIND[kind]._replace(cause="{line}", fix=fix)
        return Candidate(Weight.UNEXPLAINED, kind, detail, evidence, time=death.time, rank=rank, signature=signature)

    def _hints(self) -> Iterator[Candidate]:
        """Yield signs that something died here first, though the TERM came before anyone could say so."""
        node = self.node
        launcher = self.log.launcher
        if node.state == "stopped" and as_signal(node.exit_code or 0) == _SIGKILL:
            # orch's own KILL comes only after the grace period, so an earlier one was someone else's.
            if node.ended is None or node.stopped_at is None or node.ended - node.stopped_at < 1:
                yield self._from_death(Death(_SIGKILL, line=""))
        # Ranks lose each other as a job is cancelled, and may say so before Slurm does.
        clues = [clue for clue in self._clues if not (self._was_cancelled and clue.role == "victim")]
        if self.deaths or any(not clue.doubtful or node.state != "unknown" for clue in clues):
            return

        is_cancelled = node.state == "unknown" and self._was_cancelled
        if is_cancelled and self.log.only_helpers_were_cancelled:
            return
        notice = self.log.stop_notice if node.state == "unknown" else None
        if not is_cancelled and not notice and (sign := self._sign_of_silent_death()):
            yield Candidate(
                weight=Weight.HINT,
                kind="unknown",
                detail="a worker died without a word",
                evidence=[sign.line],
                time=sign.time,
                doubtful=True,
                signature=BY_KIND["unknown"]._replace(silent_death=True),
            )
        elif node.state == "unknown" and (death := launcher.signalled or notice or launcher.first_death):
            candidate = self._from_death(death)
            candidate.weight = Weight.HINT
            yield candidate

    def _sign_of_silent_death(self) -> Death | None:
        """Return the launcher's line that shows that a worker had died, where the launcher reported no death."""
        launcher = self.log.launcher
        if launcher.first_death:
            return None
        if launcher.stopped_workers:
            return launcher.stopped_workers
        if self.node.state == "stopped" and not launcher.stopped_pids:  # it had no workers left to stop
            return launcher.signalled
        return None


def _weight_of(clue: Clue) -> Weight:
    if not clue.signature and _CONNECTION_ERROR.search(clue.line):
        return Weight.CONNECTION
    if clue.precise:
        return Weight.KNOWN_CAUSE
    return _WEIGHT_OF_ROLE.get(clue.role, Weight.EXCEPTION)


def _detail_of(clue: Clue) -> str:
    """Return the clue's message. A bare AssertionError gets the source line that raised it."""
    detail = clue.line.strip()
    if detail == "AssertionError" and len(clue.context) > 1 and not FRAME.match(clue.context[-1]):
        return f"{detail} in `{clue.context[-1].strip()}`"
    return detail
