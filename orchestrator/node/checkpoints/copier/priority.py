"""Keeps a large copy from taking the job's processor time.

The rest of a copier has the job's own priority: on a busy node, it must still link a save before the job deletes it.
"""

from __future__ import annotations

import os
from contextlib import suppress

_NICENESS = 10  # lower still, and a job that uses every core would keep a copy from ever ending
_WORTH_GIVING_WAY = 64 << 20  # bytes; a smaller copy is over within a step or two


def give_way(nbytes: int) -> None:
    """Lower the priority of the calling thread, and of those that it starts, before a copy of so many bytes.

    With autogroups, Linux shares the cores among sessions first, and a nice value counts only within one (sched(7)).
    The job has a session of its own. So the copier takes one too, and gives the nice value to that whole session.
    """
    if nbytes < _WORTH_GIVING_WAY:
        return
    os.nice(max(0, _NICENESS - os.nice(0)))  # on Linux, each thread has a value of its own
    with suppress(OSError):  # the kernel has no autogroups, or allows no change just now; the next copy tries again
        if os.getsid(0) != os.getpid():
            os.setsid()
        with open("/proc/self/autogroup", "w") as autogroup:
            autogroup.write(str(os.nice(0)))
