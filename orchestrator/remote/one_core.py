"""Keeps this process on one core while it connects to many nodes and starts them.

Only one thread runs Python at a time. On several cores, each system call hands that turn to a thread on another, which
costs a fifth of a launch. No child must inherit the limit, so `release` comes before any that lives long.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

_FROM_NODES = 16
_SECONDS, _SECONDS_A_NODE = 5.0, 0.15
is_allowed = False  # the command line's process is orch's own; a library's is not
_usual: list[set[int]] = []  # the cores, while it is held to one


def hold(nodes: int) -> None:
    with suppress(OSError, AttributeError):  # macOS has none of this
        if is_allowed and nodes >= _FROM_NODES and not _usual and os.sched_getscheduler(0) == os.SCHED_OTHER:
            core = int(Path("/proc/thread-self/stat").read_text().rpartition(")")[2].split()[36])
            _usual.append(os.sched_getaffinity(0))
            _set({core}, os.SCHED_BATCH)
            timer = threading.Timer(_SECONDS + _SECONDS_A_NODE * nodes, release)
            timer.daemon = True
            timer.start()


def release() -> None:
    """For good."""
    global is_allowed
    is_allowed = False
    for cores in _usual[:]:
        _set(cores, os.SCHED_OTHER)
        _set(cores, os.SCHED_OTHER)  # for the threads that were started meanwhile
    _usual.clear()


def _set(cores: set[int], policy: int) -> None:
    for thread in map(int, os.listdir("/proc/self/task")):
        with suppress(OSError):
            os.sched_setaffinity(thread, cores)
            os.sched_setscheduler(thread, policy, os.sched_param(0))
