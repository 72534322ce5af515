"""Threads that are used again. Work never waits for one, and none keeps the process alive."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

Work = Callable[[], object]
_IDLE_SECONDS = 2.0
_idle: list[SimpleQueue[Work]] = []  # the latest is taken first, so that those not needed end

os.register_at_fork(after_in_child=_idle.clear)


def start(work: Work) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Work]) -> None:
    while True:
        try:
            work = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with suppress(ValueError):  # it was taken just now, and its work is on the way
                _idle.remove(inbox)
                return
            continue
        work()
        del work
        _idle.append(inbox)
