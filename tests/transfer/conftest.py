from dataclasses import replace

import pytest

from orchestrator.events import Reporter
from orchestrator.inventory.model import Node
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet


class Heard(Reporter):
    def __init__(self):
        self.lines = []

    def note(self, message):
        self.lines.append(message)

    def warn(self, message, fix=""):
        self.lines.append(message)


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture(autouse=True)
def private_records(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ORCH_HOME", str(tmp_path_factory.mktemp("orch")))


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    state = str(tmp_path_factory.mktemp("state"))
    with Connector() as connector:
        yield list(connector.connect(Node(name, name, connection="local", state_dir=state) for name in "abc"))


@pytest.fixture
def fleet_in(sessions):
    """Real helpers named a, b and c, with these workdirs."""

    def make(*workdirs):
        for session, workdir in zip(sessions, workdirs, strict=False):
            session.node = replace(session.node, workdir=str(workdir))
        return Fleet(sessions[: len(workdirs)])

    return make
