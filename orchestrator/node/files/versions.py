"""The **version** of a file: a text that changes whenever the file does. It has the ctime, which no program can set."""

from __future__ import annotations

import os
import time
from typing import Sequence

from ..protocol.files import ReadVersions
from ..rpc.helper import Call
from . import trees

_FINE_TICK = 0.02  # seconds between two times that a file system can tell apart
_COARSE_TICK = 2.0  # the same, where it keeps no fractions of a second
_SECOND = 10**9


def has_just_changed(ctime_ns: int) -> bool:
    """True for a file that was written so lately that another write might leave no trace in its times."""
    tick = _FINE_TICK if ctime_ns % _SECOND else _COARSE_TICK
    return time.time() - ctime_ns / _SECOND <= tick


def version_of(status: os.stat_result | trees.Status) -> str:
    """Return a file's version, or nothing if it has just changed. Call it before the file is read."""
    if has_just_changed(status.st_ctime_ns):
        return ""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def read(call: Call, request: ReadVersions) -> list[str]:
    return of_files(trees.absolute(*request.folder), request.places)


def of_files(folder: str, places: Sequence[str]) -> list[str]:
    """Return the version of each file, or nothing for one that has none. Relative places start at the folder."""
    found = [_look(os.path.join(folder, place)) for place in places]
    if all(found):
        return found
    time.sleep(_FINE_TICK)  # a file that was just written has a version after this
    return [version or _look(os.path.join(folder, place)) for place, version in zip(places, found)]


def _look(place: str) -> str:
    try:
        status = os.stat(place)
    except OSError:
        return ""
    # SquashFS, sshfs and the like keep no ctime, and show the mtime in its place, in whole seconds.
    if status.st_ctime_ns == status.st_mtime_ns and status.st_ctime_ns % _SECOND == 0:
        return ""
    return version_of(status)
