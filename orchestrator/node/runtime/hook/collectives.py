"""Tells the supervisor how far this rank has come in its collectives. `sitecustomize` runs it, for torch's users.

A thread polls the counters of PyTorch's Flight Recorder, which costs microseconds. Entries cost milliseconds, with the
GIL held, so they are read rarely. It calls nothing in torch that lets go of the GIL: a thread that takes it back inside
C++ while Python exits aborts the process. The messages are `protocol.ranks.RankNews`. Between two polls, the thread
answers requests for the main thread's stack.
"""

from __future__ import annotations

import _thread
import atexit
import json
import os
import sys
import time
from contextlib import suppress
from typing import Any, Callable

_C10D = "torch.distributed.distributed_c10d"
_RECORDERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # every version knows the second
_POLL, _TELL_EVERY, _ARRIVALS_EVERY = 0.25, 1.0, 4.0
_STILL_AFTER, _STILL_ON_GPU_AFTER = 2.0, 10.0
_SHARE_OF_TIME = 1 / 400  # at most, for reading entries
_MOST_ARRIVALS, _MOST_GROUPS, _MOST_FRAMES, _MOST_ERRORS = 96, 48, 120, 100


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _initialised_c10d() -> Any:
    c10d = sys.modules.get(_C10D)
    return c10d if c10d and hasattr(c10d, "get_rank") and c10d.is_initialized() else None


