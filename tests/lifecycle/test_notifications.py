import pytest

from orchestrator.node.lifecycle import notifications
from orchestrator.node.lifecycle.notifications import Notify
from orchestrator.node.protocol.pool import Ending, Replacement, Result
from orchestrator.node.protocol.runs import DOWN, Cause, Reason
from tests.lifecycle.samples import A_FAILED, B_LOST, failed, record

SECONDARY = failed("reset", may_be_secondary=True, error_line="reset")


@pytest.mark.parametrize(
    ("cause", "outcomes", "why"),
    [
        (B_LOST, {}, ": b was lost"),
        (Cause(Reason.HANG), {}, ": it hung"),
        (Cause(Reason.HANG, "b", "rank 3 is missing"), {}, ": rank 3 is missing"),
        (A_FAILED, {}, " on a"),
        (A_FAILED, {"a": failed()}, " on a: exit code 1"),
        (A_FAILED, {"a": failed(problem="no workdir")}, " on a: no workdir"),
        (A_FAILED, {"a": SECONDARY, "b": failed("OOM", error_line="OOM")}, " on b: exit code 1: OOM"),
        (A_FAILED, {"a": SECONDARY}, " on a: exit code 1: reset"),
    ],
)
def test_a_failure_says_where_and_why(cause, outcomes, why):
    told = notifications.of_failure(record(attempt=2), cause, outcomes)
    assert told == Notify("failure", "restarting", f"failed in attempt 2{why}")


def test_a_restart_names_each_spare():
    told = notifications.of_restart(record(attempt=2, replacements=(Replacement("b", "s", "was lost"),)))
    assert told == Notify("restart", "running", "has started attempt 2\ns takes the place of b, which was lost.")


@pytest.mark.parametrize(
    ("ending", "was_failure_told", "event", "text"),
    [
        (Ending(Result.SUCCEEDED, 1), False, "end", "succeeded"),
        (Ending(Result.STOPPED, 1, DOWN), False, "end", "was stopped"),
        (Ending(Result.STOPPED, 1, Cause(Reason.TIME_LIMIT)), False, "end", "reached its time_limit"),
        (Ending(Result.FAILED, 1, B_LOST), False, "failure", "failed: b was lost"),
        (Ending(Result.FAILED, 2, B_LOST, "why"), True, "end", "failed in attempt 2: b was lost\nNot restarting: why"),
        (
            Ending(Result.UNKNOWN, 1, reason="b is not heard"),
            False,
            "end",
            "is out of reach of a, which has left it: b is not heard. It may go on elsewhere.",
        ),
    ],
)
def test_the_end_of_a_run(ending, was_failure_told, event, text):
    assert notifications.of_ending("a", ending, {}, was_failure_told) == Notify(event, ending.result.value, text)
