import inspect
import sys
import textwrap

import pytest

from orchestrator.node.supervise import marks, turns
from orchestrator.node.supervise.gang import Gang
from orchestrator.node.supervise.rollcall import RollCall
from orchestrator.node.supervise.supervisor import Supervisor
from orchestrator.run import fencing
from orchestrator.run.control import Control
from orchestrator.run.view import AttemptView
from tests.simulation.play import broken_promise, schedule

SEEDS = range(2000)
RARE = (
    418,
    460,
    601,
    1740,
    1946,
    7651,
)  # tried first for the planted bugs, to save time; a new scenario only slows that

# The promise, and a mistake against it: in which function, what stands there, and what is put in its place.
BUGS = {
    "a finished node judges the others": ("P1", Supervisor, "_judge", "if self._outcome:", "if False:"),
    "a node out of SSH's reach counts as failed": (
        "P1",
        Control,
        "_watch",
        "(DOWN if self._stops else None)",
        "(DOWN if self._stops or self.view.absent else None)",
    ),
    "only rank 0 is a hub": ("P1", Gang, "_is_hub", "in (0, self._leader)", "== 0"),
    "output renews the lease": ("P2", Gang, "output", "= True, now", "= True, now; self.proved = now"),
    "a thawed node runs on": ("P2", Supervisor, "_thaw", "self._actions.append(Do.PAUSE)", "pass"),
    "the next attempt does not wait": ("P2", fencing, "dead_by", "rules.silence_limit + rules.grace", "0"),
    "stop marks are ignored": ("P3", marks, "forbids", "mark > generation", "False"),
    "down passes over silent nodes": ("P3", fencing, "in_doubt", "name not in answered", "False"),
    "a dead supervisor is waited for": ("P4", AttemptView, "ends_at", "self.reports[n].lost or", "False and"),
    "an armed node never expires": (
        "P4",
        Supervisor,
        "_keep_time",
        "if now >= deadline:",
        "if False: pass\n        deadline = inf\n        if False:",
    ),
    "the first answer decides": ("P5", AttemptView, "hear", "self.returned = now", "pass"),
    "being offline spends restarts": ("P5", Control, "_on_refused", "if event.unreachable and now", "if False and now"),
    "the armed nodes go though one is not": (
        "P6",
        Control,
        "_round",
        "if self.went is not None and not self._cause else",
        "if True else",
    ),
    "a supervisor leaves before its job": ("P6", Supervisor, "step", "self.report.state in FINAL", "self._outcome"),
    "exit code 0 after TERM is a success": (
        "P8",
        Supervisor,
        "_on_exit",
        "if self._outcome:",
        "if self._outcome and event.code:",
    ),
    "the nodes leave the limit to the controller": (
        "time_limit",
        Supervisor,
        "_go",
        "self._rules.time_limit is None",
        "True",
    ),
    "every rank posts": ("notify", Supervisor, "_notify", "ended and lowest", "ended"),
    "any stall stops the job": (
        "P1",
        Supervisor,
        "_on_review",
        "collective_timeout or inf",
        "collective_timeout and 1 or inf",
    ),
    "the nodes restart while one is stopping": ("P2", RollCall, "_decide", "roll.standing in _ENDED", "True"),
    "a controller that hangs up is gone": ("restarts", RollCall, "release", "if self._failed", "if False"),
    "a claim must cover another to clash": ("once", turns, "holders", "set(held) & set", "set(held) >= set"),
    "the last goes first": ("order", turns, "ahead", "< (arrival, run)", "> (arrival, run)"),
    "every ticket holds up every other": ("served", turns, "ahead", "< (arrival, run)", "!= (arrival, run)"),
}


def test_no_schedule_breaks_a_promise():
    broken = next((seed for seed in SEEDS if broken_promise(seed)), None)
    assert broken is None, f"python -m tests.simulation --replay {broken}\n{schedule(broken)}"


def test_a_seed_replays_exactly():
    assert "FAULT" in schedule(3) and schedule(3) == schedule(3) != schedule(4)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    promise, owner, name, right, wrong = BUGS[bug]
    function, planted = getattr(owner, name), {}
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    exec(
        f"from __future__ import annotations\n{source.replace(right, wrong)}",
        vars(sys.modules[function.__module__]),
        planted,
    )
    monkeypatch.setattr(owner, name, planted[name])
    assert any(error.promise == promise for error in filter(None, map(broken_promise, (*RARE, *range(10_000)))))
