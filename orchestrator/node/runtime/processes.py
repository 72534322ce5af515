"""Starting processes, and finding and stopping exactly those that orch started.

Everything that one command or attempt starts has the same *marker* in its environment. So its processes can be found
even after their parents have gone, and no process is ever chosen by its name.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from threading import RLock
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from ..protocol.commands import Outlet
from ..threads import in_background

MARKER = "ORCH_MARKER"  # in the environment of everything that one command or one attempt starts
# sshd or a supervisor may have left these ignored, and exec would pass that on.
_OFTEN_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
# What launchers set for each rank: torchrun, Accelerate and DeepSpeed; Open MPI; MPICH.
LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_KILL_SECONDS = 5  # how long a process may take to die of KILL
_READ_BYTES = 1 << 16
# From linux/prctl.h.
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
# Positions in /proc/PID/stat, counted from the field after the program's name.
_STATE = 0
_PARENT = 1
_THREADS = 17
_START_TIME = 19
_unreaped: dict[int, subprocess.Popen[bytes]] = {}  # a supervisor reaps all children, and leaves the codes in these
_timed_out: dict[tuple[str, ...], int] = {}  # the pid of each tool that `capture` has killed, by its arguments
_reaping = RLock()
OutputHandler = Callable[[Outlet, bytes], object]


def discard_output(outlet: Outlet, data: bytes) -> None:
    """An `OutputHandler` for a program whose output nobody needs."""


def _forget_children() -> None:
    """Clears the tables in a forked process, which has none of its parent's children."""
    global _reaping
    _reaping = RLock()
    _unreaped.clear()
    _timed_out.clear()


os.register_at_fork(after_in_child=_forget_children)


def _restore_signals() -> None:
    for number in _OFTEN_IGNORED:
        signal.signal(number, signal.SIG_DFL)


class Child:
    """A program in a session of its own, behind three pipes. Raises OSError if it cannot be started.

    With `fed=False` its stdin is /dev/null. `program` is the file to run, if that is not `argv[0]`.
    """

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], program: str | None = None, cwd: str = "", fed: bool = True
    ) -> None:
        child_stdin, self.stdin = os.pipe()
        self.stdout, child_stdout = os.pipe()
        self.stderr, child_stderr = os.pipe()
        self.open = {self.stdout: Outlet.STDOUT, self.stderr: Outlet.STDERR}  # the pipes that have not ended
        any_is_ignored = any(signal.getsignal(number) == signal.SIG_IGN for number in _OFTEN_IGNORED)
        try:
            with _reaping:  # so that `reap_all` cannot collect the child before it is in the table
                self.process = subprocess.Popen(
                    argv,
                    executable=program,
                    stdin=child_stdin if fed else subprocess.DEVNULL,
                    stdout=child_stdout,
                    stderr=child_stderr,
                    cwd=cwd or None,
                    env=env,
                    start_new_session=True,
                    preexec_fn=_restore_signals if any_is_ignored else None,
                )
                self.pid = self.process.pid
                self.started = start_time(self.pid)
                _unreaped[self.pid] = self.process
        except BaseException:
            self.close()
            os.close(self.stdin)
            raise
        finally:
            for descriptor in (child_stdin, child_stdout, child_stderr):
                os.close(descriptor)
        if not fed:
            os.close(self.stdin)

    def write(self, data: bytes) -> None:
        """Writes to the program's stdin, and waits until the pipe has taken it all."""
        rest = memoryview(data)
        with suppress(BrokenPipeError):  # its exit code and stderr say why
            while rest:
                rest = rest[os.write(self.stdin, rest) :]

    def feed(self, pieces: Iterable[bytes]) -> None:
        """Writes the rest of the program's stdin in the background, and then closes it."""

        def write_all() -> None:
            for piece in pieces:
                self.write(piece)
            os.close(self.stdin)

        in_background(write_all)

    def read(self, on_output: OutputHandler, wait: float | None) -> bool:
        """Waits up to `wait` seconds for output, and hands it on. Returns whether any came, or a pipe ended."""
        poller = select.poll()  # `select` takes no descriptor above 1,023
        for descriptor in self.open:
            poller.register(descriptor, select.POLLIN)
        milliseconds = None if wait is None else max(0.0, wait) * 1000
        ready = [descriptor for descriptor, _ in poller.poll(milliseconds)]
        for descriptor in ready:
            data = os.read(descriptor, _READ_BYTES)
            if data:
                on_output(self.open[descriptor], data)
            else:
                del self.open[descriptor]
        return bool(ready)

    def follow(
        self, on_output: OutputHandler, limit: float | None, should_stop: Callable[[], bool] = lambda: False
    ) -> int | None:
        """Hands on output until the program exits. Returns its exit code, or None at the limit or on `should_stop`."""
        deadline = time.monotonic() + (float("inf") if limit is None else limit)
        code = None
        pause = 0.001
        while code is None and not should_stop() and time.monotonic() < deadline:
            self.read(on_output, 0.1 if self.open else pause)
            if not self.open:  # it is about to exit, unless it only redirected its output
                pause = min(2 * pause, 0.1)
            code = reap(self.pid)
        return code

    def drain(self, on_output: OutputHandler) -> None:
        """Hands on what the pipes hold now. It does not wait for their end: a daemon may write for ever."""
        for _ in range(32):
            if not self.read(on_output, 0):
                break

    def close(self) -> None:
        os.close(self.stdout)
        os.close(self.stderr)


