"""Reaches a node's disk. Where only a running container has the checkpoints, it runs `handlers.py` in there."""

from __future__ import annotations

import ast
import json
import os
from dataclasses import replace
from functools import lru_cache
from importlib.util import resolve_name
from shlex import quote
from typing import Any

from ... import shipping
from ...convert import dumps
from ...protocol import Refusal
from ...protocol.commands import Environment, Outlet
from ...protocol.series import Series
from ...runtime import shell
from . import handlers

_TIMEOUT = 120.0
_NODE_FOLDER = os.path.dirname(shipping.__file__)
_ANSWER_PREFIX = "orch-answer:"  # a login script or the container's entry point may print before it
_MAIN = """
import json
from orch_shipped.checkpoints.disk import handlers
from orch_shipped.convert import dumps, from_json
series, kind, body = json.loads({request!a})
print({prefix!r} + dumps(handlers.answer(from_json(handlers.Series, series), handlers.decode(kind, body))).decode())
"""


def ask(series: Series, request: Any) -> Any:
    """Put a request to the node's disk, by way of the container where that must be."""
    if not series.inside:
        return handlers.answer(series, request)

    as_seen = replace(series, folder=series.seen_as, container=None, inside=None)
    main = _MAIN.format(prefix=_ANSWER_PREFIX, request=dumps([as_seen, type(request).__name__, request]).decode())
    stdout, stderr = _run_python(series.inside, shipping.program(_NODE_FOLDER, _modules_to_ship(), main))

    _, prefix, answer = stdout.rpartition(_ANSWER_PREFIX)
    if not prefix:
        last_line = stderr.strip().rpartition("\n")[2]
        raise Refusal(f"{series.seen_as} cannot be used in the container: {last_line or 'no answer'}")
    return handlers.decode_reply(request, json.loads(answer))


def _run_python(environment: Environment, program: str) -> tuple[str, str]:
    """Run a Python program in the environment, and return its standard output and standard error."""
    output = {outlet: bytearray() for outlet in Outlet}
    lines = [*shell.enter_lines(environment), f"python3 - <<<{quote(program)}"]
    bash = shell.Shell(environment, lines, os.urandom(8).hex())
    try:
        os.close(bash.stdin)
        bash.follow(lambda outlet, data: output[outlet].extend(data), _TIMEOUT)
        bash.drain(lambda outlet, data: output[outlet].extend(data))
    finally:
        bash.terminate(1.0)
        bash.close()
    return output[Outlet.STDOUT].decode(errors="replace"), output[Outlet.STDERR].decode(errors="replace")


@lru_cache(maxsize=None)
def _modules_to_ship() -> list[str]:
    """Return `handlers` and all modules of this package that its import loads."""
    modules = ["checkpoints.disk.handlers"]
    for module in modules:  # the list grows meanwhile
        for imported in _imports_of(module):
            if imported not in modules and os.path.isfile(_source_path(imported)):
                modules.append(imported)
    return modules


def _imports_of(module: str) -> list[str]:
    """Return the dotted names that a module's relative imports mention. Some are classes or functions."""
    path = _source_path(module)
    with open(path, encoding="utf-8") as file:
        statements = ast.parse(file.read()).body
    package = os.path.dirname(os.path.relpath(path, os.path.dirname(_NODE_FOLDER))).replace("/", ".")
    imported = []
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.level:
            base = resolve_name("." * statement.level + (statement.module or ""), package)
            imported += [base, *(f"{base}.{alias.name}" for alias in statement.names)]
    return [name.partition(".")[2] for name in imported if "." in name]


def _source_path(module: str) -> str:
    path = os.path.join(_NODE_FOLDER, *module.split("."))
    return f"{path}/__init__.py" if os.path.isdir(path) else f"{path}.py"
