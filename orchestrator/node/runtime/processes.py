"""Starting processes, and finding and stopping exactly those that orch started."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from threading import RLock
from typing import Callable, Iterable, Mapping, Sequence

from ..protocol.commands import Outlet
from ..threads import in_background

MARKER = "ORCH_MARKER"  # in the environment of everything that one command or one attempt starts
# sshd or a supervisor may have left these ignored, and exec would pass that on.
_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_unreaped: dict[int, subprocess.Popen[bytes]] = {}  # a supervisor reaps all children, and leaves the codes in these
_timed_out: dict[tuple[str, ...], int] = {}
_reaping = RLock()
Hear = Callable[[Outlet, bytes], object]


def _forget_children() -> None:
    global _reaping
    _reaping = RLock()
    _unreaped.clear()
    _timed_out.clear()


os.register_at_fork(after_in_child=_forget_children)


def _heed_signals() -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)


class Child:
    """A program in a session of its own, behind three pipes. Raises OSError if it cannot be started."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], program: str | None = None, cwd: str = "", fed: bool = True
    ) -> None:
        """Unless it is `fed`, its stdin is /dev/null."""
        (stdin, self.stdin), (self.stdout, stdout), (self.stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        self.open = {self.stdout: Outlet.STDOUT, self.stderr: Outlet.STDERR}
        theirs = [stdin, stdout, stderr]
        try:
            with _reaping:
                self.process = subprocess.Popen(
                    argv,
                    executable=program,
                    stdin=stdin if fed else subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=cwd or None,
                    env=env,
                    start_new_session=True,
                    preexec_fn=_heed_signals if signal.SIG_IGN in map(signal.getsignal, _IGNORED) else None,
                )
                self.pid, self.started = self.process.pid, start_time(self.process.pid)
                _unreaped[self.pid] = self.process
        except BaseException:
            fed = False
            self.close()
            raise
        finally:
            for descriptor in theirs if fed else [*theirs, self.stdin]:
                os.close(descriptor)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(BrokenPipeError):  # its exit code and stderr say why
            while rest:
                rest = rest[os.write(self.stdin, rest) :]

    def feed(self, pieces: Iterable[bytes]) -> None:
        """Give it the rest of its stdin, without waiting for it to read."""

        def write_all() -> None:
            for piece in pieces:
                self.write(piece)
            os.close(self.stdin)

        in_background(write_all)

    def read(self, hear: Hear, wait: float | None) -> bool:
        """Returns whether anything came."""
        poller = select.poll()  # `select` takes no descriptor above 1,023
        for descriptor in self.open:
            poller.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poller.poll(None if wait is None else max(0.0, wait) * 1000)]
        for descriptor in ready:
            data = os.read(descriptor, 1 << 16)
            if data:
                hear(self.open[descriptor], data)
            else:
                del self.open[descriptor]
        return bool(ready)

    def follow(self, hear: Hear, limit: float | None, leave: Callable[[], bool] = lambda: False) -> int | None:
        """Read until it exits. Returns the exit code, or None after `limit` seconds or once `leave` says so."""
        deadline = time.monotonic() + (float("inf") if limit is None else limit)
        code, pause = None, 0.001
        while code is None and not leave() and time.monotonic() < deadline:
            self.read(hear, 0.1 if self.open else pause)
            if not self.open:  # it is about to exit, unless it only redirected its output
                pause = min(2 * pause, 0.1)
            code = reap(self.pid)
        return code

    def drain(self, hear: Hear) -> None:
        """What the pipes hold now; a daemon that it left may write for ever."""
        for _ in range(32):
            if not self.read(hear, 0):
                break

    def close(self) -> None:
        os.close(self.stdout)
        os.close(self.stderr)


def which(name: str, env: Mapping[str, str], also: Iterable[str] = ()) -> str | None:
    for folder in [*env.get("PATH", "").split(":"), *also, "/usr/bin", "/bin", "/usr/sbin", "/sbin"]:
        path = os.path.join(folder, name)
        if folder and os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    return None


def capture(
    argv: Sequence[str], env: Mapping[str, str], timeout: float, program: str | None = None
) -> tuple[int | None, bytes, bytes]:
    """Run a short tool, given by its path. Returns exit code (None after the time-out), stdout and stderr."""
    with _reaping:  # a tool that is stuck in a driver outlives KILL, and each try would add one more
        if tuple(argv) in _timed_out and reap(_timed_out[tuple(argv)]) is None:
            return None, b"", b""
        _timed_out.pop(tuple(argv), None)
    try:
        child = Child(argv, env, program, fed=False)
    except OSError as error:
        return 127, b"", os.fsencode(f"{program or argv[0]}: {error.strerror}\n")
    said = {outlet: bytearray() for outlet in Outlet}

    def hear(outlet: Outlet, data: bytes) -> None:
        said[outlet] += data

    code = child.follow(hear, timeout)
    if code is None:
        send([-child.pid], signal.SIGKILL)
        _timed_out[tuple(argv)] = child.pid
    child.drain(hear)
    child.close()
    return code, bytes(said[Outlet.STDOUT]), bytes(said[Outlet.STDERR])


