"""The *hook*: a module that every Python of a job loads, through PYTHONPATH, so that orch can see inside it.

It runs `stacks.py`, for `orch stacks`, and once the job imports torch also `collectives.py`. It never imports torch
itself. It must not be noticed otherwise, so it swallows its own errors and then loads the sitecustomize that it hides.
A Python started with -I or -S, or with PYTHONPATH set afresh, does not load it and is not watched.
"""

import os
import sys

TYPE_CHECKING = False  # to import `typing` would slow every Python's start
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_SUPERVISOR = os.environ.get("ORCH_SUPERVISOR", "")  # the name of its socket and a token, with a space between
_OBJECTS_BETWEEN_SEARCHES = 1_000_000  # more than the import of torch makes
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
    """Sends the supervisor a message, with copies of these file descriptors. It never waits."""
    import _socket  # `socket` would import `enum`, which slows every Python's start

    name, token = _SUPERVISOR.split()
    inbox = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        packed = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)
        inbox.sendmsg([(token + " " + message).encode()], [rights], _socket.MSG_DONTWAIT, "\0" + name)
    finally:
        inbox.close()


def _take_own_output() -> None:
    """Gives a rank pipes of its own, if it writes straight to the job's output, so that its lines can be told apart."""
    if "LOCAL_RANK" not in os.environ:
        return
    if os.environ["ORCH_OUTPUT"].split() != [os.readlink("/proc/self/fd/1"), os.readlink("/proc/self/fd/2")]:
        return
    message = '{"rank": ' + str(int(os.environ["RANK"])) + "}"
    stdout_reader, stdout_writer = os.pipe()
    stderr_reader, stderr_writer = os.pipe()
    try:
        _send(message, (stdout_reader, stderr_reader))
        os.dup2(stdout_writer, 1)
        os.dup2(stderr_writer, 2)
    finally:
        for descriptor in (stdout_reader, stdout_writer, stderr_reader, stderr_writer):
            os.close(descriptor)


class _TorchImportWatcher:
    """An import finder that finds nothing, and starts the watch on collectives when the job imports torch."""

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
        sys.meta_path.insert(0, _TorchImportWatcher())


def _hasten_torchrun() -> None:
    """Spares torchrun's own process its searches for garbage, which every start and restart would wait for.

    It imports all of torch, and frees none of that. The searches are a sixth of its start, and most of its exit.
    """
    if os.path.basename(sys.argv[0]) != "torchrun":
        return
    import atexit
    import gc

    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_SEARCHES)
    os.register_at_fork(after_in_child=lambda: gc.set_threshold(*usual))  # a rank runs the user's code
    atexit.register(gc.freeze)


def _load_hidden() -> None:
    """Takes the hook off the path, and imports the sitecustomize that Python would have found without it."""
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
    for _step in (_offer_stacks, _take_own_output, _await_torch, _hasten_torchrun):
        try:
            _step()
        except Exception:
            pass
    _load_hidden()
