"""Reads a checkpoint into the kernel's cache while the job starts, so that its loading waits less for the disk."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ... import sysfs
from ...protocol.series import Series
from ..manifests import fileinfo, names
from . import listing

_LONGEST = 15.0  # seconds; by then the job may be loading, and it knows better which files it needs
_SHARE_OF_MEMORY = 0.25  # of what is available
_PIECE = 16 << 20


def read_ahead(series: Series, name: str) -> int:
    """Read as much of a checkpoint as time and memory allow, and return how many bytes that was."""
    deadline = time.monotonic() + _LONGEST
    top = os.path.join(series.folder, name)
    done = 0
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # the job will meet the same error, and tell of it
        most = int(_available_memory() * _SHARE_OF_MEMORY)
        for path, info in listing.files_under(series, top).items():
            if not fileinfo.is_file(info):
                continue
            with open(names.job_path(top, path), "rb") as file:
                for offset in range(0, info.size, _PIECE):
                    if done >= most or time.monotonic() >= deadline:
                        return done
                    done += os.sendfile(nowhere.fileno(), file.fileno(), offset, _PIECE)
    return done


def _available_memory() -> int:
    kibibytes, _, _ = sysfs.pairs("/proc/meminfo", ":").get("MemAvailable", "0").partition(" ")
    return int(kibibytes) << 10
