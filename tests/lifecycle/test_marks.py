import pytest

from orchestrator.node.lifecycle import marks
from orchestrator.node.protocol.orders import Standing, Stop
from orchestrator.node.protocol.runs import DOWN, RESTART, Where


def stop(cause):
    return Stop(Where("run", "a", 1), generation=5, cause=cause, grace=1.0, container=None)


def test_a_mark_forbids_only_lower_generations():
    assert [marks.forbids(5, generation) for generation in (4, 5, 6)] == [True, False, False]


@pytest.mark.parametrize(
    ("cause", "mark", "standing", "may_stop"),
    [
        (RESTART, 5, Standing(generation=4, attempt=1), True),
        (RESTART, 5, Standing(generation=5, attempt=1), False),  # a stop that was delayed spares its own launch
        (RESTART, 5, Standing(generation=5), True),
        (RESTART, 6, Standing(generation=4, attempt=1), False),
        (DOWN, 6, Standing(generation=6, attempt=2), True),
    ],
)
def test_which_stop_is_obeyed(cause, mark, standing, may_stop):
    assert marks.may_stop(mark, standing, stop(cause)) is may_stop


def test_down_outranks_whatever_mark_it_finds():
    assert [marks.next_mark(mark, stop(RESTART)) for mark in (4, 5, 6)] == [5, None, None]
    assert [marks.next_mark(mark, stop(DOWN)) for mark in (4, 5, 6)] == [5, None, 7]
