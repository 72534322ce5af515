import time
from types import SimpleNamespace

import pytest

from orchestrator.inventory.model import Job
from orchestrator.node.protocol.runs import (
    DOWN,
    Cause,
    Holdings,
    KnownAttempt,
    Manifest,
    NodeState,
    Reason,
    Report,
    Rules,
    Sequel,
)
from orchestrator.run import fencing
from orchestrator.run.notices import Notices
from orchestrator.run.states import most_missed, run_state, updated
from orchestrator.run.view import AttemptView

FAILED, LOST = Cause(Reason.FAILED, "a"), Cause(Reason.LOST, "b")


def report(state, **fields):
    return Report(NodeState(state), **fields)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (report("armed"), report("arming"), "starting"),
        (report("succeeded", started=1), report("running", started=1), "running"),
        (report("succeeded", cause=LOST), report("running", started=1), "running"),
        (report("failed", cause=FAILED), report("running"), "stopping"),
        (report("failed", cause=FAILED), report("unknown"), "failed"),
        (report("stopped", cause=DOWN), report("unknown"), "unknown"),
        (report("stopped", cause=DOWN, lost=True), report("stopped", cause=LOST, lost=True), "failed"),
        (report("succeeded"), report("unknown"), "unknown"),
        (report("succeeded", finished_ranks=(0, 1)), report("unknown"), "succeeded"),
        (report("succeeded"), report("unknown", lost=True, processes=0), "failed"),
        (
            report("failed", cause=FAILED, stopped_at=11),
            report("stopped", cause=DOWN, stopped_at=70, offset=60),
            "stopped",
        ),
    ],
)
def test_the_runs_state_follows_from_its_nodes(a, b, expected):
    assert run_state({"a": a, "b": b}) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (report("succeeded"), report("stopped", lost=True)),
        (report("failed"), report("running")),
        (report("failed"), report("stopped", absent=True)),
        (report("running", clock=5.0), report("armed", clock=4.0)),
    ],
)
def test_a_late_report_undoes_nothing(old, new):
    assert updated(old, new) == old


def test_the_node_that_most_others_miss_is_the_one_cut_off():
    def missing(**silent):
        return most_missed({name: report("running", silent=tuple(names)) for name, names in silent.items()})

    assert missing(a="bc", b="a", c="a") == ["a"]
    assert missing(a="b", b="a") == ["a", "b"]


def test_a_cut_off_node_that_speaks_first_gets_rank_0_no_warning():
    view, warnings = AttemptView(dict.fromkeys("abc", report("running", started=1.0)), Rules(300, None, 35), 0), []
    run = SimpleNamespace(id="run", cluster=SimpleNamespace(job=Job()), store=SimpleNamespace(error=None))
    attempt = SimpleNamespace(run=run, created=time.time(), states=dict)
    notices = Notices(attempt, {}, SimpleNamespace(warn=lambda message, fix: warnings.append(message)))
    for now, (witness, missed) in {0: "ba", 2.5: "ab", 4.5: "cb"}.items():
        view.reports[witness] = report("running", started=1.0, silent=(missed,))
        notices.review(view, now)
    assert warnings == ["b: silent; the other nodes do not hear it"]


def test_a_controller_makes_an_attempt_only_once_a_restart_in_place_is_ruled_out():
    def answer(number, generation):
        manifest = Manifest("run", 0, number, 0, ("a", "b"), None, None, generation)
        return {"a": Holdings([KnownAttempt("run", number, manifest, Report())], 0, 0)}

    assert [fencing.is_overtaken(1, answer(*known), 7) for known in ((1, 7), (2, 7), (2, 0))] == [False, True, False]
    undecided = dict.fromkeys("ab", report("failed", sequel=Sequel.POSSIBLE))
    assert fencing.may_be_overtaken(undecided, ["spare"])
    assert not fencing.may_be_overtaken(undecided, ["b"])
    assert not fencing.may_be_overtaken({**undecided, "b": report("failed")}, ["spare"])
