"""The promises of a run, held against a round that has been played. Each check yields what breaks its promise."""

import math
import re

from benchmarks.chaos.schedule import (
    ASKED,
    CONTROLLER_AWAY,
    CONTROLLER_ENDS,
    CRASHES,
    DISKS,
    LOSSES,
    NODE_AWAY,
    RECORDS_LOST,
    RESTARTS,
    SILENCES,
    SSH_LOST,
)
from tests.support.commands import OWN_TRACEBACK

INSTANT = 2.0  # what a supervisor that has thawed may take, on a busy machine, to pause its job


def struck(game, *kinds, node=None):
    return [strike for strike in game.strikes if strike.kind in kinds and node in (None, strike.node)]


def attempt(game, number):
    return [worker for worker in game.workers if worker.attempt == number]


def all_began(game):
    """Whether there was a job to keep alive: a fault in the start-up may rightly end the launch."""
    return len(attempt(game, 1)) == game.schedule.size


def finished(game, number):
    return len({worker.rank for worker in attempt(game, number) if worker.finished}) == game.schedule.size


def harms(game):
    """The faults for which the first attempt may be stopped."""
    nodes = {worker.node for worker in attempt(game, 1)}
    silences = [strike for strike in struck(game, *SILENCES) if strike.node in nodes]
    # TCP doubles its pauses, so a silence can last twice as long as its cause; and a beat may have been due.
    tolerable = 2 * sum(strike.end - strike.start for strike in silences) + 2 <= game.schedule.peer_timeout
    fatal = [strike for strike in struck(game, *CRASHES, *LOSSES) if strike.node in nodes]
    return [*fatal, *([] if tolerable else silences), *struck(game, *ASKED)]


def went_unnoticed(game):
    """True if, with no controller, a supervisor died so late that the others finished before they could miss it."""
    harmful = harms(game)
    if game.schedule.is_watched or {strike.kind for strike in harmful} != {"kill_supervisor"}:
        return False
    missed_at = harmful[0].start + game.schedule.peer_timeout + INSTANT
    others = [worker for worker in attempt(game, 1) if worker.node not in {strike.node for strike in harmful}]
    return all(worker.finished and worker.writes[-1] < missed_at for worker in others)


def healthy(game):
    return all_began(game) and not harms(game)


def out_of_reach(game, node):
    """The faults during which the first controller could not ask a node."""
    return struck(game, *NODE_AWAY, *SSH_LOST, "cut_power", node=node) + struck(game, "cut_off_controller")


def up_was_ended(game):
    return any(strike.start < game.up.end for strike in struck(game, *CONTROLLER_ENDS))


def answer(command):
    return command.result.json() if command and command.result.stdout.startswith("{") else {}


def healthy_jobs_stopped(game):
    if healthy(game):
        if not finished(game, 1) or attempt(game, 2):
            yield "the first attempt did not run to its end, or not alone"
        elif answer(game.status).get("state") != "succeeded" or (game.up.result.code and not up_was_ended(game)):
            yield f"the job finished, but it is {answer(game.status).get('state')} after {game.up}"
    elif all_began(game):
        first_harm = min(strike.start for strike in harms(game))
        for worker in attempt(game, 1):
            stood_still = struck(game, "freeze_node", "pause_node", node=worker.node)
            if not stood_still and not worker.finished and worker.writes[-1] < first_harm - INSTANT:
                yield f"{worker} stopped before any fault that could stop it"


def two_writers(game):
    for old in game.workers:
        newer = [new for new in game.workers if new.attempt > old.attempt]
        newer += [new for new in attempt(game, old.attempt) if new.rank == old.rank and new.began > old.began]
        if newer:
            since = min(new.began for new in newer)
            late = [moment for moment in old.writes if moment > since and not _beyond_reach(game, old, since, moment)]
            if late:
                yield f"{old} wrote for {late[-1] - since:.1f} s after its successor began"


def _beyond_reach(game, old, since, moment):
    """The limits of the promise. (`--force` is one more, and is never typed.)"""
    if any(s.start <= moment <= s.end + INSTANT for s in struck(game, "freeze_node", "pause_node", node=old.node)):
        return True
    if game.schedule.restarts:  # the job has a lease, which the guard enforces where the supervisor cannot
        return False
    for fault in struck(game, "kill_supervisor", "freeze_supervisor", node=old.node):
        absent_until = math.inf if fault.kind == "kill_supervisor" else fault.end + INSTANT
        unreachable = any(s.start <= since and fault.start <= s.end + INSTANT for s in out_of_reach(game, old.node))
        if unreachable and fault.start <= moment <= absent_until:
            return True
    return False


def missing_restarts(game):
    """Check that the job finished, if one node alone was harmed, a restart was left and enough nodes were sound."""
    schedule = game.schedule
    harmful = harms(game)
    if not (all_began(game) and schedule.restarts and len(harmful) == 1) or struck(game, *ASKED, "fill_node_disk"):
        return
    others_struck = [strike for strike in struck(game, *SILENCES, *LOSSES, *CRASHES) if strike is not harmful[0]]
    needs_a_spare = harmful[0].kind not in CRASHES
    if others_struck or (needs_a_spare and not schedule.spares) or went_unnoticed(game):
        return
    if not any(finished(game, number) for number in range(1, schedule.restarts + 2)):
        yield f"no attempt finished after {harmful[0].kind} on {harmful[0].node}"


def extra_attempts(game):
    started = {worker.attempt for worker in game.workers}
    if len(started) > game.schedule.restarts + 1 and not struck(game, *RESTARTS):
        yield f"{len(started)} attempts ran, with restarts: {game.schedule.restarts}"


