"""What launchers and shells say about the processes that they ran."""

import re
from dataclasses import dataclass
from typing import Literal

# Who sent the signal that ended a process, where the log shows it.
Sender = Literal["slurm", "slurm-requeue", "scheduler", "ray", "terminal", "launcher", ""]

# By Linux's numbers, which the nodes use whatever the controller runs.
SIGNALS = {
    1: "SIGHUP",
    2: "SIGINT",
    3: "SIGQUIT",
    4: "SIGILL",
    6: "SIGABRT",
    7: "SIGBUS",
    8: "SIGFPE",
    9: "SIGKILL",
    10: "SIGUSR1",
    11: "SIGSEGV",
    12: "SIGUSR2",
    13: "SIGPIPE",
    15: "SIGTERM",
    24: "SIGXCPU",
    25: "SIGXFSZ",
}
_SIGHUP = 1
_SIGINT = 2
_SIGKILL = 9
_SIGTERM = 15
# As a shell reports them.
_IN_WORDS = {
    "Illegal instruction": 4,
    "Aborted": 6,
    "Bus error": 7,
    "Floating point exception": 8,
    "Killed": 9,
    "User defined signal 1": 10,
    "Segmentation fault": 11,
    "User defined signal 2": 12,
    "CPU time limit exceeded": 24,
    "File size limit exceeded": 25,
}
_NUMBERS = {name: number for number, name in SIGNALS.items()} | _IN_WORDS
_WORDS = "|".join(_IN_WORDS)
# Each gives an exit `code`, a `signal` number or a signal's `name`, and may give a `rank`, `local` rank or `pid`.
_DEATHS = [
    re.compile(pattern)
    for pattern in (
        r"failed \(exitcode: (?P<code>-?\d{1,3})\) local_rank: (?P<local>\d{1,5}) \(pid: (?P<pid>\d+)\)",
        r"exits with return code = (?P<code>-?\d{1,3})",
        r"process rank (?P<rank>\d{1,7}) with PID \d+ on node \S+ exited on signal (?P<signal>\d{1,2})",
        r"process (?P<local>\d{1,5}) terminated with (?:signal (?P<name>SIG\w+)|exit code (?P<code>\d{1,3}))",
        r"died with <Signals\.(?P<name>SIG\w+)",
        r"\[rank: (?P<rank>\d{1,7})\] Child process with PID \d+ terminated with code (?P<code>-?\d{1,3})",  # Lightning
        r"[Rr]ank (?P<rank>\d{1,7}) (?:died from signal (?P<signal>\d{1,2})|(?:exited|crashed) with (?:exit )?code "
        r"(?P<code>-?\d{1,3}))",
        r"pid \d+ died, exit code: (?P<code>-(?!15)\d{1,2})",  # vLLM, which also says so of workers that it stopped
        r"(?:KILLED BY SIGNAL:|Caught signal) (?P<signal>\d{1,2}) \(",  # MPICH, UCX
        r"TERMINATED WITH THE EXIT STRING: .{0,40}\(signal (?P<signal>\d{1,2})\)",  # MPICH
        r"\*\*\* (?P<name>SIG(?:SEGV|BUS|ILL|FPE|ABRT)) received",  # Ray
        r"^(?:[\w.-]+ )?exited with code (?P<code>\d{1,3})$",  # compose
        # pdsh, kubectl and `ray job`
        r"(?:ssh exited|^command terminated|entrypoint command failed) with exit code (?P<code>\d{1,3})",
        r"Main process exited, code=(?:exited, status=(?P<code>\d{1,3})|\w+, status=(?P<signal>\d{1,2}))/",  # systemd
        rf"^srun: error: \S+ tasks? [\d,-]+: (?:(?P<name>{_WORDS}|Terminated)|Exited with exit code "
        rf"(?P<code>\d{{1,3}}))",
        rf"(?:^|line \d+: +\d+ |Fatal Python error: )(?P<name>{_WORDS})(?:$| +\(core dumped\)|  )",
        r"killed by signal: (?P<name>Killed|Segmentation fault|Aborted)",  # a data loader's worker
        r"^(?:State: FAILED \(|Exited with )exit code (?P<code>\d{1,2})[).]$",  # the closing reports of seff and LSF
    )
]
_SUMMARY_TITLE = re.compile(r"\S+ FAILED")
_SUMMARY_RANK = re.compile(r"^ +rank +: (\d{1,7}) \(local_rank: \d+\)")
_SUMMARY_CODE = re.compile(r"^ +exitcode +: (-?\d{1,3}) \(pid: (\d+)\)")
_SIGNALLED = re.compile(r"Received (?:Signals\.)?(\d{1,2}|SIG\w+) death signal|SignalException: .* got signal: (\d+)")
# A time limit, a preemption and a node's failure give another reason, and have signatures.
_CANCELLED = re.compile(
    r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT \S+ "
    r"(?:DUE (?i:to) (?:SIGNAL [\w ]+|JOB REQUEUE|TASK FAILURE) )?\*\*\*"
    r"|s(?:run|alloc): (?:Force Terminated [Jj]ob|forcing job termination|Job allocation \d+ has been revoked)"
)
# LSF and PBS, whatever their reason. Their limits on time and memory have signatures.
_ENDED_BY_A_SCHEDULER = re.compile(r"TERM_(?!RUNLIMIT|MEMLIMIT)[A-Z_]+: job killed|PBS: job killed: (?!walltime|v?mem)")
_INTERRUPTED = re.compile(r"[Ss]ending Ctrl-C to|stopping.{0,8}press Ctrl\+C again")
_SRUN_STOPS_THE_REST = re.compile(r"srun: (?:.{0,40}Terminating (?:StepId|job step)|First task exited)")
_CLOSING = re.compile(r"Sending process (\d+) closing signal|Killing subprocess (\d+)")
_FORCED = re.compile(r"Unable to shutdown process (\d+) via")
# mpirun and SGLang name the rank in one line, and its exit code in the next.
_DEAD_RANK = re.compile(
    r"^ +Process name: \[\S+[,@](\d{1,7})\]|Rank (\d{1,7}) scheduler is dead"
    r"|rank (\d{1,7}) with PID .* exited on$"
)
_ITS_CODE = re.compile(r"Exit code: +(?P<code>-?\d{1,3})$|^signal (?P<signal>\d{1,2}) \(.*")
# A script goes on after its shell's report, and a scheduler may append the next job to the same file.
_MORE_MAY_FOLLOW = re.compile(r"line \d+: +\d+ |^State: FAILED|^Exited with")
# SGLang ends itself with KILL, as Slurm ends a job.
_KILLS_ITSELF = re.compile(
    r"Received sigquit from a child|SIGQUIT received|, in _wait_and_warmup$|srun: Job step aborted"
)
_CLEANS_UP_WITH_KILL = re.compile(r"KILLED BY SIGNAL|exited with code 137$")  # MPICH, compose
_TIMESTAMP = re.compile(r"\b[EW](\d{4} \d\d:\d\d:\d\d\.\d+) ")
_MOST_PROCESSES = 256


