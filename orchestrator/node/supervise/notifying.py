"""What a supervisor posts when no controller does."""

from __future__ import annotations

import os
import re
import threading

from .. import webhook
from ..protocol.runs import Reason, Report, Sequel, Spec
from ..runtime import login
from ..threads import in_background

_TAIL = 1 << 15
_ERROR = re.compile(r"\b\w*(?:Error|Exception)\b: ?\S|what\(\):|\bFATAL\b|\b[Ee]rror: ")
_LAUNCHERS_OWN = re.compile(r"ChildFailedError|SignalException|^\s")
_MAY_PASS = re.compile(r"(?i)connect|time.?d? ?out|network|socket|nccl|gloo")
_BY_SIGNAL = 128
_ENDINGS = {
    Reason.FAILED: "failed on {node}",
    Reason.LOST: "failed: {node} was lost",
    Reason.HANG: "failed: it hung",
    Reason.SIGNAL: "failed: the supervisor on {node} was told to end",
    Reason.EXPIRED: "failed: {node} was never told to start",
    Reason.TIME_LIMIT: "reached its time_limit",
}


class NodeNotifier:
    def __init__(self, spec: Spec, run: str) -> None:
        self._spec, self._run = spec, run
        self._tail = b""
        self._posts: list[threading.Thread] = []

    def hear_output(self, data: bytes) -> None:
        if self._spec.webhook or self._spec.rules.restarts:
            self._tail = (self._tail + data)[-_TAIL:]

    def last_error(self) -> str:
        lines = [line[:400] for line in self._tail.decode(errors="replace").splitlines() if line.strip()]
        errors = [line for line in lines if _ERROR.search(line) and not _LAUNCHERS_OWN.search(line)]
        deaths = [line for line in lines if "failed (exitcode: " in line]
        return re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f]", "", (errors or deaths or lines or [""])[-1]).strip()

    def essence(self, code: int) -> str:
        """The last error without what differs from node to node. Empty for one that may pass, or is only a stop."""
        line = self.last_error()
        if found := _ERROR.search(line):
            return "" if _MAY_PASS.search(line) else line[found.start() :]
        return f"{code} {line}" if code < _BY_SIGNAL else ""

    def post_restart(self, attempt: int) -> None:
        self._post(f"has started attempt {attempt}, with no controller", "restart", "running")

    def post_stall(self, report: Report) -> None:
        if stall := report.stall:
            self._post(f"has stalled for {stall.seconds} s: {stall.describe()}", "stall", "running")

    def post_end(self, report: Report) -> None:
        cause = report.cause
        if not cause:
            self._post("succeeded", "end", "succeeded")
            return
        words = _ENDINGS.get(cause.kind, "was stopped").format(node=cause.node)
        words += f": {cause.detail}" if cause.detail else ""
        words += f"\nNot restarting: {report.gave_up}" if report.gave_up else ""
        state = "restarting" if report.sequel is Sequel.BEGUN else "failed"
        self._post(words, *(("end", "stopped") if cause.on_purpose else ("failure", state)))

    def wait(self) -> None:
        for thread in self._posts:
            thread.join(2 * webhook.PATIENCE)

    def _post(self, words: str, event: str, state: str) -> None:
        os.environ.update(
            {name: value for name, value in login.environment().items() if name.lower().endswith("_proxy")}
        )
        notification = webhook.Notification(f"{self._spec.title} {words}", event, self._run, state)
        self._posts.append(in_background(webhook.post, self._spec.webhook, notification))
