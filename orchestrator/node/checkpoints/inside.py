"""Looks at checkpoints that only a running container has, by running `disk.look` in there."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from shlex import quote

from .. import shipping
from ..convert import dumps, from_json
from ..protocol import Refusal
from ..protocol.checkpoints import Holding, Series
from ..protocol.commands import Environment, Outlet
from ..runtime import shell

_SECONDS = 120.0
_TOPICS = ("checkpoints", "commands", "files", "overrides", "pool", "ranks", "runs", "samples", "transfers")
_MODULES = ("checkpoints.disk", "checkpoints.names", "convert", "frozen", "supervise.store", "protocol")
_MARK = "orch-holding:"
_MAIN = """
import json
from orch_shipped.checkpoints.disk import Series, look
from orch_shipped.convert import dumps, from_json
print({mark!r} + dumps(look(from_json(Series, json.loads({series!a})))).decode())
"""


def look(series: Series, environment: Environment) -> Holding:
    as_seen = replace(series, folder=series.seen_as, container=None)
    main = _MAIN.format(mark=_MARK, series=dumps(as_seen).decode())
    modules = [*_MODULES, *(f"protocol.{topic}" for topic in _TOPICS)]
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
        raise Refusal(f"{series.seen_as} cannot be listed in the container: {last_words or 'no answer'}")
    return from_json(Holding, json.loads(answer))
