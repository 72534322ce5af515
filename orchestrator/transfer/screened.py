"""Remembers which of a project's files were found not to be private, and their digests, so that they are read once."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator import files
from orchestrator.node import private
from orchestrator.node.files import long_json, trees, versions
from orchestrator.transfer import contents


def key_of(place: str, status: trees.Status) -> str:
    """Name this version of the file. The place counts, as it can make a file private. Empty for one just written."""
    version = versions.version_of(status)
    return f"{version}:{zlib.crc32(os.fsencode(place)):x}" if version else ""


def record_path(project: str, paths: Sequence[str], kind: str) -> Path:
    """Return the place of a record that holds for these paths in `sync`, and for today's rules of what is private."""
    name = hashlib.sha256(ascii((paths, private.RULES_VERSION)).encode()).hexdigest()[:16]
    return contents.folder().parent / "digests" / f"{project}-{kind}-{name}.json"


class Screened:
    """The files of the last snapshot that had these paths in `sync`, and of the one that is being taken."""

    def __init__(self, project: str, paths: Sequence[str]) -> None:
        self._path = record_path(project, paths, kind="screened")
        self._earlier: dict[str, str] = {}  # digests by key
        self._now: dict[str, str] = {}
        self._has_news = False
        with suppress(OSError, ValueError, TypeError), open(self._path, encoding="ascii") as file:
            self._earlier = dict(json.load(file))

    def recall(self, key: str) -> str:
        """Return the digest of a file that has been screened, and else nothing."""
        digest = self._earlier.pop(key, None) or self._now.get(key)
        if not isinstance(digest, str):
            return ""
        self._now[key] = digest
        return digest

    def remember(self, key: str, digest: str) -> None:
        if key and self._now.get(key) != digest:
            self._now[key] = digest
            self._has_news = True

    def save(self) -> None:
        with suppress(OSError):  # it only saves time
            if self._has_news:
                files.make_private_dir(self._path.parent)
                contents.write_whole(self._path, long_json.list_parts(self._now.items()))
