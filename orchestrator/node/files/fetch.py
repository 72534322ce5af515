"""The sending end of a copy: lists files of this node, and streams them."""

from __future__ import annotations

import glob
import os
import re
from contextlib import closing
from typing import Callable

from ..protocol import Refusal
from ..protocol.commands import Container
from ..protocol.files import Entry, HashFiles, ListFiles, SendFiles
from ..rpc.helper import Call
from ..runtime import ownership
from . import batches, direct, trees


def listing(call: Call, request: ListFiles) -> list[tuple[str, Entry]] | None:
    reclaim(request.container, request.workdir, request.path)
    return found(request.workdir, request.path, request.contents, lambda: not call.cancelled.is_set())


def reclaim(container: Container | None, workdir: str | None, path: str) -> None:
    """Gives the login what containers wrote at the path, which may be a pattern."""
    before_pattern = re.sub(r"[^/]*[*?[].*", "", path)
    ownership.reclaim(container, [trees.absolute(workdir, before_pattern)])


def found(
    workdir: str | None, path: str, contents: bool, goes_on: Callable[[], bool] = lambda: True
) -> list[tuple[str, Entry]] | None:
    """List what a path or pattern names, or return None if nothing matches. It gives up once `goes_on` is false."""
    sources = _sources(workdir, path)
    found = []
    for source in sources:
        name = "" if contents and os.path.isdir(source) else os.path.basename(os.path.normpath(source))
        top = trees.describe(source, name, follow=True)
        if top and name:
            found.append((source, top))
        if top and top.kind == trees.FOLDER:
            for item in trees.walk(source, name, lambda place, entry: goes_on()):
                found.append(item)
                if len(found) > trees.MAX_ENTRIES:
                    raise Refusal(f"{path} holds more than {trees.MAX_ENTRIES} files", "Name a part, or an archive.")
    if len({entry.path for _, entry in found}) < len(found):
        raise Refusal(f"{path} matches several files of the same name", "Name the folder that holds them all.")
    return found if sources else None


def _sources(workdir: str | None, path: str) -> list[str]:
    """Return the path itself if it exists, and else what it matches as a pattern."""
    place = trees.absolute(workdir, path)
    if os.path.exists(place):
        return [place]
    pattern = os.path.join(glob.escape(trees.absolute(workdir)), os.path.expanduser(path))
    return sorted(filter(os.path.exists, glob.glob(pattern)))


def digests(call: Call, request: HashFiles) -> list[str | None]:
    folder = trees.absolute(*request.folder)
    hashed = []
    for place in request.places:
        if call.cancelled.is_set():
            break
        hashed.append(digest_if_readable(folder, place))
    return hashed


def digest_if_readable(folder: str, place: str) -> str | None:
    try:
        return trees.digest(os.path.join(folder, place))
    except OSError:
        return None


def send(call: Call, request: SendFiles) -> None:
    if request.link:  # the controller stops this by closing the link
        with closing(direct.take(request.link)) as link:
            link.send(batches.read(request.places, request.starts))
        return
    for pieces, blob in batches.read(request.places, request.starts):
        if call.cancelled.is_set():
            return
        call.emit(pieces, blob)
