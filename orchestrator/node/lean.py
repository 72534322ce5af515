"""The little that a launch needs of json, socket, threading and shlex, straight from CPython's C modules.

Importing those four, with the re, enum and collections behind them, costs a node more than starting Python does, and
more than all of its work for a launch. Code that is not on the launch path uses the ordinary modules.
"""

from __future__ import annotations

import _json
import _socket
import _thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, Callable
else:
    import _signal as signal

__all__ = ["Event", "Lock", "RLock", "Socket", "Thread", "dumps", "loads", "quote", "signal"]

Lock = _thread.allocate_lock
RLock = _thread.RLock


class _Plainly:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


def _refuse(value: object) -> None:
    raise TypeError(f"{type(value).__name__} is not JSON")


def dumps(value: Any) -> bytes:
    encoder: Any = _json.make_encoder
    encode = encoder(None, _refuse, _json.encode_basestring_ascii, None, ":", ",", False, False, True)
    return "".join(encode(value, 0)).encode()


def loads(data: bytes) -> Any:
    """Raises ValueError for what is not JSON."""
    if not data:  # as at the end of a connection, which is too common to import json for
        raise ValueError("nothing")
    scanner: Any = _json.make_scanner
    try:
        text = data.decode()
        value, end = scanner(_Plainly)(text, 0)
        if end == len(text):
            return value
    except Exception:
        pass  # white space around it, or a mistake: the real thing knows which
    import json

    return json.loads(data)


def quote(text: str) -> str:
    """As one word of a shell."""
    return "'" + text.replace("'", "'\\''") + "'"


class Socket(_socket.socket):
    def __enter__(self) -> Socket:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def accept(self) -> Socket:
        return Socket(self.family, self.type, self.proto, self._accept()[0])  # type: ignore[attr-defined]


class Event:
    """Set once, and never cleared."""

    def __init__(self) -> None:
        self._unset, self._first = Lock(), Lock()
        self._unset.acquire()

    def set(self) -> None:
        if self._first.acquire(False):
            self._unset.release()

    def is_set(self) -> bool:
        return self._first.locked()

    def wait(self, timeout: float | None = None) -> bool:
        if self._unset.acquire(True, -1 if timeout is None else max(0.0, timeout)):
            self._unset.release()
        return self.is_set()


class Thread:
    """Starts at once, and does not keep the process alive."""

    def __init__(self, work: Callable[..., object], *arguments: Any) -> None:
        self.ended = Event()
        _thread.start_new_thread(self._run, (work, arguments))

    def _run(self, work: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            work(*arguments)
        finally:
            self.ended.set()