def which(name: str, env: Mapping[str, str], also: Iterable[str] = ()) -> str | None:
    """Returns a program's path, from the PATH in `env`, the folders in `also`, or the system's own folders."""
    for folder in [*env.get("PATH", "").split(":"), *also, "/usr/bin", "/bin", "/usr/sbin", "/sbin"]:
        path = os.path.join(folder, name)
        if folder and os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    return None


def capture(
    argv: Sequence[str], env: Mapping[str, str], timeout: float, program: str | None = None
) -> tuple[int | None, bytes, bytes]:
    """Runs a short tool, given by its path. Returns its exit code (None after the time-out), stdout and stderr."""
    command = tuple(argv)
    with _reaping:  # a tool that is stuck in a driver outlives KILL, and each try would add one more
        if command in _timed_out and reap(_timed_out[command]) is None:
            return None, b"", b""
        _timed_out.pop(command, None)
    try:
        child = Child(argv, env, program, fed=False)
    except OSError as error:
        return 127, b"", os.fsencode(f"{program or argv[0]}: {error.strerror}\n")
    output = {outlet: bytearray() for outlet in Outlet}

    def collect(outlet: Outlet, data: bytes) -> None:
        output[outlet] += data

    code = child.follow(collect, timeout)
    if code is None:
        send([-child.pid], signal.SIGKILL)
        _timed_out[command] = child.pid
    child.drain(collect)
    child.close()
    return code, bytes(output[Outlet.STDOUT]), bytes(output[Outlet.STDERR])


def reap(pid: int) -> int | None:
    """Returns the exit code of a `Child`, once, as a shell reports it: 128 + N for signal N. None while it runs."""
    with _reaping:
        code = _unreaped[pid].poll()
        if code is None:
            return None
        del _unreaped[pid]
        return 128 - code if code < 0 else code


def reap_all() -> bool:
    """Collects every child that has ended, adopted ones too. Returns whether any child still lives."""
    with _reaping, suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return True
            if pid in _unreaped:
                _unreaped[pid].returncode = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return False


def adopt_orphans(title: str, wanted: bool) -> bool:
    """Names this process `title` and, if `wanted`, makes it the parent of every descendant that loses its own.

    Returns whether orphans will be adopted.
    """
    try:
        import ctypes
    except ImportError:  # a Python built without libffi
        return False
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_NAME, title.encode(), None, None, None)
    if not wanted:
        return False
    return bool(prctl(_PR_SET_CHILD_SUBREAPER, 1, None, None, None) == 0)


def read(pid: int, name: str) -> bytes:
    """Returns a file of /proc/PID, or nothing if the process is gone or not ours to read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def name_of(pid: int) -> str:
    """Returns the name of a process's program, or nothing if the process is gone."""
    return os.fsdecode(read(pid, "comm")).rstrip("\n")


