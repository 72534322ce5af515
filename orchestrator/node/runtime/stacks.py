"""Asks a job's Python workers for their main threads' stacks, which `hook/stacks.py` writes.

Frames are safe to read only with the GIL, or while they stand still. faulthandler takes no lock, so it crashes a
process whose frames change under it. Each worker is therefore asked in these ways in turn, until it answers:

1. The hook's thread, where there is one, reads the stack with the GIL. No signal is sent.
2. If that thread keeps failing to get the GIL while the process sleeps, the GIL's holder is blocked, and no frame
   can change. faulthandler then runs in the hook's thread, so that the blocked call is not interrupted.
3. A signal handler, written in Python, reads the stack in the main thread.
4. If that handler does not get to run, the main thread is inside one long call. faulthandler then runs in the main
   thread, and reads the frames of no other.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import NamedTuple

from ..protocol.commands import StackDump
from . import processes

_DUMP_ALL_THREADS = signal.SIGRTMIN + 5
_DUMP_OWN_THREAD = signal.SIGRTMIN + 6
_ASK_MAIN_THREAD = signal.SIGRTMIN + 7
_ANSWER_SECONDS = 1.0  # seconds, for each way of asking
_WRITING_TIME = 0.1  # faulthandler writes a word at a time; it has finished once the file stays the same for this long
_LEAST_TRIES_FOR_THE_GIL = 10  # a thread that waits for the GIL wakes every 5 ms
_MOST_CPU_WHEN_ASLEEP = 0.1  # of one core
_MAX_TEXT = 1 << 17
_HELPER_PROGRAMS = (b"multiprocessing.resource_tracker", b"compile_worker")


def collect(pids: list[int]) -> list[StackDump]:
    """Returns one dump for each worker among these processes."""
    ranks = {pid: _rank(pid) for pid in pids}
    dump_files = {}  # of the processes that have loaded the hook
    for pid in pids:
        file = _dump_file(pid)
        if file:
            dump_files[pid] = file

    with_rank = [pid for pid in dump_files if ranks[pid] is not None]
    # Data loaders inherit their worker's RANK, and so does everything under a shell that exported it.
    inherited = {child for pid in with_rank for child in processes.family([pid])[1:]}
    workers = [pid for pid in with_rank if pid not in inherited]
    if not workers:
        workers = [pid for pid in dump_files if not _is_helper(pid)]
    return _ask([_Worker(pid, ranks[pid], dump_files[pid]) for pid in workers])


def _ask(workers: list[_Worker]) -> list[StackDump]:
    """Takes all workers through the ways of asking together, so that the time does not grow with their number."""
    awake = [worker for worker in workers if not _status(worker.pid, "State").startswith("T")]

    asked = [worker for worker in awake if worker.ask_hook_thread()]
    late = _without_answer(asked, _ANSWER_SECONDS / 2)
    before = {worker: worker.activity() for worker in late}
    late = _without_answer(late, _ANSWER_SECONDS / 2)
    blocked = [worker for worker in late if worker.is_blocked_since(before[worker])]
    dumping = [worker for worker in blocked if worker.dump_in_hook_thread()]

    others = [worker for worker in awake if worker not in dumping and not worker.has_answered()]
    asked = [worker for worker in others if worker.ask_main_thread()]
    _without_answer(asked, _ANSWER_SECONDS)
    dumping += [worker for worker in others if not worker.has_answered() and worker.dump_in_main_thread()]

    _without_answer(dumping, _ANSWER_SECONDS)
    _wait_until_written(dumping)
    return [worker.dump() for worker in workers]


class _Activity(NamedTuple):
    """Counters that tell, from two readings, what a process has done between them."""

    at: float
    cpu_seconds: float
    main_thread_sleeps: int
    hook_thread_sleeps: int


class _Worker:
    """Asks one Python of the job for its stack, and reads the answer."""

    def __init__(self, pid: int, rank: int | None, file: str) -> None:
        self.pid = pid
        self.file = file
        self._rank = rank
        self._start = _size(file)
        self._hook_thread = _hook_thread(pid)

    def has_answered(self) -> bool:
        """True once it has begun to write, and also if it has ended."""
        return _size(self.file) != self._start

    def dump(self) -> StackDump:
        text = _text(self.file, self._start)
        return StackDump(self.pid, self._rank, text, None if text else _why_no_answer(self.pid))

    def ask_hook_thread(self) -> bool:
        """Writes to the pipe that the file's first line names. Like the other ways, returns whether it could ask."""
        if not self._hook_thread:
            return False
        with suppress(OSError):
            with open(self.file, errors="replace") as file:
                pipe_name = file.readline().strip()
            path = _descriptor_path(self.pid, pipe_name) if pipe_name.startswith("pipe:") else None
            if path:
                with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                    pipe.write(b"?")
                return True
        return False

    def dump_in_hook_thread(self) -> bool:
        return _signal_thread(self._hook_thread, _DUMP_ALL_THREADS)

    def ask_main_thread(self) -> bool:
        return _signal_thread(self.pid, _ASK_MAIN_THREAD)

    def dump_in_main_thread(self) -> bool:
        if _has_signal(self.pid, "ShdPnd", _ASK_MAIN_THREAD):
            return False  # the thread has not run since it was asked, so it may stand in the middle of anything
        return _signal_thread(self.pid, _DUMP_OWN_THREAD)

    def activity(self) -> _Activity:
        user_and_system_ticks = sum(map(int, processes.stat_fields(self.pid)[11:13]))
        return _Activity(
            at=time.monotonic(),
            cpu_seconds=user_and_system_ticks / os.sysconf("SC_CLK_TCK"),
            main_thread_sleeps=int(_status(self.pid, "voluntary_ctxt_switches") or 0),
            hook_thread_sleeps=int(_status(self._hook_thread, "voluntary_ctxt_switches") or 0),
        )

    def is_blocked_since(self, before: _Activity) -> bool:
        """True if the main thread has slept throughout, no thread has worked, and the GIL has not been let go."""
        now = self.activity()
        return (
            _status(self.pid, "State").startswith(("S", "D"))
            and now.main_thread_sleeps == before.main_thread_sleeps
            and now.cpu_seconds - before.cpu_seconds <= _MOST_CPU_WHEN_ASLEEP * (now.at - before.at)
            and now.hook_thread_sleeps - before.hook_thread_sleeps >= _LEAST_TRIES_FOR_THE_GIL
            and not self.has_answered()
        )


