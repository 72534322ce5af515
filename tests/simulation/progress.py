"""What must have happened by the end of a schedule. A run that does nothing breaks no other promise.

Like the invariants, these checks read only the simulated world.
"""

from orchestrator.node.protocol.runs import Reason
from tests.simulation.invariants import Broken

_JOB_FAULTS = {"crash", "stall"}
_CONTROLLER_FAULTS = {"detach", "kill_controller", "suspend_controller", "controller_offline"}
_LASTING_FAULTS = {"die", "reboot", "kill_supervisor", "fill_disk", "delete_state_dir"}
_SHORTEST_PATIENCE = 15.0  # orch waits at least so long for a node before it gives up a restart
_SAVING_STACKS = 30.0
_TO_RESTART = 20.0  # to judge, to wait for a controller that may be away, to connect and to arm


def check_progress(cluster):
    """Checks every rule, unless a person has stepped in."""
    promises = cluster.promises
    if promises.typed:
        return
    only_jobs_fail = promises.faults <= _JOB_FAULTS and not cluster.scenario.unready
    if only_jobs_fail:
        check_run_starts(promises.attempts)
    for attempt in promises.attempts:
        check_nobody_calls_it_off(attempt)
        if only_jobs_fail or _is_restart_owed(cluster, attempt):
            check_attempt_ends(attempt)
            check_failure_is_restarted(cluster, attempt)
        if only_jobs_fail:
            check_restart_is_prompt(cluster, attempt)


def _is_restart_owed(cluster, attempt):
    """True if the attempt started everywhere, and someone who could restart it had every node within reach."""
    promises = cluster.promises
    if not attempt.has_started_everywhere() or promises.faults & _LASTING_FAULTS:
        return False
    if promises.faults <= _JOB_FAULTS | _CONTROLLER_FAULTS:
        return attempt.controller.alive or attempt.controller.died < attempt.failed
    was_attended = not promises.faults & _CONTROLLER_FAULTS
    return was_attended and promises.seconds_out_of_reach < _SHORTEST_PATIENCE


def check_run_starts(attempts):
    """The first attempt starts on every node, unless it crashes first, if nothing but the job fails."""
    if not attempts or not (attempts[0].has_started_everywhere() or attempts[0].has_crashed()):
        raise Broken("progress", "the run never starts")


def check_nobody_calls_it_off(attempt):
    """No attempt ends as by `down` unless somebody has typed a command."""
    if attempt.cause and attempt.cause.kind is Reason.DOWN:
        raise Broken("progress", f"{attempt} is called off, though nobody typed anything")


def check_attempt_ends(attempt):
    """An attempt that nothing stops finishes on every node, and one that is stopped leaves no job."""
    if not attempt.cause and not attempt.has_finished_everywhere():
        raise Broken("progress", f"{attempt} was left alone, and did not finish")
    if any(job.alive for job in attempt.jobs.values()):
        raise Broken("progress", f"{attempt} never ends")


def _next_attempt(cluster, attempt):
    return next((later for later in cluster.promises.attempts if later.number > attempt.number), None)


def check_failure_is_restarted(cluster, attempt):
    """A failed attempt with restarts left is followed by one that starts on every node, or fails in its turn."""
    if not attempt.cause or attempt.cause.on_purpose or attempt.has_finished_everywhere():
        return
    was_refused = attempt.number == 1 and not any(job.started for job in attempt.jobs.values())
    if was_refused or attempt.number > cluster.scenario.restarts:
        return
    following = _next_attempt(cluster, attempt)
    if not following:
        raise Broken("progress", f"{attempt} failed with restarts left, and is not restarted")
    if not following.has_started_everywhere() and not following.cause:
        raise Broken("progress", f"{following} never starts")


def check_restart_is_prompt(cluster, attempt):
    """The next attempt starts within `stop_grace`, the pause, `setup` and a margin, if nothing but the job fails."""
    scenario = cluster.scenario
    following = _next_attempt(cluster, attempt)
    if not following or not following.has_started_everywhere():
        return
    pause = min(2.0 ** (attempt.number - 1), 60.0)
    allowed = (scenario.rules.stop_grace or 0) + pause + scenario.setup + _TO_RESTART
    if attempt.cause.kind is Reason.HANG:
        allowed += _SAVING_STACKS
    took = max(job.started for job in following.jobs.values()) - attempt.failed
    if took > allowed:
        raise Broken("progress", f"{following} starts {took:.0f} s after the failure")
