import pytest

from tests.checkpoints.history import play

_BATCH = 5


@pytest.mark.parametrize("first", range(0, 300, _BATCH))
def test_no_history_breaks_a_promise(first):
    for seed in range(first, first + _BATCH):
        play(seed)
