"""A supervisor's line to its copier of checkpoints, a process of its own that ends soon after the line closes."""

from __future__ import annotations

import json
import os
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Callable, Iterable, Protocol

from .. import sockets
from ..convert import dumps, from_json
from ..protocol.checkpoints import CopierNews, CopierOrder
from ..protocol.recipes import Recipe
from ..runtime import processes
from . import claims, store
from .loop import Loop

_NICENESS = 10  # lower still, and a job that uses every core would keep it from working at all
_EVERY_ATTEMPT = 1 << 62


class Saves(Protocol):
    """See `checkpoints.saves`."""

    def end(self, succeeded: bool, resumed_from: str) -> bool | None: ...


class CopierLine:
    def __init__(self, line: socket.socket, port: int, saves: Saves) -> None:
        self.saves = saves
        self.news = CopierNews()
        self.port = port  # where it listens to the other copiers
        self._socket = line

    def listen(self, loop: Loop) -> None:
        def hear() -> None:
            with suppress(OSError, ValueError):
                self.news = from_json(CopierNews, json.loads(self._socket.recv(store.MAX_MESSAGE)))
                return
            loop.forget(self._socket.fileno())
            gone = "its copier of checkpoints has gone"
            self.news = replace(self.news, trouble=gone, checkpoint=None, refusal=gone)
            self.news = replace(self.news, attempt=_EVERY_ATTEMPT, begun=_EVERY_ATTEMPT)

        loop.watch(self._socket.fileno(), hear)

    @property
    def is_gone(self) -> bool:
        return self.news.attempt == _EVERY_ATTEMPT

    def tell(self, order: CopierOrder) -> None:
        with suppress(OSError):
            self._socket.send(dumps(order), socket.MSG_DONTWAIT)

    def close(self, loop: Loop) -> None:
        loop.forget(self._socket.fileno())
        self._socket.close()


def start(
    recipe: Recipe,
    work: Callable[[socket.socket, socket.socket], None],
    saves: Saves,
    unneeded: Iterable[socket.socket],
) -> CopierLine:
    """Fork the copier, which does `work` with its listener and its end of the line."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs, sockets.listen(recipe.address, recipe.port + 1) as listener:
        if os.fork():
            return CopierLine(ours, listener.getsockname()[1], saves)
        try:
            for each in (ours, *unneeded, *claims.held.values()):
                each.close()
            processes.adopt_orphans("orch-copier", False)
            os.nice(_NICENESS)
            work(listener, theirs)
        finally:
            os._exit(0)
