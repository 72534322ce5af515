"""Looks at the nodes' files as the job will see them: inside its container, with bash and the basic tools alone."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.errors import NodeError
from orchestrator.inventory.model import Job
from orchestrator.node.runtime.shell import path_word
from orchestrator.remote.commands import Running, job_environment
from orchestrator.remote.session import Session

_TIMEOUT = 120


@dataclass(frozen=True)
class Disk:
    home: str
    workdir: str
    present: frozenset[str] = frozenset()  # of the paths that were asked about
    has_workdir: bool = True

    def absolute(self, path: str) -> str:
        start, rest = (self.home, path[2:]) if path == "~" or path.startswith("~/") else (self.workdir, path)
        return posixpath.join(start, rest.removeprefix("./")).removesuffix("/.").rstrip("/") or "/"


def look(session: Session, job: Job, paths: Sequence[str]) -> Disk:
    workdir = session.node.workdir
    try:
        return _look(session, job, paths, workdir)
    except NodeError:
        if not workdir:
            raise
        # Before the first sync there may be no workdir, and so nothing at any relative path.
        anchored = [path for path in paths if path.startswith(("/", "~"))]
        disk = _look(session, job, [workdir, *anchored], None)
        if workdir in disk.present:
            raise
        return replace(disk, workdir=disk.absolute(workdir), has_workdir=False)


def _look(session: Session, job: Job, paths: Sequence[str], workdir: str | None) -> Disk:
    lines = ['echo "home $HOME"', 'echo "workdir $PWD"']
    lines += [f"[ ! -e {path_word(path)} ] || echo 'present {index}'" for index, path in enumerate(paths)]
    answers = run(session, job, "\n".join(lines), workdir)
    present = frozenset(paths[int(index)] for index in answers.get("present", ()))
    return Disk(answers["home"][-1], answers["workdir"][-1], present)


def run(session: Session, job: Job, script: str, workdir: str | None) -> dict[str, list[str]]:
    """The script's lines, by their first word. `setup` is left out: it may be slow, or change things."""
    environment = job_environment(
        replace(session.node, workdir=workdir), replace(job, setup=None, secrets=(), packages=None), {}
    )
    done = Running(session, script, environment, timeout=_TIMEOUT).wait()
    if done.code is None:
        raise NodeError(session.name, f"its files did not answer in {_TIMEOUT} s", "Look for a stalled mount.")
    if done.code:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.code}"
        raise NodeError(session.name, cause, "Check the job's workdir, and its container if it has one.")
    answers: dict[str, list[str]] = {}
    for line in done.stdout.split("\n"):
        word, _, rest = line.partition(" ")
        answers.setdefault(word, []).append(rest)
    return answers
