import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.checkpoints.cluster import Cluster, simulated


@pytest.fixture
def tmp_path():
    """In place of pytest's own, which needs the reports that `make mutate` does not make."""
    with tempfile.TemporaryDirectory(prefix="orch-checkpoints-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture
def disks(tmp_path):
    """Makes simulated disks, on which a first run has started unless `starts` is false."""
    with ExitStack() as stack:

        def make(nodes="ab", members=None, starts=True, folder="disks", **series):
            cluster = stack.enter_context(simulated(Cluster(tmp_path / folder, nodes, **{"done": "done", **series})))
            cluster.members = list(members or nodes)
            if starts:
                assert cluster.up() == ""
            return cluster

        yield make
