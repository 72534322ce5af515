"""The controller that stays behind for a job that is queued or has `restarts`, when the one that was typed leaves."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

from orchestrator.errors import OrchError
from orchestrator.events import Reporter
from orchestrator.node.convert import dumps, from_json
from orchestrator.node.frozen import frozen
from orchestrator.node.protocol.runs import Rules
from orchestrator.remote import one_core
from orchestrator.remote.access import Access
from orchestrator.remote.connector import Connector
from orchestrator.run import nodes
from orchestrator.run.attempts import make_attempts, refusal
from orchestrator.run.control import Control
from orchestrator.run.controller import Controller
from orchestrator.run.launch import watch_and_judge
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records import Attempt, ControllerRecord, QueueRecord, Run
from orchestrator.run.states import RunState
from orchestrator.run.status import timestamp

_TICKETS_WITHIN = 45.0


@frozen
class Handover:
    since: int
    number: int
    last_attempt: int
    generation: int
    rules: Rules
    options: LaunchOptions
    waiting: bool  # for the attempt after `number`
    accept_new: bool
    password: str | None
    typed: dict[str, str]


def hand_over(
    controller: Controller, lock: int, options: LaunchOptions, typed: dict[str, str], waiting: bool = False
) -> None:
    """The lock passes by descriptor, so the run is never without a controller. Passwords pass through a pipe."""
    run, machine, access = controller.run, controller.machine, controller.connector.access
    attempts = controller.since, machine.number, machine.last_attempt, controller.generation, machine.rules
    handover = Handover(*attempts, options, waiting, access.accept_new, access.password, typed)
    one_core.release()
    try:
        if run.store.unsaved:
            raise run.store.error or OSError("its records are damaged")
        with open(run.path / "controller.log", "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, run.id],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=run.path,
                env={**os.environ, "ORCH_HOME": str(run.path.parent.parent)},
                pass_fds=[lock],
                start_new_session=True,
            )
    except OSError as error:
        if waiting:
            raise OrchError(f"no controller can stay behind to wait ({error})", "Wait in the foreground.") from None
        controller.reporter.warn(f"no controller can stay behind ({error}), so the job will not be restarted")
        return
    assert process.stdin
    with process.stdin:
        process.stdin.write(dumps(handover))
    run.introduce(ControllerRecord("background", process.pid, machine.last_attempt))
    deadline = time.monotonic() + _TICKETS_WITHIN * waiting  # ours keep the run's place until its own are there
    while time.monotonic() < deadline and process.poll() is None and (run.queue() or QueueRecord()).pid == os.getpid():
        time.sleep(0.05)


class _Journal(Reporter):
    def note(self, message: str) -> None:
        with suppress(OSError):
            os.write(2, f"{timestamp(time.time())} {message}\n".encode(errors="replace"))

    def warn(self, message: str, fix: str = "") -> None:
        self.note(f"warning: {message} {fix}")


def main(run: Run) -> None:
    told, journal = from_json(Handover, json.load(sys.stdin)), _Journal()
    access = Access(told.accept_new, told.password, lambda prompt: told.typed.get(prompt, ""))
    with Connector(access, journal) as connector:
        machine = Control(told.rules, told.since, told.last_attempt, spares=len(run.spares))
        controller = Controller(run, machine, told.generation, connector, journal)
        try:
            if told.waiting:
                machine.number, controller.attempt = told.number, Attempt(run, told.number)
            else:
                controller.follow(Attempt(run, told.number), told.rules)
                watch_and_judge(controller, told.options)
            make_attempts(controller, told.options)
        except nodes.Superseded:
            run.mark_down(run.latest.number)
        except OrchError as error:
            problem = refusal(error)
            journal.warn(problem.message, problem.fix)
            run.latest.write("refusal", replace(problem, message=f"It could not start: {problem.message}"))
            if machine.posts:
                controller.notifier.post("failure", RunState.FAILED, f"could not start: {problem.message}")


if __name__ == "__main__":
    main(Run(sys.argv[1]))
