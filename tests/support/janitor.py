"""Finds the processes of a test cluster and, run as a script, removes the cluster once its owner is gone.

A process belongs to a cluster if it is in one of its network namespaces, has its HOME in the cluster's
folder, or descends from such a process. Names play no part.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    command: str


def members(namespaces=(), folder=None):
    """Live processes in the `namespaces` (as /proc names them) or at home in `folder`, and their descendants."""
    found, others = {}, {}
    for proc in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if process := _describe(proc):
                inside = os.readlink(proc / "ns/net") in namespaces or (folder and _at_home(proc, folder))
                (found if inside else others)[process.pid] = process
    while children := [pid for pid, process in others.items() if process.parent in found]:
        found.update({pid: others.pop(pid) for pid in children})
    return list(found.values())


def _describe(proc):
    head, _, tail = (proc / "stat").read_text(errors="replace").rpartition(")")
    if not tail or tail.split()[0] in "ZX":
        return None
    command = (proc / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace").strip()
    return Process(int(proc.name), int(tail.split()[1]), head.partition("(")[2], command)


def _at_home(proc, folder):
    prefix = os.fsencode(f"HOME={folder}/")
    return any((entry + b"/").startswith(prefix) for entry in (proc / "environ").read_bytes().split(b"\0"))


def kill_all(find):
    """Kill what `find` lists until it lists nothing. All are frozen first, so none sees another die."""
    deadline = time.monotonic() + 30
    while (processes := find()) and time.monotonic() < deadline:
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(process.pid, number)
        time.sleep(0.01)


def main(folder):
    """Each line of input is a process that holds a namespace; the end of input is the end of the cluster."""
    namespaces = set()
    for line in sys.stdin:
        with contextlib.suppress(OSError):
            # Left open: the kernel reuses a namespace's number as soon as nothing refers to it.
            descriptor = os.open(f"/proc/{int(line)}/ns/net", os.O_RDONLY)
            namespaces.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    with contextlib.suppress(OSError):
        namespaces.discard(os.readlink("/proc/self/ns/net"))
    kill_all(lambda: members(namespaces, folder))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
