"""Opens sessions, and owns everything that they share."""

from __future__ import annotations

import os
import pwd
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from orchestrator.errors import Unreachable
from orchestrator.events import QUIET, Reporter
from orchestrator.inventory.model import Node
from orchestrator.remote import bootstrap
from orchestrator.remote.fleet import Fleet, Outcomes, in_parallel
from orchestrator.remote.pipe import Pipe, ProcessPipe
from orchestrator.remote.session import Session


@dataclass(frozen=True)
class Access:
    """How orch may get in. Without the callbacks it never asks anything."""

    accept_new: bool = False
    password: str | None = None
    ask_secret: Callable[[str], str] | None = None  # prompt -> a key's passphrase
    ask_trust: Callable[[Sequence[str]], bool] | None = None  # one line for each unknown host key -> trust them all?


class Connector:
    def __init__(self, access: Access | None = None, reporter: Reporter = QUIET) -> None:
        self.access = access or Access()
        self._reporter = reporter
        self._sessions: list[Session] = []

    def __enter__(self) -> Connector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def connect(self, nodes: Iterable[Node]) -> Fleet:
        """Every node, or NotReady with each unreachable one's cause."""
        return Fleet(self.try_connect(nodes).require("cannot be reached").values())

    def try_connect(self, nodes: Iterable[Node], timeout: float | None = None) -> Outcomes[Session]:
        with self._reporter.phase("Connecting"):
            return in_parallel({node.name: partial(self.open, node, timeout) for node in nodes}, self._reporter)

    def open(self, node: Node, timeout: float | None = None) -> Session:
        """One new session, or Unreachable. Asks nothing, so any thread may use it to reconnect."""
        pipe = self._pipe(node)
        session = Session(node, pipe, bootstrap.greet(node, pipe))
        self._sessions.append(session)
        return session

    def close(self) -> None:
        for session in self._sessions:
            session.close()

    def _pipe(self, node: Node) -> Pipe:
        if node.connection != "local":
            raise Unreachable(node.name, "SSH has not landed yet")
        user = pwd.getpwuid(os.getuid())
        home = os.path.expanduser("~")
        env = {"HOME": home, "USER": user.pw_name, "LOGNAME": user.pw_name, "SHELL": user.pw_shell or "/bin/sh"}
        env["PATH"] = "/usr/local/bin:/usr/bin:/bin"
        return ProcessPipe(["/bin/sh", "-c", bootstrap.command(node)], env, home)
