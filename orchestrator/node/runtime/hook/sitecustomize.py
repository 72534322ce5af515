"""Loaded by every Python of a job, through PYTHONPATH. It runs `stacks.py`, for `orch stacks`, and if the job imports
torch, also `collectives.py`.

It must never be noticed otherwise, so it swallows its own errors and then loads the sitecustomize that it hides.
"""

import os
import sys

TYPE_CHECKING = False  # to import `typing` would slow every Python's start
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_SUPERVISOR = os.environ.get("ORCH_SUPERVISOR", "")
_stack_writer = None


def _run_file(name: str) -> "dict[str, Any]":
    """Runs one of the hook's files, and returns what it defines. An import would take a name that the job may use."""
    path = os.path.join(_HERE, name + ".py")
    names = {"__name__": "orch_" + name}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), names)
    return names


def _offer_stacks() -> None:
    global _stack_writer
    _stack_writer = _run_file("stacks")["StackWriter"]()
    _stack_writer.catch_signals()


def _send(message: str, descriptors: "tuple[int, ...]" = ()) -> None:
    """To the supervisor. It never waits."""
    import _socket

    name, token = _SUPERVISOR.split()
    inbox = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, b"".join(end.to_bytes(4, sys.byteorder) for end in descriptors)
        inbox.sendmsg([(token + " " + message).encode()], [rights], _socket.MSG_DONTWAIT, "\0" + name)
    finally:
        inbox.close()


def _take_own_output() -> None:
    """A rank that writes straight to the job's output gets pipes of its own, so that its lines can be told apart."""
    if "LOCAL_RANK" not in os.environ:
        return
    if os.environ["ORCH_OUTPUT"].split() != [os.readlink("/proc/self/fd/1"), os.readlink("/proc/self/fd/2")]:
        return
    message, pipes = '{"rank": ' + str(int(os.environ["RANK"])) + "}", [os.pipe(), os.pipe()]
    try:
        _send(message, (pipes[0][0], pipes[1][0]))
        os.dup2(pipes[0][1], 1)
        os.dup2(pipes[1][1], 2)
    finally:
        for end in pipes[0] + pipes[1]:
            os.close(end)


class _TorchNoticer:
    """An import finder that finds nothing."""

    waiting = True

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch._C" and self.waiting:
            self.waiting = False
            try:
                _run_file("collectives")["watch"](_send, _stack_writer)
            except Exception:
                pass


def _await_torch() -> None:
    if _SUPERVISOR and os.environ.get("ORCH_WATCH_COLLECTIVES", "").lower() not in ("0", "off", "false", "no"):
        sys.meta_path.insert(0, _TorchNoticer())


def _load_hidden() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    for _step in (_offer_stacks, _take_own_output, _await_torch):
        try:
            _step()
        except Exception:
            pass
    _load_hidden()