class RankWatcher:
    def __init__(self, send: Callable[[str], None], stack_writer: Any) -> None:
        self._stack_writer = stack_writer
        self._send, self._main = send, _thread.get_ident()
        self._counters: dict[tuple[str, int], tuple[int, int]] = {}  # enqueued and completed, by recorder and group
        self._looked = self._moved = self._entered_call = self._told = self._sampled = _now()
        self._position: dict[str, Any] | None = None
        self._sampled_count, self._stride, self._cost = 0, 1, 0.0
        self._names: dict[str, str] = {}
        self._groups: dict[str, int] = {}
        self._rank: int | None = None
        self.ended = False

    def run(self) -> None:
        errors = 0
        with suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("orch-watch")  # `runtime/stacks.py` finds the thread by this name
        while errors < _MOST_ERRORS:
            try:
                self._stack_writer.answer_for(_POLL, self._main)
                if self.ended:
                    return
                self._look()
                errors = 0
            except Exception:
                errors += 1

    def _look(self) -> None:
        c10d = _initialised_c10d()
        if not c10d:
            self._looked = _now()
            return
        now, counters = _now(), self._read_counters()
        away, self._looked = now - self._looked, now
        if away > _STILL_AFTER:  # time for which the whole process was suspended is no wait
            self._moved, self._entered_call = self._moved + away, self._entered_call + away
        if counters != self._counters or self._rank is None:
            self._counters, self._moved, self._position = counters, now, None
        self._rank = c10d.get_rank()
        # To read an entry whose GPU work is in flight is to query the GPU. That can block, or spoil a graph capture.
        on_gpu = any(name == "nccl" and enqueued != done for (name, _), (enqueued, done) in counters.items())
        due = not on_gpu and self._arrivals_are_due(now, c10d.get_world_size())
        if not due and now - self._told < _TELL_EVERY:
            return
        self._told = now
        self._read_groups(c10d._world)
        news = {"rank": self._rank, "pid": os.getpid(), "at": now, "groups": self._groups, "recorded": bool(counters)}
        if due:
            news["arrivals"] = self._arrivals(time.time())
        if now - self._moved >= max(_STILL_ON_GPU_AFTER if on_gpu else _STILL_AFTER, self._cost / _SHARE_OF_TIME / 2):
            self._position = self._position or self._read_position()
            news.update(self._position, still=now - self._moved, stack=self._stack(now))
            news["in_call"] = now - self._entered_call
        self._send(json.dumps(news))

    def _dumps(self, entries: bool) -> list[tuple[str, Any]]:
        module = sys.modules["torch._C._distributed_c10d"]
        dumps = {name: getattr(module, function, None) for name, function in _RECORDERS.items()}
        return [(name, json.loads(dump(entries, False))) for name, dump in dumps.items() if dump]

    def _read_counters(self) -> dict[tuple[str, int], tuple[int, int]]:
        return {
            (name, int(group)): (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for name, dump in self._dumps(entries=False)
            for group, status in dump.get("pg_status", {}).items()
        }

    def _read_groups(self, world: Any) -> None:
        """The recorder's own list of members is empty for Gloo. Groups that were split from one may share a name."""
        if len(world.pg_names) != len(self._names):
            found = [(name, world.pg_group_ranks[group]) for group, name in list(world.pg_names.items())]
            self._names = {name: f"{name[-12:]}/{min(ranks)}" for name, ranks in found}
            self._groups = {self._names[name]: len(ranks) for name, ranks in found[:_MOST_GROUPS]}

    def _entries(self) -> list[tuple[str, str, Any]]:
        """Each collective's recorder, group and entry, the oldest first. Sends and receives are numbered apart."""
        began = time.thread_time()
        found = [
            (name, f"{self._names[entry['process_group'][0]]} {name}", entry)
            for name, dump in self._dumps(entries=True)
            for entry in dump.get("entries", ())
            if not entry.get("is_p2p") and entry["process_group"][0] in self._names
        ]
        self._cost = time.thread_time() - began
        return sorted(found, key=lambda each: each[2]["time_created_ns"])

    def _read_position(self) -> dict[str, Any]:
        """Gloo's counters also count sends and receives, so only entries can be compared between ranks."""
        entered, wait = {}, None
        for name, group, entry in self._entries():
            entered[group] = entry["collective_seq_id"]
            enqueued, completed = self._counters.get((name, entry["pg_id"]), (0, 0))
            done = entry["retired"] or entry["state"] == "completed" or (name == "nccl" and enqueued == completed)
            if not done and not wait:
                operation, elements = _kind(entry)
                wait = {"group": group, "number": entered[group], "operation": operation, "elements": elements}
        return {"entered": entered, "wait": wait}

    def _arrivals_are_due(self, now: float, ranks: int) -> bool:
        """At a multiple of a power of two, so that all ranks read the same collectives without a common clock."""
        count = sum(enqueued for enqueued, _ in self._counters.values())
        period = max(_ARRIVALS_EVERY, ranks / 32, self._cost / _SHARE_OF_TIME)
        if ranks < 2 or count // self._stride == self._sampled_count // self._stride:
            return False
        rate = (count - self._sampled_count) / max(now - self._sampled, _POLL)
        self._sampled, self._sampled_count, self._stride = now, count, 1 << int(max(0, rate) * period).bit_length()
        return True

    def _arrivals(self, wall_time: float) -> list[dict[str, Any]]:
        kinds: dict[tuple[str, str, int], dict[int, int]] = {}
        for _, group, entry in self._entries()[-_MOST_ARRIVALS:]:
            age = round((wall_time - entry["time_created_ns"] / 1e9) * 1e4)
            kinds.setdefault((group, *_kind(entry)), {}).setdefault(entry["collective_seq_id"], age)
        most_frequent = sorted(kinds.items(), key=lambda kind: -len(kind[1]))[:16]
        return [
            {"group": group, "operation": operation, "elements": elements, "ages": ages}
            for (group, operation, elements), ages in most_frequent
        ]

    def _stack(self, now: float) -> list[tuple[str, int, str]]:
        frame = self._stack_writer.innermost_frame(self._main)
        # Keeping the frame would keep its tensors. So a flag that only debuggers read tells it from the next call's.
        if frame and "/torch/" in frame.f_code.co_filename:
            self._entered_call = now if frame.f_trace_lines else self._entered_call
            frame.f_trace_lines = False
        else:
            self._entered_call = now
        frames: list[tuple[str, int, str]] = []
        while frame and len(frames) < _MOST_FRAMES:
            frames.append((frame.f_code.co_filename[-200:], frame.f_lineno or 0, frame.f_code.co_name[:60]))
            frame = frame.f_back
        return frames


def _kind(entry: Any) -> tuple[str, int]:
    elements = 0
    for shape in entry["input_sizes"]:
        size = 1
        for length in shape:
            size *= length
        elements += size
    return entry["profiling_name"].rpartition(":")[2][:40], elements


def watch(send: Callable[[str], None], stack_writer: Any) -> None:
    if not any(name in os.environ for name in _SIZES):
        version = getattr(sys.modules.get("torch.version"), "__version__", "").split(".")[:2]
        deprecates_old = [int(part) for part in version if part.isdigit()] >= [2, 13]
        os.environ[_SIZES[not deprecates_old]] = "256"  # old versions record nothing unasked, and new ones 2,000
    watchers = [RankWatcher(send, stack_writer)]

    def in_forked_child() -> None:
        """A rank's child is a data loader. One that was forked before there were ranks may become one."""
        if not _initialised_c10d():
            watchers[0] = RankWatcher(send, stack_writer)
            _start(watchers[0])

    atexit.register(lambda: setattr(watchers[0], "ended", True))
    os.register_at_fork(after_in_child=in_forked_child)
    _start(watchers[0])


def _start(watcher: RankWatcher) -> None:
    try:
        _thread.start_new_thread(watcher.run, ())
    except RuntimeError:
        return  # no more threads are allowed