def dishonest_downs(game):
    for down in game.typed:
        if down.verb == "down" and down.result.code == 0:
            # A `restart` that had not ended when `down` was typed may come after it, and then starts the run anew.
            anew = [
                max(each.start, down.start) for each in game.typed if each.verb == "restart" and each.end > down.start
            ]
            for worker in game.workers:
                alive = worker.writes[-1] > down.end or {worker.pid, worker.helper} & down.pids_left
                if alive and worker.began < min(anew, default=math.inf):
                    yield f"{worker} was left, or started later, after {down}"


def hangs(game):
    return (str(command) for command in game.typed if command.hung)


def wrong_exit_codes(game):
    last = max((worker.attempt for worker in game.workers), default=1)
    succeeded = finished(game, last)
    detached = any(strike.start < game.up.end for strike in struck(game, "close_terminal"))
    if game.up.result.code == 0 and not detached:
        if not succeeded:
            yield f"{game.up}, though no attempt finished"
        elif answer(game.status).get("state") != "succeeded":
            yield f"{game.up}, and the run is {answer(game.status).get('state')}"
    if answer(game.status).get("state") == "succeeded" and not succeeded:
        yield "`status` says succeeded, though no attempt finished"
    if game.up.result.code == 3 and game.workers and not game.schedule.restarts and not struck(game, *RESTARTS):
        yield f"{game.up}, which says that nothing was started"
    for command in (game.logs, game.status, game.why):
        if command and command.result.code and not command.hung:
            yield f"{command}, with every fault lifted"


def tracebacks(game):
    return (str(command) for command in game.typed if OWN_TRACEBACK.search(command.result.stderr))


def orphans(game):
    return (f"{process.pid} {process.command[:100]}" for process in game.leftovers)


def bad_lines(game):
    by_hand = min((strike.start for strike in struck(game, *RESTARTS)), default=math.inf)
    for worker in game.workers:
        cut = struck(game, *LOSSES, "freeze_supervisor", node=worker.node) and not healthy(game)
        whole = not cut and worker.began < by_hand  # this controller need not know what another started
        gaps = bool(struck(game, "fill_node_disk", node=worker.node))
        yield from _misprinted("logs", game.logs, worker, whole, gaps)
        in_touch = healthy(game) or not (out_of_reach(game, worker.node) or struck(game, *RESTARTS, *CONTROLLER_AWAY))
        gaps |= bool(struck(game, *RECORDS_LOST))
        yield from _misprinted("up", game.up, worker, whole and in_touch and not up_was_ended(game), gaps)


def _misprinted(name, command, worker, whole, gaps):
    numbers = [int(n) for n in re.findall(rf"\| line (\d+) of {worker.pid}\.$", command.result.stdout, re.MULTILINE)]
    expected = sorted(set(numbers)) if gaps else list(range(1, max(len(numbers), worker.lines if whole else 0) + 1))
    if numbers != expected and not command.hung:
        yield f"`{name}` shows lines {numbers} of {worker}"


def wrong_culprits(game):
    if game.up.result.code == 3 and not game.workers and not struck(game, *ASKED, *CONTROLLER_AWAY, *DISKS, "drop_ssh"):
        named = {strike.node for strike in game.strikes if strike.start < game.up.end}
        if not struck(game, "partition") and not any(node in game.up.result.stderr for node in named):
            yield f"the launch was refused without naming {' or '.join(sorted(named))}"
    if not all_began(game) or finished(game, 1) or not harms(game) or struck(game, *ASKED) or went_unnoticed(game):
        return
    suspects = {strike.node for strike in harms(game)}
    cut_apart = game.schedule.size == 2 and struck(game, "partition", "cut_off_node")
    if cut_apart:  # each misses the other
        suspects = {worker.node for worker in attempt(game, 1)}
    if (node := answer(game.why).get("node")) not in suspects:
        yield f"`why` names {node}, not {' or '.join(sorted(suspects))}"
    saw_all = not (up_was_ended(game) or game.up.hung or game.schedule.restarts or struck(game, "cut_off_controller"))
    blames_link = cut_apart and "the network between gpu[01-02] failed" in game.up.result.stderr
    if saw_all and not (blames_link or re.search(rf"^({'|'.join(suspects)})[:,]", game.up.result.stderr, re.MULTILINE)):
        yield f"`up` does not name {' or '.join(sorted(suspects))}"


def seconds_to_stop(game):
    """Return the time from a worker's crash to the last write of the others, where nothing else was in the way."""
    if all_began(game) and not finished(game, 1) and {strike.kind for strike in harms(game)} <= set(CRASHES):
        ends = [worker.writes[-1] for worker in attempt(game, 1)]
        if harms(game) and not struck(game, *SILENCES) and not game.schedule.ignores_term:
            return max(ends) - min(ends)
    return None


CHECKS = {
    "healthy jobs stopped (P1)": healthy_jobs_stopped,
    "two writers (P2)": two_writers,
    "dishonest downs (P3)": dishonest_downs,
    "commands that hung (P4)": hangs,
    "wrong culprits (P5)": wrong_culprits,
    "wrong exit codes or states (P8)": wrong_exit_codes,
    "missing restarts (P10, P11)": missing_restarts,
    "too many attempts": extra_attempts,
    "orphans": orphans,
    "lost or repeated lines": bad_lines,
    "tracebacks": tracebacks,
}


def findings(game):
    return ((count, details) for count, check in CHECKS.items() for details in check(game))
