"""Reaches checkpoints that only a running container has, by running `disk.py` in there."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from shlex import quote
from typing import Any

from .. import shipping
from ..convert import dumps
from ..protocol import Refusal
from ..protocol.checkpoints import Series
from ..protocol.commands import Outlet
from ..runtime import shell
from . import disk

_SECONDS = 120.0
_TOPICS = ("checkpoints", "commands", "files", "overrides", "pool", "ranks", "runs", "samples", "transfers")
_OWN = ("books", "disk", "formats", "layouts", "listing", "looks", "names", "old_books", "placing", "pointers", "room")
_OTHERS = (
    "checkpoints.stamps",
    "checkpoints.survey",
    "protocol.old_books",
    "convert",
    "frozen",
    "supervise.store",
    "protocol",
)
_MARK = "orch-answer:"
_MAIN = """
import json
from orch_shipped.checkpoints import disk
from orch_shipped.convert import dumps, from_json
series, kind, body = json.loads({request!a})
print({mark!r} + dumps(disk.answer(from_json(disk.Series, series), disk.decode(kind, body))).decode())
"""


def ask(series: Series, request: Any) -> Any:
    """Put a request to the node's disk, by way of the container where that must be."""
    environment = series.inside
    if not environment:
        return disk.answer(series, request)
    as_seen = replace(series, folder=series.seen_as, container=None, inside=None)
    main = _MAIN.format(mark=_MARK, request=dumps([as_seen, type(request).__name__, request]).decode())
    modules = [*_OTHERS, *(f"checkpoints.{name}" for name in _OWN), *(f"protocol.{topic}" for topic in _TOPICS)]
    program = shipping.program(os.path.dirname(shipping.__file__), modules, main)

    said = {outlet: bytearray() for outlet in Outlet}
    bash = shell.Shell(
        environment, [*shell.enter_lines(environment), f"python3 - <<<{quote(program)}"], os.urandom(8).hex()
    )
    try:
        os.close(bash.stdin)
        bash.follow(lambda outlet, data: said[outlet].extend(data), _SECONDS)
        bash.drain(lambda outlet, data: said[outlet].extend(data))
    finally:
        bash.terminate(1.0)
        bash.close()

    _, mark, answer = said[Outlet.STDOUT].decode(errors="replace").rpartition(_MARK)
    if not mark:
        last_words = said[Outlet.STDERR].decode(errors="replace").strip().rpartition("\n")[2]
        raise Refusal(f"{series.seen_as} cannot be used in the container: {last_words or 'no answer'}")
    return disk.decode_reply(request, json.loads(answer))
