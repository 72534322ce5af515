"""How a playbook's progress and results look. Hosts with the same result share a line."""

import difflib
import json
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from orchestrator.cli.views import console
from orchestrator.cli.views.console import paint, reporter
from orchestrator.hosts import fold
from orchestrator.playbook.model import NOT_SUPPORTED, Result, Task, status_of
from orchestrator.playbook.runner import PlayObserver
from orchestrator.text import decode, duration

_STYLES = {
    "ok": "green",
    "changed": "yellow",
    "skipped": "dim",
    "ignored": "blue",
    "failed": "bold red",
    "unreachable": "bold red",
}
_TAIL = 20
_LONGEST_LINE = 1 << 14


class PlayView(PlayObserver):
    def __init__(self, *, verbose: bool, as_json: bool, check: bool) -> None:
        self._verbose, self._as_json, self._check = verbose, as_json, check
        self._lock = threading.Lock()
        self._play = self._heading = ""
        self._running: list[str] = []
        self._partial: dict[str, bytes] = {}
        self._followed: str | None = None
        self._took = 0.0
        self._tasks: list[dict[str, Any]] = []
        self.met_unsupported = False

    def play(self, name: str, hosts: Sequence[str]) -> None:
        where = fold(hosts) if hosts else "no hosts"
        self._print([""] * bool(self._play) + [f"{paint(name, 'bold')}  {paint(f'({where})', 'dim')}"])
        self._play = name

    @contextmanager
    def task(self, name: str, hosts: Sequence[str]) -> Iterator[None]:
        self._running, self._partial, self._followed = list(hosts), {}, None
        self._heading, began = name, time.monotonic()
        with reporter.phase(name):
            yield
        self._took = time.monotonic() - began

    def output(self, host: str, data: bytes) -> None:
        """Shows one host at a time: all run the same thing, and their lines would be so many repeats."""
        with self._lock:
            *lines, rest = (self._partial.get(host, b"") + data).split(b"\n")
            self._partial[host] = rest[-_LONGEST_LINE:]
            if self._followed not in self._running:
                self._followed = host
            if host != self._followed:
                return
            if lines:
                heading, self._heading = [paint(f"  {self._heading}", "dim", sys.stderr)] * bool(self._heading), ""
                shown = [paint(f"    {host} | {_last_drawn(decode(line))}", "dim", sys.stderr) for line in lines]
                reporter.write("\n".join(heading + shown))
            reporter.progress(f"{host} | {_last_drawn(decode(rest))}" if rest.strip() else self._waiting())

    def finished(self, host: str) -> None:
        with self._lock:
            self._running.remove(host)
            reporter.progress(self._waiting())

    def _waiting(self) -> str:
        running = self._running
        return f"on {fold(running) if len(running) <= 8 else f'{len(running)} nodes'}" if running else ""

    def results(self, name: str, task: Task, results: dict[str, Result], ignored: set[str]) -> None:
        outcomes = (one for result in results.values() for one in result.get("results", [result]))
        self.met_unsupported |= any(one.get("failed") and NOT_SUPPORTED in str(one.get("msg")) for one in outcomes)
        statuses = {host: "ignored" if host in ignored else status_of(result) for host, result in results.items()}
        if self._as_json:
            public = {
                host: {} if task.module == "setup" and statuses[host] == "ok" else results[host] for host in results
            }
            nodes = [{"name": host, "status": statuses[host], "result": public[host]} for host in results]
            self._tasks.append({"play": self._play, "name": name, "module": task.module, "nodes": nodes})
            return
        folded = console.grouped(
            (host, (statuses[host], tuple(self._details(task, results[host])))) for host in results
        )
        worst = max(statuses.values(), key=["skipped", "ok", "changed", "ignored", "unreachable", "failed"].index)
        notes = [duration(self._took)] * (self._took >= 2) + [task.place] * (worst == "failed")
        lines = [f"  {_word(worst)} {paint(name)}" + paint(f"  ({', '.join(notes)})" * bool(notes), "dim")]
        for (status, details), hosts in folded.items():
            if len(folded) > 1:
                lines.append(f"    {_word(status)} {paint(fold(hosts), 'bold')}")
            lines += [" " * (13 if len(folded) > 1 else 11) + line for line in details]
        self._print(lines)

    def _details(self, task: Task, result: Result) -> Iterator[str]:
        if task.loop is None or "results" not in result:
            yield from self._own_details(task, result)
            return
        for one in result["results"]:
            details = list(self._own_details(task, one))
            if details or one["changed"]:
                label = one["item"] if isinstance(one["item"], str) else json.dumps(one["item"], ensure_ascii=False)
                label = label.partition("\n")[0]
                yield paint(f"{status_of(one)}: {label[:60]}{'…' * bool(label[60:])}", "dim")
                yield from ("  " + line for line in details)

    def _own_details(self, task: Task, result: Result) -> Iterator[str]:
        broken = result.get("failed") or result.get("unreachable")
        if broken:
            code = f" (exit code {result['rc']})" if task.module in ("command", "shell") and result.get("rc") else ""
            message = result.get("msg") or "failed_when is true"
            yield from _painted(_as_text(message) + code, "red")
            yield from _painted(f"not true: {result['assertion']}" if "assertion" in result else "", "dim")
        elif task.module == "debug" and not result.get("skipped"):
            shown = result.keys() - {"changed", "failed", "failed_when_result", "item", "ansible_loop_var"}
            for key in shown or {"item"} & result.keys():
                yield from _painted(_as_text(result[key]) if key == "msg" else f"{key}: {_as_text(result[key])}")
        elif task.module == "assert" and "success_msg" in task.args and "msg" in result:
            yield from _painted(_as_text(result["msg"]))
        if broken or self._verbose:
            for stream in ("stdout", "stderr"):
                lines = [_last_drawn(line) for line in str(result.get(stream, "")).rstrip().split("\n") if line]
                hidden = 0 if self._verbose else max(0, len(lines) - _TAIL)
                yield from _painted(f"… {hidden} more lines of {stream}; -v shows them" * bool(hidden), "dim")
                yield from (paint(f"| {line}") for line in lines[hidden:])
        yield from _painted(result.get("fix", ""))
        for change in result.get("diff", ()):
            yield from _diff_lines(change)

    def recap(self, counts: dict[str, dict[str, int]]) -> None:
        if self._as_json and counts:
            recap = [{"name": name, **numbers} for name, numbers in counts.items()]
            console.show_json({"check": self._check, "tasks": self._tasks, "recap": recap})
        folded = console.grouped((name, tuple(numbers.items())) for name, numbers in counts.items())
        rows = [(paint(fold(names)), _counts(dict(numbers))) for numbers, names in folded.items()]
        if rows:
            title = "Recap (--check: nothing was changed)" if self._check else "Recap"
            self._print(["", paint(title, "bold"), *console.table(rows, indent=2)])

    def _print(self, lines: list[str]) -> None:
        if not self._as_json:
            console.show(lines)


def _counts(numbers: dict[str, int]) -> str:
    shown = [(word, number) for word, number in numbers.items() if number or word in ("ok", "changed", "failed")]
    return "  ".join(paint(f"{word}={number}", _STYLES[word] if number else "dim") for word, number in shown)


def _word(status: str) -> str:
    return paint(f"{status:8}", _STYLES[status])


def _last_drawn(line: str) -> str:
    """What a progress bar has come to."""
    return line.rstrip("\r").rpartition("\r")[2]


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(entry, str) for entry in value):
        return "\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _painted(text: str, style: str = "") -> list[str]:
    return [paint(line, style) for line in text.splitlines()]


def _diff_lines(change: dict[str, str]) -> Iterator[str]:
    yield paint(change["path"], "bold")
    before, after = (change[side].splitlines(keepends=True) for side in ("before", "after"))
    for line in list(difflib.unified_diff(before, after, n=2))[2:]:
        ending = "" if line.endswith("\n") else "  (no newline at the end)"
        yield paint(line.removesuffix("\n") + ending, {"+": "green", "-": "red", "@": "cyan"}.get(line[0], ""))
