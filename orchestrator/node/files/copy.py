"""Lists what `orch copy` sends, on the machine that has the files."""

from __future__ import annotations

import os

from .. import private
from ..protocol.files import ListToCopy, ToCopy
from ..rpc.helper import Call
from . import fetch, links, trees


def listing(call: Call, request: ListToCopy) -> ToCopy | None:
    fetch.reclaim(None, None, request.path)
    return to_copy(None, request.path, request.contents)


def to_copy(workdir: str | None, path: str, contents: bool) -> ToCopy | None:
    """Lists the path without its private files, and with links that will work in the copy. A named file is sent."""
    found = fetch.found(workdir, path, contents)
    if found is None:
        return None
    named = trees.absolute(workdir, path)
    if os.path.isfile(named):
        return ToCopy(found, held_back=[])
    sent = {os.path.realpath(place): entry.path for place, entry in found if entry.kind != trees.LINK}
    if contents:
        sent[os.path.realpath(named)] = ""
    result = ToCopy(files=[], held_back=[])
    for place, entry in found:
        if entry.kind == trees.LINK:
            entry = links.portable(place, entry, sent, has_top_name=not contents)
        if entry.kind == trees.FILE and private.is_private(place):
            result.held_back.append(entry.path)
        else:
            result.files.append((place, entry))
    return result