def _is_helper(pid: int) -> bool:
    """True for the processes that multiprocessing and torch.compile start for their own use."""
    command_line = processes.read(pid, "cmdline")
    return any(program in command_line for program in _HELPER_PROGRAMS)


def _rank(pid: int) -> int | None:
    for entry in processes.read(pid, "environ").split(b"\0"):
        if entry.startswith(b"RANK=") and entry[5:].isdigit():
            return int(entry[5:])
    return None


def _status(pid: int, key: str) -> str:
    """Returns one value of /proc/PID/status, or nothing if the process is gone."""
    lines = processes.read(pid, "status").decode(errors="replace").splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key + ":")), "")


def _dump_file(pid: int) -> str | None:
    """Returns the path of the file into which a process's hook writes, or None if it has no hook.

    A forked child holds its parent's file, which is named after the parent and so is not found here.
    """
    own_pid = (_status(pid, "NSpid").split() or [str(pid)])[-1]
    return _descriptor_path(pid, f"orch-stacks-{own_pid} (deleted)")


def _descriptor_path(pid: int, name: str) -> str | None:
    """Returns the path in /proc of the process's open file whose name ends so. The hook's are among the first."""
    with suppress(OSError):
        for number in sorted(os.listdir(f"/proc/{pid}/fd"), key=int)[:32]:
            path = f"/proc/{pid}/fd/{number}"
            with suppress(FileNotFoundError):  # the job has closed it meanwhile
                if os.readlink(path).endswith(name):
                    return path
    return None


def _hook_thread(pid: int) -> int:
    """Returns the id of the hook's thread, or 0 if there is none."""
    with suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            if processes.name_of(thread) == "orch-watch":
                return thread
    return 0


def _has_signal(thread: int, mask: str, number: int) -> bool:
    """True if a signal is in one of the masks of /proc/PID/status, such as SigCgt for those that are caught."""
    bits = int(_status(thread, mask) or "0", 16)
    return bool(bits & (1 << (number - 1)))


def _signal_thread(thread: int, number: int) -> bool:
    """Sends a signal that this thread will take, and returns whether it did.

    Linux gives a process's signal to the thread whose id was named, unless that thread blocks it. A signal that is
    not caught would kill the process.
    """
    if not _has_signal(thread, "SigCgt", number) or _has_signal(thread, "SigBlk", number):
        return False
    processes.send([thread], number)
    return True


def _why_no_answer(pid: int) -> str:
    state = _status(pid, "State")[:1]
    reasons = {
        "T": "it is suspended (SIGSTOP)",
        "D": "it is stuck in the kernel, on a disk or a driver",
        "": "it ended",
    }
    return reasons.get(state, "it does not answer")


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _without_answer(workers: list[_Worker], seconds: float) -> list[_Worker]:
    """Waits until all have answered or the time is up, and returns those that have not."""
    deadline = time.monotonic() + seconds
    while workers and time.monotonic() < deadline:
        time.sleep(0.005)
        workers = [worker for worker in workers if not worker.has_answered()]
    return workers


def _wait_until_written(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + _ANSWER_SECONDS
    sizes: list[int] = []
    while time.monotonic() < deadline:
        before = sizes
        sizes = [_size(worker.file) for worker in workers]
        if sizes == before:
            return
        time.sleep(_WRITING_TIME)


def _text(path: str, start: int) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(start, _size(path) - _MAX_TEXT))  # the main thread comes last
            return file.read().decode(errors="replace")
    except OSError:
        return ""
