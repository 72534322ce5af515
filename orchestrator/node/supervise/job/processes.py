"""Holds the job's processes on one node: reads their output, signals them, and knows when the last has gone."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from contextlib import suppress
from functools import partial
from math import inf
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals
from typing import Callable

from ...protocol.commands import KeptResults, StackDump
from ...protocol.ranks import RankNews
from ...protocol.recipes import Spec
from ...runtime import processes
from ...runtime.shell import Shell, as_script
from ...secrets import Masker
from ...threads import in_background
from .. import logfile
from ..loop import Loop
from . import arming, savers
from .hook_socket import HookSocket

_PIPE_BYTES = logfile.MAX_CHUNK  # four times the usual, so that a flood of output takes fewer turns of the loop
_F_SETPIPE_SZ = 1031  # linux/fcntl.h; Python names it only from 3.10
_SMALL_READ = 4096
_PAUSE_AFTER_SMALL_READ = 0.001
_MOST_READS_TO_DRAIN = 64  # of each pipe, since a process that is left may never stop writing
_SWEEP_EVERY = 0.1
_ASK_ENGINE_EVERY = 0.5
_LAUNCHER_PATIENCE = 3.0  # after TERM and its last rank, for torchrun to print its summary


class JobProcesses:
    """A job that runs on the host, under a shell that is the supervisor's child."""

    def __init__(
        self,
        loop: Loop,
        spec: Spec,
        shell: Shell,
        on_output: Callable[[int, bytes], None],
        on_rank_news: Callable[[RankNews], None],
    ) -> None:
        """Take over a shell that waits for its script. `on_output` gets a stream of `logfile`, and masked bytes."""
        self.exit_code: int | None = None  # the shell's
        self.announcement = arming.Announcement()
        self.ranks: tuple[int, ...] = ()  # those that have pipes of their own, in the order of their streams
        self.kept_results: KeptResults | None = None
        self.is_saving = False  # from `ask_to_save` until all that it has signalled have ended

        self._loop = loop
        self._shell = shell
        self._on_output = on_output
        self._on_rank_news = on_rank_news
        self._adopts_orphans = processes.adopt_orphans("orch-supervisor", not spec.environment.container)
        self._hook_socket = HookSocket(loop, self._hear_rank)

        self._is_killed = False
        self._sweeps_all = False  # every process has been told to end
        self._terminated: set[int] = set()  # each process gets TERM only once
        self._next_sweep = inf
        self._rank_pids: dict[int, int] = {}  # by rank, as each hook has told it
        self._savers: list[int] = []  # those that were asked to save, and have not ended
        self._idle_launchers: set[int] = set()  # as of the last look
        self._next_look_at_launchers = inf

        self._secrets = [spec.environment.env[name] for name in spec.environment.secrets]
        self._is_reading = False
        self._was_read_small = False
        self._pipes: dict[int, tuple[int, Masker]] = {}  # by descriptor: its stream, and its masker
        self._add_pipe(shell.stdout, logfile.STDOUT)
        self._add_pipe(shell.stderr, logfile.STDERR)

    def arm(self, spec: Spec, refusal: str = "") -> None:
        """Give the shell its script, which runs `setup` and waits. With a `refusal`, the script only fails."""
        if refusal:
            lines = arming.refusing_script(refusal)
        else:
            lines = arming.script(spec, self._hook_socket.address)
        self._shell.write(as_script(lines))

    def start(self) -> None:
        """Say "go" to the armed shell."""
        self._shell.write(b"\n")

    def close(self) -> None:
        """Read the last output, and close every pipe."""
        self._next_sweep = inf
        self._drain()
        for descriptor in list(self._pipes):
            self._close_pipe(descriptor)
        self._hook_socket.close()
        os.close(self._shell.stdin)

    # Processes.

    def pids(self) -> list[int]:
        if self._adopts_orphans:
            return processes.family(processes.children(os.getpid()))
        return processes.marked(self._shell.marker, {self._shell.pid: self._shell.started})

    def stacks(self) -> list[StackDump]:
        from ...runtime.stacks import collect  # not needed at the launch

        return collect(self.pids())

    def reap(self) -> bool:
        """Note the shell's exit code once it has one. Returns whether any process of the job is left."""
        has_children = processes.reap_all()
        if self.exit_code is None:
            self.exit_code = processes.reap(self._shell.pid)
            if self.exit_code is None:
                return True
            self._drain()
            has_children = processes.reap_all()
        if self._adopts_orphans:
            return has_children
        return bool(self.pids())

    def ask_to_save(self) -> None:
        """Send TERM to the processes that may save on it, and to no others."""
        found = savers.find(processes.describe(self.pids()), list(self._rank_pids.values()))
        processes.send(found.shells, SIGSTOP)
        self._terminate(found.pids)
        self._savers = found.pids
        self.is_saving = bool(found.pids)
        self._next_sweep = time.monotonic() + _SWEEP_EVERY

    def signal(self, number: Signals) -> None:
        """Send a signal to every process. `tick` repeats TERM and KILL for those that appear later."""
        if number in (SIGTERM, SIGKILL):
            self._sweeps_all = True
            self._next_look_at_launchers = time.monotonic()
            self._is_killed = number == SIGKILL
            self._next_sweep = time.monotonic() + _SWEEP_EVERY
        if number != SIGTERM:
            self._send_to_all(number)
            return
        # While all are suspended, none can start a child that TERM would miss. And what a handler of TERM starts
        # afterwards, such as a last save, is left alone.
        self._send_to_all(SIGSTOP)
        self._terminate(self.pids())

    def _send_to_all(self, number: Signals) -> None:
        for _ in range(2):  # the second round gets whatever was forked during the first
            processes.send(self.pids(), number)

    def tick(self) -> float:
        """Do the signalling that is due. Returns the seconds until the next tick is needed."""
        now = time.monotonic()
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_EVERY
            self._sweep()
        return self._next_sweep - now

    def _sweep(self) -> None:
        """Look whether the savers have ended, or signal the processes that have appeared since all were told to."""
        if not self._sweeps_all:
            self._savers = [each.pid for each in processes.describe(self._savers)]
            self.is_saving = bool(self._savers)
            self._loop.wake()
            return
        if self._is_killed:
            processes.send(self.pids(), SIGKILL)
            return
        # New children belong to the clean-up of a handler of TERM, unless they have been orphaned.
        new_orphans = set(processes.children(os.getpid())) - self._terminated
        self._terminate(processes.family(new_orphans))
        if time.monotonic() >= self._next_look_at_launchers:
            processes.send(self._stuck_launchers(processes.describe(self.pids())), SIGKILL)

    def _stuck_launchers(self, described: list[processes.ProcessInfo]) -> list[int]:
        """Return the launchers that had no rank left at the last look already, and so would only use up the grace."""
        before = self._idle_launchers
        self._idle_launchers = savers.idle_launchers(described)
        self._next_look_at_launchers = time.monotonic() + _LAUNCHER_PATIENCE
        return sorted(before & self._idle_launchers)

    def _terminate(self, pids: list[int]) -> None:
        fresh = [pid for pid in pids if pid not in self._terminated]
        self._terminated.update(fresh)
        processes.send([pid for pid in fresh if processes.name_of(pid) not in savers.FOLLOWERS], SIGTERM)
        # A suspended process cannot handle TERM. Children go on first, so that no parent finds its child suspended.
        processes.send(reversed(pids), SIGCONT)

    # Output.

    def keep_reading(self, wanted: bool) -> None:
        """Have the loop read the job's pipes in its next turn, or let them fill."""
        if self._was_read_small:  # unbuffered output comes a few bytes at a time; let some gather
            self._was_read_small = False
            time.sleep(_PAUSE_AFTER_SMALL_READ)
        if wanted == self._is_reading:
            return
        self._is_reading = wanted
        for descriptor in self._pipes:
            if wanted:
                self._loop.watch(descriptor, partial(self._read, descriptor))
            else:
                self._loop.forget(descriptor)

    def _hear_rank(self, news: RankNews, descriptors: list[int]) -> None:
        """Take a hook's message. Its descriptors are pipes for that rank's own stdout and stderr."""
        if news.pid:
            self._rank_pids[news.rank] = news.pid
            self._on_rank_news(news)
        if descriptors and news.rank not in self.ranks and len(self.ranks) < logfile.MOST_RANKS:
            self.ranks += (news.rank,)
        offset = 0
        if news.rank in self.ranks:
            offset = logfile.RANK_STEP * (self.ranks.index(news.rank) + 1)
        for descriptor, stream in zip(descriptors, (logfile.STDOUT, logfile.STDERR)):
            self._add_pipe(descriptor, stream + offset)

    def _add_pipe(self, descriptor: int, stream: int) -> None:
        os.set_blocking(descriptor, False)
        with suppress(OSError):  # the user's pipes may have reached their limit
            fcntl.fcntl(descriptor, _F_SETPIPE_SZ, _PIPE_BYTES)
        self._pipes[descriptor] = (stream, Masker(self._secrets))
        if self._is_reading:
            self._loop.watch(descriptor, partial(self._read, descriptor))

    def _drain(self) -> None:
        """Read the output that is waiting in the pipes."""
        self._hook_socket.read()
        for descriptor in list(self._pipes):
            for _ in range(_MOST_READS_TO_DRAIN):
                if not self._read(descriptor):
                    break

    def _read(self, descriptor: int) -> bool:
        """Read from a pipe once. Returns whether there was anything."""
        try:
            data = os.read(descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close_pipe(descriptor)
            return False
        stream, masker = self._pipes[descriptor]
        self._was_read_small = len(data) < _SMALL_READ and bool(self.announcement.word)
        if descriptor == self._shell.stdout:
            data = self.announcement.filter(data)
        data = masker.mask(data)
        if data:
            self._on_output(stream, data)
        return True

    def _close_pipe(self, descriptor: int) -> None:
        stream, masker = self._pipes.pop(descriptor)
        if masker.held:
            self._on_output(stream, masker.held)
        self._loop.forget(descriptor)
        os.close(descriptor)


class ContainerJobProcesses(JobProcesses):
    """A job that runs in a container. The supervisor's child is then only the engine's client.

    Signals go through the engine, which is slow. So a thread sends them, one at a time.
    """

    _engine_call: threading.Thread | None = None
    _unsent_signal: Signals | None = None
    _is_removed = False

    def stacks(self) -> list[StackDump]:
        container = self._shell.inside
        return container.stacks() if container else []

    def reap(self) -> bool:
        if self.exit_code is None:
            self.exit_code = processes.reap(self._shell.pid)
            self._drain()
        if self.exit_code is None:
            return True
        delay = _SWEEP_EVERY if self._is_engine_busy else 0.0
        self._next_sweep = min(self._next_sweep, time.monotonic() + delay)
        return not self._is_removed

    def ask_to_save(self) -> None:
        self.is_saving = True
        self._next_sweep = time.monotonic()

    def signal(self, number: Signals) -> None:
        if number in (SIGTERM, SIGKILL):
            self._is_killed = number == SIGKILL
            self._next_look_at_launchers = time.monotonic() + _LAUNCHER_PATIENCE
        self._unsent_signal = number
        self._next_sweep = time.monotonic()

    @property
    def _is_engine_busy(self) -> bool:
        return self._engine_call is not None and self._engine_call.is_alive()

    def _sweep(self) -> None:
        if self._is_engine_busy or self._is_removed:
            return
        if self.exit_code is not None or self._is_killed:
            self._engine_call = in_background(self._remove)
        elif self._unsent_signal:
            self._engine_call = in_background(self._send, self._unsent_signal)
        elif self.is_saving:
            self._engine_call = in_background(self._look_after_savers)
        elif time.monotonic() >= self._next_look_at_launchers:
            self._engine_call = in_background(self._kill_stuck_launchers)

    def _kill_stuck_launchers(self) -> None:
        container = self._shell.inside
        assert container
        container.send(self._stuck_launchers(container.describe()), "KILL")

    def _look_after_savers(self) -> None:
        """Signal the savers at the first call, and at later ones look whether they have ended."""
        container = self._shell.inside
        assert container
        if self._savers:
            time.sleep(_ASK_ENGINE_EVERY)
            living = {each.pid for each in container.describe()}
            if living:  # or else the engine has failed to answer, or the container's end is about to be seen
                self._savers = [pid for pid in self._savers if pid in living]
        else:
            found = savers.find(container.describe(), list(self._rank_pids.values()))
            container.send(found.shells, "STOP")
            container.send(found.pids, "TERM")
            self._savers = found.pids
        self.is_saving = bool(self._savers)
        self._loop.wake()

    def _send(self, number: Signals) -> None:
        container = self._shell.inside
        if container and not container.signal(number.name[len("SIG") :]):
            return  # it may not be up yet, so the next sweep tries again
        if self._unsent_signal == number:
            self._unsent_signal = None

    def _remove(self) -> None:
        """Kill the container's processes. Once the engine's client has ended too, remove the container."""
        container = self._shell.inside
        has_client_ended = self.exit_code is not None
        if container:
            container.kill()
        if has_client_ended:
            if container:
                self.kept_results = container.finish()
            self._is_removed = True
        elif processes.start_time(self._shell.pid) == self._shell.started:
            processes.send([self._shell.pid], SIGKILL)