@dataclass
class Death:
    """The end of a process, as a launcher or a shell reported it."""

    code: int  # a signal is negative
    line: str
    time: float | None = None
    rank: int | None = None
    may_be_clean_up: bool = False  # a KILL may have come from its own launcher
    sender: Sender = ""
    late: bool = False  # it was reported after the launcher had been told to stop, or had reported a death


def signal_from_outside(signal: str, line: str, time: float | None, sender: Sender = "") -> Death:
    """Return the death by a signal, which is given by name or number. HUP and INT come from a terminal."""
    number = int(signal) if signal.isdigit() else _NUMBERS.get(signal, _SIGTERM)
    if number in (_SIGHUP, _SIGINT):
        sender = "terminal"
    return Death(-number, line, time, sender=sender)


def as_signal(code: int) -> int:
    """Turn a shell's exit code for a signal, such as 137, into Python's, such as -9. Other codes stay."""
    return 128 - code if code - 128 in SIGNALS else code


class LauncherLog:
    """What the launchers in one log have reported about their latest attempt."""

    def __init__(self, first_rank: int | None) -> None:
        self.deaths: dict[str, Death] = {}  # by pid, or by exit code where no pid is given
        self.signalled: Death | None = None  # the launcher itself was told to stop
        self.job_cancelled = False  # Slurm ended the whole job, and not just one of its steps
        self.stopped_workers: Death | None = None  # it stopped workers unasked, which it does when one has died
        self.stopped_pids: set[str] = set()
        self.timestamp = ""  # torchrun's, at the first death
        self.in_summary = False  # the log is within torchrun's closing table of failures
        self.summary_rank: int | None = None  # the rank that the table has come to
        self.may_restart = False  # a death or a requeue was reported, and no training has followed
        self.gave_up = False  # torchrun has given its final report
        self._first_rank = first_rank
        self._forced_pids: set[str] = set()  # torchrun killed these, since they ignored its TERM
        self._dead_rank: int | None = None  # its exit code follows on a later line
        self._kills_itself = False
        self._srun_stops_the_rest = False  # it cancels its own step once a task has failed

    @property
    def first_death(self) -> Death | None:
        return next(iter(self.deaths.values()), None)

    def restarted(self) -> None:
        """Forget the deaths so far, because the launcher has started its workers again."""
        self.deaths.clear()
        self.stopped_pids.clear()
        self.stopped_workers = None
        self.timestamp = ""
        if self.signalled and self.signalled.sender == "slurm-requeue":
            self.signalled = None
            self.job_cancelled = False
            self._kills_itself = False
        self.may_restart = False
        self.gave_up = False

    def read(self, time: float | None, text: str, rank: int | None) -> bool:
        """Take in one line, and return whether a launcher wrote it. `rank` is the one that its prefix gives."""
        if self.in_summary and self._read_summary(time, text):
            return True
        if _KILLS_ITSELF.search(text):
            self._kills_itself = True
        if "ChildFailedError" in text:
            self.gave_up = True
        if self._read_stop(time, text):
            return True
        if text.strip() in ("Failures:", "Root Cause (first observed failure):"):
            self.in_summary = True
            self.gave_up = True
            return True
        return self._read_death(time, text, rank) or bool(self.deaths and _SUMMARY_TITLE.fullmatch(text))

    def _read_stop(self, time: float | None, text: str) -> bool:
        """Read a line which says that the launcher was told to stop, or that it stops a worker."""
        if found := _SIGNALLED.search(text):
            self._note_signal(signal_from_outside(found[1] or found[2], text, time))
        elif _CANCELLED.search(text):
            self.job_cancelled |= "*** JOB " in text
            self._note_signal(Death(-_SIGTERM, text, time, sender=self._who_cancelled(text)))
            self.may_restart |= "REQUEUE" in text
        elif _ENDED_BY_A_SCHEDULER.search(text):
            self.signalled = Death(-_SIGTERM, text, time, sender="scheduler")  # LSF begins with an INT, like Ctrl-C
            self.deaths.pop(f"code {-_NUMBERS['SIGUSR2']}", None)  # its warning
        elif _INTERRUPTED.search(text):
            self.interrupted(time, text)
        elif _SRUN_STOPS_THE_REST.search(text):
            self._kills_itself = True
            self._srun_stops_the_rest = True
        elif found := _CLOSING.search(text):
            if len(self.stopped_pids) < _MOST_PROCESSES:
                self.stopped_pids.add(found[1] or found[2])
            if not self.signalled and not self.stopped_workers:
                self.stopped_workers = Death(0, text, time)
        elif found := _FORCED.search(text):
            self._forced_pids.add(found[1])
        else:
            return False
        return True

    def interrupted(self, time: float | None, text: str) -> None:
        """Take in a line that shows a Ctrl-C."""
        self._note_signal(Death(-_SIGINT, text, time, sender="terminal"))

    def _note_signal(self, death: Death) -> None:
        """Keep the first signal, unless only a later line says who sent it."""
        if not self.signalled or (death.sender and not self.signalled.sender):
            self.signalled = death

    def _who_cancelled(self, text: str) -> Sender:
        if "REQUEUE" in text:
            return "slurm-requeue"
        if "TASK FAILURE" in text or (self._srun_stops_the_rest and "STEP" in text):
            return "launcher"
        return "slurm"

    def _read_death(self, time: float | None, text: str, rank: int | None) -> bool:
        if found := _DEAD_RANK.search(text):
            self._dead_rank = int(found[1] or found[2] or found[3])
            return True
        if self._dead_rank is not None and (found := _ITS_CODE.search(text)):
            self._add_death(time, f"rank {self._dead_rank}: {found[0]}", _fields(found), self._dead_rank)
            self._dead_rank = None
            return True
        for pattern in _DEATHS:
            if found := pattern.search(text):
                self._add_death(time, text, _fields(found), rank)
                if "Forcefully terminating all other" in text:  # Lightning
                    self._kills_itself = True
                return True
        return False

    def _read_summary(self, time: float | None, text: str) -> bool:
        if text.startswith("====="):
            self.in_summary = False
            self.summary_rank = None
        elif found := _SUMMARY_RANK.match(text):
            self.summary_rank = int(found[1])
        elif found := _SUMMARY_CODE.match(text):
            code, pid = found.groups()
            if pid not in self._forced_pids and len(self.deaths) < _MOST_PROCESSES:
                if pid not in self.deaths:
                    may_be_clean_up = pid in self.stopped_pids or self.signalled is not None
                    self.deaths[pid] = Death(int(code), text.strip(), time, may_be_clean_up=may_be_clean_up)
                self.deaths[pid].rank = self.summary_rank
                if pid in self.stopped_pids and int(code) == -_SIGTERM and not self.signalled:
                    self.deaths[pid].sender = "launcher"
        else:
            return False
        return True

    def _add_death(self, time: float | None, text: str, fields: dict[str, str], writer: int | None) -> None:
        if not self.timestamp and (timestamp := _TIMESTAMP.search(text)):
            self.timestamp = timestamp[1]
        code = _exit_code(fields)
        # Whoever asks a job to stop kills it when it does not.
        is_clean_up = code == -_SIGKILL and (self._kills_itself or self.signalled)
        if not code or is_clean_up or len(self.deaths) >= _MOST_PROCESSES:
            return
        if "pid" in fields or _MORE_MAY_FOLLOW.search(text):  # torchrun, which gives the pid, may restart
            self.may_restart = True
        rank = self._rank(fields, writer)
        death = Death(code, text, time, rank, may_be_clean_up=bool(_CLEANS_UP_WITH_KILL.search(text)))
        death.late = self.signalled is not None
        self.deaths.setdefault(fields.get("pid", f"code {code}"), death)

    def _rank(self, fields: dict[str, str], writer: int | None) -> int | None:
        """Return the global rank of the process that died. A line that names none is about its own writer."""
        if "local" in fields:
            return None if self._first_rank is None else self._first_rank + int(fields["local"])
        if "rank" in fields:
            return int(fields["rank"])
        return writer


def _fields(found: re.Match[str]) -> dict[str, str]:
    return {name: value for name, value in found.groupdict().items() if value}


def _exit_code(fields: dict[str, str]) -> int:
    if "code" in fields:
        return as_signal(int(fields["code"]))
    if "signal" in fields:
        return -int(fields["signal"])
    return -_NUMBERS.get(fields.get("name", ""), _SIGTERM)
