"""Which runs a workdir is ready for. A restart of such a run finds the folder as its job left it.

The marks are empty folders in the workdir itself, so they go when it is deleted, and all nodes that share it see them.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Iterable

from ..supervise import store
from .trees import BOOKS

HALF_WRITTEN = "no-run-yet"  # stands for a run while files are being replaced, so that a broken sync leaves a mark


def _folder(root: str) -> str:
    return os.path.join(root, BOOKS, "synced-for")


def runs(root: str) -> set[str]:
    return set(store.names(_folder(root)))


def add(root: str, run: str) -> None:
    with suppress(OSError):
        os.makedirs(os.path.join(_folder(root), run))


def remove(root: str, gone: Iterable[str]) -> None:
    for run in gone:
        with suppress(OSError):
            os.rmdir(os.path.join(_folder(root), run))
    with suppress(OSError):
        os.rmdir(_folder(root))  # if it is empty
