import pytest

from tests.checkpoints.history import play

_BATCH = 5


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, _BATCH))
def test_no_history_breaks_a_promise(first):
    for seed in range(first, first + _BATCH):
        play(seed)


@pytest.mark.parametrize("seed", [105, 120, 424, 477, 2517, 2906])
def test_a_history_that_once_broke_a_promise(seed):
    play(seed)
