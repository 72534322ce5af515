import pytest

from tests.simulation.edges import simulated


@pytest.fixture(scope="module", autouse=True)
def _simulated_world():
    with simulated():
        yield
