"""Finds what looks like a checkpoint where `path` does not, so that a wrong pattern is noticed while the job runs."""

from __future__ import annotations

import os
import re
from collections import deque
from contextlib import suppress

from ...protocol.series import Series
from ..manifests import names

_LIKE_A_CHECKPOINT = re.compile(r"(?i)(checkpoint|ckpt|ck|step|iter|epoch)\D{0,2}[0-9]|\.ckpt$|[0-9]\.pth?$")
# In the checkpoints' own folder, less is enough.
_LIKE_A_SAVE = re.compile(
    r"(?i)(model|save|snapshot|weights)\D{0,2}[0-9]|^[0-9]{1,7}$|(checkpoint|ckpt).?la(te)?st|\.(pth?|safetensors)$"
)
_MOST_ENTRIES = 5000
_DEEPEST = 4


def find(series: Series, since_ns: int) -> str:
    """Return the path of a likely checkpoint that is newer than `since_ns` and fits no pattern; empty if none is."""
    folders = deque((top, 0) for top in (series.folder, os.path.dirname(series.folder), series.workdir) if top)
    seen: set[str] = set()
    while folders and len(seen) < _MOST_ENTRIES:
        folder, depth = folders.popleft()
        if series.workdir.startswith(os.path.join(folder, "")) and folder != series.folder:
            continue  # above the workdir lies other runs' work
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.path in seen or not names.fits_part("*", entry.name) or len(seen) >= _MOST_ENTRIES:
                    continue
                seen.add(entry.path)
                name = os.path.relpath(entry.path, series.folder)
                if _looks_saved(series, name):
                    is_matched = names.oldest_first(series.pattern, [name])
                    if entry.stat(follow_symlinks=False).st_mtime_ns >= since_ns and not is_matched:
                        return entry.path
                elif entry.is_dir(follow_symlinks=False) and depth < _DEEPEST:
                    folders.append((entry.path, depth + 1))
    return ""


def _looks_saved(series: Series, name: str) -> bool:
    """True if this path, from the checkpoints' folder, is named like a checkpoint."""
    last_part = os.path.basename(name)
    if last_part.endswith((".log", ".txt", ".png", ".pyc")):
        return False
    is_in_own_folder = series.folder != series.workdir and not name.startswith("../")
    is_deep_enough = name.count("/") >= series.pattern.count("/")
    if is_in_own_folder and is_deep_enough and _LIKE_A_SAVE.search(last_part):
        return True
    return bool(_LIKE_A_CHECKPOINT.search(last_part))
