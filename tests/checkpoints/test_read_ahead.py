import sys

import pytest

from orchestrator.node.checkpoints.disk import read_ahead
from orchestrator.node.protocol.series import Series

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nodes run Linux")


@pytest.fixture
def series(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_PIECE", 100)
    (tmp_path / "step-1/empty").mkdir(parents=True)
    (tmp_path / "step-1/weights").write_bytes(bytes(950))
    (tmp_path / "step-1/link").symlink_to("weights")
    (tmp_path / "step-2").write_bytes(bytes(30))
    return Series(str(tmp_path), "out", "step-*")


@pytest.mark.parametrize(("name", "nbytes"), [("step-1", 950), ("step-2", 30), ("step-3", 0)])
def test_each_file_is_read_once(series, name, nbytes):
    assert read_ahead.read_ahead(series, name) == nbytes


def test_it_takes_a_quarter_of_the_memory_at_most(series, monkeypatch):
    monkeypatch.setattr(read_ahead, "_available_memory", lambda: 1200)
    assert read_ahead.read_ahead(series, "step-1") == 300


def test_it_ends_when_its_time_is_up(series, monkeypatch):
    monkeypatch.setattr(read_ahead, "_LONGEST", 0)
    assert read_ahead.read_ahead(series, "step-1") == 0
