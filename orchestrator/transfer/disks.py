"""Looks at the nodes' files as the job will see them: inside its container, with bash and the basic tools alone."""

import json
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from shlex import quote

from orchestrator import files as stored
from orchestrator.errors import NodeError
from orchestrator.inventory.model import Job
from orchestrator.node.checkpoints.layouts import WEIGHTS
from orchestrator.node.convert import from_json
from orchestrator.node.files.drafts import OURS
from orchestrator.node.runtime.shell import path_word
from orchestrator.remote.commands import Running, job_environment
from orchestrator.remote.session import Session
from orchestrator.transfer.sameness import Training

_TIMEOUT = 120
_RECORD = ".orch-training.json"  # in an output folder: what is trained there


@dataclass(frozen=True)
class Disk:
    home: str
    workdir: str
    present: frozenset[str] = frozenset()  # of the paths that were asked about
    outputs: tuple[str, ...] = ()  # checkpoints and weights in the output folder
    training: Training | None = None  # what made them; the first release did not record that
    has_workdir: bool = True

    def absolute(self, path: str) -> str:
        start, rest = (self.home, path[2:]) if path == "~" or path.startswith("~/") else (self.workdir, path)
        return posixpath.join(start, rest.removeprefix("./")).removesuffix("/.").rstrip("/") or "/"


def step_of(name: str) -> int | None:
    found = re.fullmatch(r"checkpoint-([0-9]+)", name)
    return int(found[1]) if found else None


def look(session: Session, job: Job, paths: Sequence[str], output_dir: str | None) -> Disk:
    workdir = session.node.workdir
    try:
        return _look(session, job, paths, output_dir, workdir)
    except NodeError:
        if not workdir:
            raise
        # Before the first sync there may be no workdir, and so nothing at any relative path.
        anchored = [path for path in paths if path.startswith(("/", "~"))]
        disk = _look(session, job, [workdir, *anchored], output_dir if output_dir in anchored else None, None)
        if workdir in disk.present:
            raise
        return replace(disk, workdir=disk.absolute(workdir), has_workdir=False)


def _look(session: Session, job: Job, paths: Sequence[str], output_dir: str | None, workdir: str | None) -> Disk:
    lines = ['echo "home $HOME"', 'echo "workdir $PWD"']
    lines += [f"[ ! -e {path_word(path)} ] || echo 'present {index}'" for index, path in enumerate(paths)]
    lines += [_show_output(output_dir, "")] if output_dir else []
    answers = run(session, job, "\n".join(lines), workdir)
    present = frozenset(paths[int(index)] for index in answers.get("present", ()))
    return Disk(answers["home"][-1], answers["workdir"][-1], present, *_output(answers, ""))


def look_at_outputs(session: Session, job: Job, folders: Sequence[str]) -> list[Disk]:
    script = "\n".join(_show_output(folder, str(index)) for index, folder in enumerate(folders))
    answers = run(session, job, script, session.node.workdir)
    return [Disk("", "", frozenset(), *_output(answers, str(index))) for index in range(len(folders))]


def _show_output(folder: str, tag: str) -> str:
    names = f'for path in {path_word(folder)}/*; do echo "output{tag} ${{path##*/}}"; done'
    return f'{names}; echo "training{tag} $(cat {path_word(folder)}/{_RECORD} 2>/dev/null)"'


def _output(answers: dict[str, list[str]], tag: str) -> tuple[tuple[str, ...], Training | None]:
    names = tuple(n for n in answers.get(f"output{tag}", ()) if step_of(n) is not None or WEIGHTS.fullmatch(n))
    with suppress(ValueError, KeyError, TypeError):
        return names, from_json(dict[str, str], json.loads(answers[f"training{tag}"][0])["training"])
    return names, None


def record_training(session: Session, job: Job, output_dir: str, training: Training) -> None:
    """Nodes that share the folder may all do this at once."""
    text, draft = json.dumps({"format": stored.FORMAT, "training": training}), OURS + os.urandom(8).hex()
    enter = f"mkdir -p -- {quote(output_dir)} && cd -- {quote(output_dir)}"
    run(session, job, f"{enter} && echo {quote(text)} >{draft} && mv {draft} {_RECORD}", session.node.workdir)


def set_aside(session: Session, job: Job, output_dir: str, names: Sequence[str], into: str) -> None:
    """Nodes that share the folder may all do this at once."""
    lines = [f"cd -- {quote(output_dir)} && mkdir -p {quote(into)} || exit"]
    for name in map(quote, names):
        lines.append(f"mv {name} {quote(into)}/ || [ ! -e {name} ] || exit")
    run(session, job, "\n".join(lines), session.node.workdir)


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
