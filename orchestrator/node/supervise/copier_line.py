"""A supervisor's line to its copier of checkpoints, a process of its own that ends soon after the line closes."""

from __future__ import annotations

import json
import os
import signal
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Callable, Iterable, Protocol

from .. import sockets
from ..convert import dumps, from_json
from ..protocol.copying import CopierNews, CopierOrder
from ..protocol.recipes import Recipe
from ..runtime import processes
from . import claims, store
from .loop import Loop

_EVERY_ATTEMPT = 1 << 62  # stands in the news of a copier that has gone, so that no attempt waits for it


class Saves(Protocol):
    """The part of `checkpoints.saves.SaveWatch` that a supervisor uses. That module is loaded only where needed."""

    def end(self, succeeded: bool, resumed_from: str) -> bool | None: ...


class CopierLine:
    """The supervisor's connection to its copier. `news` is what the copier said last."""

    def __init__(self, line: socket.socket, port: int, saves: Saves) -> None:
        self.saves = saves
        self.news = CopierNews()
        self.port = port  # where it listens to the other copiers
        self._socket = line

    def listen(self, loop: Loop) -> None:
        """Have the loop keep `news` up to date."""
        loop.watch(self._socket.fileno(), lambda: self._read(loop))

    def _read(self, loop: Loop) -> None:
        try:
            self.news = from_json(CopierNews, json.loads(self._socket.recv(store.MAX_MESSAGE)))
        except (OSError, ValueError):  # an empty message, which is no JSON, means that the copier has ended
            loop.forget(self._socket.fileno())
            gone = "its copier of checkpoints has gone"
            self.news = replace(
                self.news, trouble=gone, checkpoint=None, refusal=gone, attempt=_EVERY_ATTEMPT, begun=_EVERY_ATTEMPT
            )

    @property
    def is_gone(self) -> bool:
        return self.news.attempt == _EVERY_ATTEMPT

    def tell(self, order: CopierOrder) -> None:
        """Send an order without waiting. A copier that is behind or gone misses it."""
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
            signal.signal(signal.SIGTERM, lambda *_: None)  # in a shutdown, the job's last save is still to be copied
            work(listener, theirs)
        finally:
            os._exit(0)
