"""Time, and the network between machines."""

import heapq
import random
from collections import Counter
from math import inf


class World:
    def __init__(self, seed, trace=False):
        self.random = random.Random(seed)
        self.now = 0.0
        self.blocked = Counter()  # (from, to) -> how many faults block it
        self.lossy = Counter()
        self.delayed = Counter()  # -> seconds
        self.trace = [] if trace else None
        self._queue, self._serial = [], 0

    def log(self, *words):
        if self.trace is not None:
            self.trace.append(f"{self.now:8.3f}  " + " ".join(map(str, words)))

    def after(self, seconds, work, *arguments):
        self._serial += 1
        heapq.heappush(self._queue, (self.now + seconds, self._serial, work, arguments))

    def spawn(self, machine, steps, value=None):
        """`steps` is a generator that yields seconds to sleep, or a function that is given the way to resume it."""
        try:
            wait = steps.send(value)
        except StopIteration:
            return
        if callable(wait):
            wait(lambda result: self.after(0, machine.do, self.spawn, machine, steps, result))
        else:
            self.after(wait, machine.do, self.spawn, machine, steps)

    def send(self, source, target, work, *arguments):
        link = source.name, target.name
        if self.blocked.get(link) or (self.lossy.get(link) and self.random.random() < 0.5):
            return
        takes = 0.001 + self.random.random() * (0.01 + self.delayed.get(link, 0))
        self.after(takes, target.do, target.receive, dict(source.news), work, arguments)

    def run(self, until, check=None):
        """Takes every step up to that time. `check` sees what each step has left, just before the next is taken."""
        queue = self._queue
        while queue and queue[0][0] <= until:
            self.now, _, work, arguments = heapq.heappop(queue)
            if check:
                check()
            work(*arguments)


class Machine:
    """A computer, or one process of it. While it is frozen, what reaches it waits."""

    def __init__(self, world, name, like=None):
        self.world, self.name = world, name
        self.alive, self.frozen, self._waiting = True, 0, []
        chance = world.random
        self._zero, self._rate = (
            (like._zero, like._rate) if like else (chance.uniform(1, 1e5), chance.uniform(0.998, 1.002))
        )
        self.epoch = like.epoch if like else 1e9 - self._zero + chance.choice([0, 0, chance.uniform(-500, 500)])
        self._alarm = inf
        # All that this computer can know of each job, from the messages that it has had. Under the job is the last
        # moment at which its supervisor was alive and not stopping; under `(job, "ended")`, one at which it was dead.
        self.news = like.news if like else {}
        self.thawed_at = -inf
        self._frozen_at = 0.0
        self._frozen_for = 0.0

    def clock(self):
        return self._zero + self.world.now * self._rate

    def wall_time(self):
        return self.epoch + self.clock()

    def do(self, work, *arguments):
        if self.frozen:
            self._waiting.append((work, arguments))
        elif self.alive:
            work(*arguments)

    def receive(self, news, work, arguments):
        """Takes a message, and with it all that its sender knew."""
        for subject, moment in news.items():
            if moment > self.news.get(subject, -inf):
                self.news[subject] = moment
        work(*arguments)

    def time_awake(self):
        """Reads a clock that stands still during a freeze."""
        return self.world.now - self._frozen_for

    def freeze(self):
        if not self.frozen:
            self._frozen_at = self.world.now
        self.frozen += 1

    def thaw(self):
        self.frozen -= 1
        if not self.frozen:
            self.thawed_at = self.world.now
            self._frozen_for += self.world.now - self._frozen_at
        waiting, self._waiting = self._waiting, []
        for work, arguments in waiting:
            self.do(work, *arguments)

    def wake_at(self, due):
        """Has `on_time` called at that reading of its clock, or earlier."""
        if due < self._alarm:
            self._alarm = due
            self.world.after(max(0.0, (due - self.clock()) / self._rate) + 1e-7, self.do, self._ring, due)

    def _ring(self, due):
        if due == self._alarm:
            self._alarm = inf
            self.on_time()
