"""Attempt after attempt, for as long as the controller asks for one."""

from __future__ import annotations

from dataclasses import replace

from orchestrator.errors import NotReady, OrchError, Unreachable
from orchestrator.node.protocol.runs import Problem
from orchestrator.run import nodes
from orchestrator.run.control import Phase, Refused, Signal
from orchestrator.run.controller import Controller
from orchestrator.run.launch import launch, take_up_next
from orchestrator.run.options import LaunchOptions


def make_attempts(controller: Controller, options: LaunchOptions) -> None:
    """What stands in the way of the user's own attempt is raised. For a later one it is the controller's business."""
    run, machine = controller.run, controller.machine
    if machine.number < controller.since:
        launch(controller, options)
    while _wants_another(controller):
        controller.hang_up()
        controller.connector.close()
        last = controller.attempt
        try:
            take_up_next(controller, options) if machine.is_overtaken else launch(controller, options)
        except nodes.Overtaken:
            take_up_next(controller, options)
        except nodes.Superseded:
            controller.send(Signal.CALLED_OFF)
            controller.attempt = last
        except (OrchError, OSError) as error:
            if machine.phase is not Phase.PREPARING:
                raise
            controller.send(_refusal(error, options))
            if record := run.controller():
                run.introduce(replace(record, last_attempt=machine.last_attempt))
    if machine.called_off and not run.is_down(controller.attempt.number):
        run.mark_down(controller.attempt.number)
    if machine.posts and machine.phase is Phase.DONE:
        controller.notifier.end(controller.attempt)


def _wants_another(controller: Controller) -> bool:
    if controller.wait_for(Phase.PREPARING) is Phase.DONE and controller.machine.rules.lingers:
        controller.drain()  # until the supervisors have heard that no attempt follows, or have said that one does
    return controller.machine.phase is Phase.PREPARING


def _refusal(error: OrchError | OSError, options: LaunchOptions) -> Refused:
    if isinstance(error, OSError):
        return Refused(Problem(str(error)))
    problems = error.problems if isinstance(error, NotReady) else []
    unreachable = bool(problems) and all(isinstance(problem, Unreachable) for problem in problems)
    options.suspects += tuple(problem.node for problem in problems[:1] if not unreachable)
    return Refused(refusal(error), unreachable, isinstance(error, nodes.Offline))


def refusal(error: OrchError) -> Problem:
    problems = error.problems if isinstance(error, NotReady) else []
    causes = "".join(f"; {problem.node}: {problem.message}" for problem in problems[:3])
    return Problem(error.message + causes, error.fix or next((problem.fix for problem in problems), ""))
