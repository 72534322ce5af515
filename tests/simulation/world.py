"""Time, machines, processes and their threads. Blocking code runs in greenlets, so that a seed fixes every order."""

from __future__ import annotations

import dataclasses
import heapq
import random
from collections import Counter
from collections.abc import Callable
from enum import Enum
from math import inf
from typing import Any

import greenlet

AN_INSTANT = 0.02  # what a process gets to act, once it has thawed or a deadline has come
CLOCK_DRIFT = 1.005  # the most that one simulated clock runs faster than another
_MOST_STEPS = 3_000_000


class Broken(BaseException):
    """A promise is broken. It is no `Exception`, so that the product cannot catch it."""

    def __init__(self, promise: str, what: str) -> None:
        super().__init__(f"{promise}: {what}")
        self.promise = promise


class Running:
    """Tells the stand-ins whose code has called them."""

    process: Any = None


def in_brief(value: Any) -> str:
    """Return a value for the trace, without the fields that have their defaults."""
    if isinstance(value, Enum):
        return value.name
    if not dataclasses.is_dataclass(value):
        return str(value)
    fields = [(field.name, getattr(value, field.name), field.default) for field in dataclasses.fields(value)]
    parts = [f"{name}={in_brief(found)}" for name, found, usual in fields if found != usual and found != {}]
    return f"{type(value).__name__}({', '.join(parts)})"


class World:
    def __init__(self, seed: int, trace: bool = False) -> None:
        self.random = random.Random(seed)
        self.now = 0.0
        self.blocked: Counter[tuple[str, str]] = Counter()  # (from, to) -> how many faults block it
        self.lossy: Counter[tuple[str, str]] = Counter()
        self.delayed: Counter[tuple[str, str]] = Counter()  # -> seconds
        self.trace: list[str] | None = [] if trace else None
        self.threads: dict[Thread, None] = {}
        self.is_over = False
        self._queue: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._serial = 0

    def log(self, *words: object) -> None:
        if self.trace is not None and not self.is_over:
            self.trace.append(f"{self.now:8.3f}  " + " ".join(map(in_brief, words)))

    def after(self, seconds: float, work: Callable[..., object], *arguments: Any) -> None:
        self._serial += 1
        heapq.heappush(self._queue, (self.now + seconds, self._serial, work, arguments))

    def travel_time(self, source: str, target: str) -> float | None:
        """Return how long a packet takes that is sent now, or None if it is lost."""
        link = source, target
        if self.blocked.get(link) or (self.lossy.get(link) and self.random.random() < 0.5):
            return None
        return 0.001 + self.random.random() * (0.01 + self.delayed.get(link, 0))

    def run(self, until: float) -> None:
        queue = self._queue
        while queue and queue[0][0] <= until and not self.is_over:
            self.now, _, work, arguments = heapq.heappop(queue)
            work(*arguments)
            if self._serial > _MOST_STEPS:
                raise Broken("P4", "something spins")

    def close(self) -> None:
        """Unwind the threads that still wait, while the stand-ins are in place."""
        self.is_over = True
        while self.threads:
            thread, _ = self.threads.popitem()
            Running.process = thread.process
            thread.throw()


class Machine:
    """A computer. Its clock has a zero and a rate of its own, and its wall clock may be minutes off."""

    def __init__(self, world: World, name: str) -> None:
        self.world = world
        self.name = name
        self.processes: list[Process] = []
        self.freezes = 0
        self.rate = world.random.uniform(0.998, 1.002)
        self.zero = world.random.uniform(1000, 1e5)
        self._wall_zero = 1e9 + world.random.choice([0, 0, world.random.uniform(-500, 500)])

    def clock(self) -> float:
        return self.zero + self.world.now * self.rate

    def wall_time(self) -> float:
        return self._wall_zero + self.world.now * self.rate

    def freeze(self) -> None:
        self.freezes += 1
        for process in list(self.processes):
            process.freeze()

    def thaw(self) -> None:
        self.freezes -= 1
        for process in self.world.random.sample(self.processes, len(self.processes)):
            process.thaw()


class Process:
    """A process. While it is frozen, what reaches it waits. Once it has ended, its threads never run again."""

    def __init__(self, machine: Any) -> None:
        self.machine = machine
        self.world: World = machine.world
        self.name: str = machine.name
        self.pid = self.world.random.getrandbits(40)
        self.is_alive = True
        self.freezes: int = machine.freezes
        self.thawed_at = -inf
        self.holds_gpus = False
        self.announced_restart = 0  # the generation of the `orch restart` that a helper serves
        self.open_files: list[Any] = []  # each is closed when the process ends
        self._waiting: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        machine.processes.append(self)

    def do(self, work: Callable[..., object], *arguments: Any) -> None:
        if self.freezes:
            self._waiting.append((work, arguments))
        elif self.is_alive:
            Running.process = self
            work(*arguments)

    def after(self, seconds: float, work: Callable[..., object], *arguments: Any) -> None:
        """Do the work after so many seconds of its own clock."""
        self.world.after(seconds / self.machine.rate + 1e-6, self.do, work, *arguments)

    def start_thread(self, work: Callable[..., object], *arguments: Any) -> Thread:
        thread = Thread(self, work, arguments)
        self.after(0, thread.begin)
        return thread

    def freeze(self) -> None:
        self.freezes += 1

    def thaw(self) -> None:
        self.freezes = max(0, self.freezes - 1)
        if not self.freezes:
            self.thawed_at = self.world.now
            waiting = self._waiting
            self._waiting = []
            for work, arguments in waiting:
                self.world.after(0, self.do, work, *arguments)

    def end(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self.machine.processes.remove(self)
            for file in list(self.open_files):
                file.close()


class Thread:
    def __init__(self, process: Process, work: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.process = process
        self.waits = 0  # tells a wake-up that is meant for this wait from one for an earlier
        self.is_interrupted = False
        self._work = work
        self._arguments = arguments
        self._greenlet: Any = None

    def begin(self) -> None:
        self._greenlet = greenlet.greenlet(self._run)
        self._greenlet.thread = self
        self.process.world.threads[self] = None
        self._greenlet.switch()

    def _run(self) -> None:
        try:
            self._work(*self._arguments)
        finally:
            self.process.world.threads.pop(self, None)

    def wake(self, wait: int) -> None:
        if wait == self.waits and self._greenlet:
            self.waits += 1
            self._greenlet.switch()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in it."""
        self.is_interrupted = True
        self.process.after(0, self.wake, self.waits)

    def throw(self) -> None:
        self._greenlet.throw()


class Condition:
    """Something that threads wait for."""

    def __init__(self) -> None:
        self._waiters: list[tuple[Thread, int]] = []

    def wait(self, is_met: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `is_met` holds. Returns False after the time-out."""
        if is_met():
            return True
        current = greenlet.getcurrent()
        thread = current.thread
        process = thread.process
        deadline = inf if timeout is None else process.machine.clock() + timeout
        while not is_met():
            left = deadline - process.machine.clock()
            if process.world.is_over:
                raise greenlet.GreenletExit
            if left <= 0:
                return False
            self._waiters.append((thread, thread.waits))
            if left < inf:
                process.after(left, thread.wake, thread.waits)
            current.parent.switch()
            if thread.is_interrupted:
                thread.is_interrupted = False
                raise KeyboardInterrupt
        return True

    def notify(self) -> None:
        waiters = self._waiters
        self._waiters = []
        for thread, wait in waiters:
            if wait == thread.waits:
                thread.process.after(0, thread.wake, wait)


def sleep(seconds: float) -> None:
    Condition().wait(bool, seconds)