def stat_fields(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat after the program's name, which may hold spaces and brackets."""
    return read(pid, "stat").rpartition(b")")[2].split()


def table() -> dict[int, tuple[int, int]]:
    """Returns the parent and the start time of every living process, by pid."""
    found = {}
    for name in os.listdir("/proc"):
        if not name.isdigit():
            continue
        fields = stat_fields(int(name))
        # A leader that has exited shows as a zombie while its other threads still run.
        if fields and (fields[_STATE] not in (b"Z", b"X") or int(fields[_THREADS]) > 1):
            found[int(name)] = int(fields[_PARENT]), int(fields[_START_TIME])
    return found


class ProcessInfo(NamedTuple):
    """What a stop needs to know of a living process."""

    pid: int
    parent: int
    name: str
    handles_term: bool  # it has a handler, or blocks the signal in order to wait for it
    local_rank: str = ""  # from the environment that it was started with


def parse_info(pid: int, lines: Iterable[str]) -> ProcessInfo | None:
    """Reads the lines of /proc/PID/status, and a line "Rank:" after them. Returns None for a process that has ended."""
    fields = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "SigCgt" not in fields or (fields["State"][0] in "ZX" and fields["Threads"] == "1"):
        return None
    handled = int(fields["SigCgt"], 16) | int(fields["SigBlk"], 16)
    return ProcessInfo(
        pid=pid,
        parent=int(fields["PPid"]),
        name=fields["Name"],
        handles_term=bool(handled >> (signal.SIGTERM - 1) & 1),
        local_rank=fields.get("Rank", ""),
    )


def describe(pids: Iterable[int]) -> list[ProcessInfo]:
    """Describes those of the processes that still live."""
    found = []
    for pid in pids:
        lines = os.fsdecode(read(pid, "status")).split("\n")
        for entry in os.fsdecode(read(pid, "environ")).split("\0"):
            name, _, value = entry.partition("=")
            if name in LOCAL_RANK_VARIABLES:
                lines.append(f"Rank:{value}")
        if info := parse_info(pid, lines):
            found.append(info)
    return found


def start_time(pid: int) -> int | None:
    """Returns when a process started, in clock ticks since boot. This tells it from a later one with the same pid."""
    fields = stat_fields(pid)
    return int(fields[_START_TIME]) if fields else None


def children(pid: int) -> list[int]:
    """Returns the children of all of a process's threads."""
    if not os.path.exists("/proc/thread-self/children"):  # a kernel option; with it there is no need to read all
        return [child for child, (parent, _) in table().items() if parent == pid]
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]


def family(roots: Iterable[int]) -> list[int]:
    """Returns these processes and their descendants, parents first."""
    found = list(roots)
    for pid in found:
        found.extend(children(pid))
    return found


def descendants(roots: Iterable[int], processes: Mapping[int, tuple[int, int]]) -> list[int]:
    """Returns the descendants of these processes in a `table`, without the processes themselves."""
    children: dict[int, list[int]] = {}
    for pid, (parent, _) in processes.items():
        children.setdefault(parent, []).append(pid)
    found = [child for root in roots for child in children.pop(root, ())]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def marked(marker: str, known: Mapping[int, int | None] | None = None) -> list[int]:
    """Returns the processes that carry the marker or are `known` by pid and start time, and all their descendants."""
    processes = table()
    roots = []
    for pid, (_, started) in processes.items():
        is_known = known is not None and known.get(pid) == started
        if is_known or _marker_of(pid) == marker.encode():
            roots.append(pid)
    return sorted({*roots, *descendants(roots, processes)})


def markers() -> list[str]:
    """Returns the markers that this user's living processes carry."""
    found = {_marker_of(pid) for pid in table()}
    return [os.fsdecode(marker) for marker in found if marker]


def _marker_of(pid: int) -> bytes | None:
    environment = b"\0" + read(pid, "environ")
    _, has_marker, rest = environment.partition(f"\0{MARKER}=".encode())
    return rest.partition(b"\0")[0] if has_marker else None


def open_files(pid: int) -> set[str]:
    """Returns what a process's descriptors point to, as /proc names it."""
    try:
        return {os.readlink(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")}
    except OSError:
        return set()


def holding(inodes: set[str]) -> list[int]:
    """Returns the processes that have one of these sockets open."""
    sockets = {f"socket:[{inode}]" for inode in inodes}
    return [pid for pid in table() if open_files(pid) & sockets]


def send(pids: Iterable[int], number: int) -> None:
    """Sends a signal to each process, or to a group if the number is negative. Those that are gone are passed over."""
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def terminate(find: Callable[[], list[int]], grace: float | None) -> list[int]:
    """Sends TERM to the processes that `find` lists, and KILL after the grace. Returns those that survive even that."""
    pids = find()
    send(pids, signal.SIGTERM)
    send(pids, signal.SIGCONT)  # a suspended process could not handle TERM
    kill_at = time.monotonic() + (float("inf") if grace is None else grace)
    while pids and time.monotonic() < kill_at + _KILL_SECONDS:
        time.sleep(0.05)
        pids = find()
        if time.monotonic() >= kill_at:
            send(pids, signal.SIGKILL)
    return pids