def reap(pid: int) -> int | None:
    """The exit code of a `Child`, once, as a shell reports it: 128 + N for signal N. None while it runs."""
    with _reaping:
        code = _unreaped[pid].poll()
        if code is None:
            return None
        del _unreaped[pid]
        return 128 - code if code < 0 else code


def reap_all() -> bool:
    """Collect every child that has ended, adopted ones too. Returns whether any child still lives."""
    with _reaping, suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return True
            if pid in _unreaped:
                _unreaped[pid].returncode = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return False


def adopt_orphans(title: str, wanted: bool) -> bool:
    """Show in `ps -e` as `title` and, if `wanted`, become the parent of every descendant that loses its own."""
    try:
        import ctypes
    except ImportError:  # a Python built without libffi
        return False
    prctl, set_name, set_child_subreaper = ctypes.CDLL(None).prctl, 15, 36
    prctl(set_name, title.encode(), None, None, None)
    return wanted and bool(prctl(set_child_subreaper, 1, None, None, None) == 0)


def read(pid: int, name: str) -> bytes:
    """A file of /proc/PID; empty if the process is gone or not ours to read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def table() -> dict[int, tuple[int, int]]:
    """Every living process: pid -> (parent, start time in clock ticks since boot)."""
    found = {}
    for name in os.listdir("/proc"):
        if name.isdigit():
            fields = read(int(name), "stat").rpartition(b")")[2].split()
            # A leader that has exited shows as a zombie while its other threads still run.
            if fields and (fields[0] not in (b"Z", b"X") or int(fields[17]) > 1):
                found[int(name)] = int(fields[1]), int(fields[19])
    return found


def start_time(pid: int) -> int | None:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[19]) if fields else None


def children(pid: int) -> list[int]:
    if not os.path.exists("/proc/thread-self/children"):  # a kernel option; with it there is no need to read all
        return [child for child, (parent, _) in table().items() if parent == pid]
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]


def family(roots: Iterable[int]) -> list[int]:
    """These processes and their descendants, parents first."""
    found = list(roots)
    for pid in found:
        found.extend(children(pid))
    return found


def descendants(roots: Iterable[int], processes: Mapping[int, tuple[int, int]]) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, (parent, _) in processes.items():
        children.setdefault(parent, []).append(pid)
    found = [child for root in roots for child in children.pop(root, ())]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def marked(marker: str, known: Mapping[int, int | None] | None = None) -> list[int]:
    """Processes that carry the marker or are known by pid and start time, and all their descendants."""
    processes = table()
    entry = f"\0{MARKER}={marker}\0".encode()
    roots = [
        pid
        for pid, (_, started) in processes.items()
        if (known and known.get(pid) == started) or entry in b"\0" + read(pid, "environ")
    ]
    return sorted({*roots, *descendants(roots, processes)})


def markers() -> list[str]:
    """Those that living processes of this user carry."""
    entries = (b"\0" + read(pid, "environ") for pid in table())
    found = {each.partition(f"\0{MARKER}=".encode())[2].partition(b"\0")[0] for each in entries}
    return [os.fsdecode(marker) for marker in found if marker]


def open_files(pid: int) -> set[str]:
    try:
        return {os.readlink(f"/proc/{pid}/fd/{name}") for name in os.listdir(f"/proc/{pid}/fd")}
    except OSError:
        return set()


def holding(inodes: set[str]) -> list[int]:
    """The processes that have one of these sockets open."""
    return [pid for pid in table() if open_files(pid) & {f"socket:[{inode}]" for inode in inodes}]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            pass


def terminate(find: Callable[[], list[int]], grace: float | None) -> list[int]:
    """TERM whatever `find` lists, KILL after the grace, and return what survives even that."""
    pids = find()
    send(pids, signal.SIGTERM)
    send(pids, signal.SIGCONT)
    deadline = time.monotonic() + (float("inf") if grace is None else grace)
    while pids and time.monotonic() < deadline + 5:
        time.sleep(0.05)
        pids = find()
        if time.monotonic() >= deadline:
            send(pids, signal.SIGKILL)
    return pids
