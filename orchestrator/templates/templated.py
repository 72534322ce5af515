"""Prepares a job that has a template: look at the nodes, check, find the checkpoint, render."""

import posixpath
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import InputError, NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.node.protocol.runs import ATTEMPT, STEP, Again
from orchestrator.plan.model import Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.templates import paths, probes, request
from orchestrator.templates.expressions import as_text
from orchestrator.templates.model import Launch, Lineage
from orchestrator.templates.render import TemplateScope, plan_values
from orchestrator.templates.template import Template
from orchestrator.text import count
from orchestrator.transfer import disks, sameness, sync
from orchestrator.transfer.checkpoints import Folders, require_volume
from orchestrator.transfer.disks import Disk
from orchestrator.transfer.resume import Resume
from orchestrator.transfer.sameness import Training


def check(job: Job) -> dict[str, str]:
    asked = request.read(job)
    if job.checkpoints and asked.template.checkpoints:
        message = f"job.checkpoints is set, and the template {asked.template.name} finds its checkpoints itself"
        raise InputError(message, "Take it out; `params.output_dir` says where they are.")
    scope = TemplateScope(asked, {})
    scope.check()
    return scope.env()


def _training(asked: request.TemplateRequest, scope: TemplateScope) -> Training:
    """A default that is worked out follows from the other parameters, or from the nodes."""
    stated = [name for name, param in asked.template.params.items() if name in asked.given or not param.is_derived]
    values = {name: scope.get(name) for name in stated} | {
        flag[2:]: words or "true" for flag, words in asked.extra.items()
    }
    lists = {
        name: value if isinstance(value, list) else [value] for name, value in values.items() if value not in (None, [])
    }
    return sameness.essentials({name: " ".join(map(as_text, value)) for name, value in lists.items()})


@dataclass
class Preparation:
    fleet: Fleet
    job: Job
    plan: Plan
    attempt: int
    dry_run: bool
    reporter: Reporter
    lineage: Lineage | None

    def launches(self) -> dict[str, Launch]:
        asked = request.read(self.job)
        known = {node.name: plan_values(self.plan, node, self.attempt) for node in self.plan.nodes}
        scopes = {name: TemplateScope(asked, values) for name, values in known.items()}
        wanted = {name: list(paths.mentions(asked.template, scope)) for name, scope in scopes.items()}
        seen = self._look(wanted, bool(asked.template.checkpoints))
        training = _training(asked, scopes[self.plan.nodes[0].name]) if asked.template.checkpoints else {}
        for name in seen:
            known[name] |= paths.located(wanted[name], name, seen)
        scopes = {name: TemplateScope(asked, values) for name, values in known.items()}
        said = probes.answers(self.fleet, self.job, asked.template, scopes)
        known = {name: values | said for name, values in known.items()}
        scopes = {name: TemplateScope(asked, values) for name, values in known.items()}
        for advice in dict.fromkeys(advice for scope in scopes.values() for advice in scope.check()):
            self.reporter.warn(*advice)
        self._require_paths(wanted, seen)
        resume = None
        if seen and asked.template.checkpoints:
            resume, folders = self._checkpoint(asked.template, scopes, seen, training)
            for name, folder in folders.items():
                known[name]["checkpoint"] = folder
        tokens = self._tokens(asked.template)
        commands = {name: TemplateScope(asked, values).command() for name, values in known.items()}
        again = {name: self._again(asked, known[name], wanted[name], name, seen, resume) for name in known}
        copying = resume.carry_out(self.attempt) if resume else {}  # last, as everything above may refuse
        return {
            name: Launch(
                command,
                tokens | ({"ORCH_CHECKPOINT": known[name]["checkpoint"] or ""} if resume else {}),
                tuple(tokens),
                again[name] if copying or not resume else None,
                copying.get(name),
            )
            for name, command in commands.items()
        }

    def _again(
        self,
        asked: request.TemplateRequest,
        values: dict[str, Any],
        wanted: list[paths.Mention],
        node: str,
        seen: Mapping[str, Disk],
        resume: Resume | None,
    ) -> Again:
        """The commands of a later attempt, with stand-ins for two numbers, which need no quoting anywhere."""
        if not self.job.restarts:
            return Again()
        values = {**values, "attempt": int(ATTEMPT)}
        resumed = resume and {**values, "checkpoint": posixpath.join(resume.output[node], f"checkpoint-{STEP}")}
        required = tuple(
            (seen[node].absolute(each.path), f"params.{each.param.name}: there is no {each.path}")
            for each in wanted
            if node in seen and each.param.type != "output" and each.path in seen[node].present
        )
        commands = (TemplateScope(asked, each).command() if each else "" for each in (values, resumed))
        return Again(next(commands), next(commands), required)

    def _tokens(self, template: Template) -> dict[str, str]:
        """None in a dry run, which prints what it gets."""
        theirs = {*self.job.secrets, *(name for node in self.plan.nodes for name in node.env)}
        return {name: secrets.token_hex(32) for name in template.tokens if name not in theirs and not self.dry_run}

    def _look(self, wanted: Mapping[str, list[paths.Mention]], has_checkpoints: bool) -> dict[str, Disk]:
        def look(session: Session) -> Disk:
            mentions = wanted[session.name]
            output = (mention.path for mention in mentions if has_checkpoints and mention.param.name == "output_dir")
            return disks.look(session, self.job, [mention.path for mention in mentions], next(output, None))

        if not any(wanted.values()):
            return {}
        try:
            with self.reporter.phase("Looking for the job's files"):
                return self.fleet.each(look, self.reporter).require("cannot show the job's files")
        except NotReady as error:
            self._refuse(error)
            return {}

    def _require_paths(self, wanted: Mapping[str, list[paths.Mention]], seen: Mapping[str, Disk]) -> None:
        workdirs = {session.name: session.node.workdir for session in self.fleet}
        if self.dry_run:  # nothing has been synced yet
            wanted = {name: [each for each in wanted[name] if not sync.brings(self.job, each.path)] for name in wanted}
        absent = [found for name in seen for found in paths.missing(wanted[name], name, workdirs[name], seen)]
        self._warn([error for part, error in absent if part in (self.job.setup or "")], ", unless `setup` makes it")
        problems = [error for part, error in absent if part not in (self.job.setup or "")]
        if problems and self.dry_run:
            self._warn(problems)
        elif problems:
            nodes = count(len({problem.node for problem in problems}), "node")
            raise NotReady(f"files that the job needs are missing on {nodes} of {len(seen)}", problems=problems)

    def _checkpoint(
        self, template: Template, scopes: Mapping[str, TemplateScope], seen: Mapping[str, Disk], training: Training
    ) -> tuple[Resume | None, Folders]:
        def values(param: str) -> dict[str, str]:
            found = {name: scope.get(param) for name, scope in scopes.items() if param in template.params}
            return {name: value for name, value in found.items() if value}

        output = values("output_dir")
        if all(disk.has_workdir for disk in seen.values()):
            require_volume(self.fleet, self.job, output, "params.output_dir")
        layout = template.checkpoints or ""
        resume = Resume(self.fleet, self.job, layout, output, seen, self.plan, self.dry_run, self.reporter, training)
        try:
            policy = next(iter(values("resume").values()), "auto")
            folders = resume.find(self.attempt, policy, values("resume_from_checkpoint"))
            if (
                not folders
                and policy == "auto"
                and (lineage := self.lineage)
                and lineage.run in output[next(iter(seen))]
            ):
                others = [
                    {name: own.replace(lineage.run, run) for name, own in output.items()} for run in lineage.earlier
                ]
                folders = resume.find_among(others, lineage.repeats) if others else {}
            return resume, folders
        except NotReady as error:
            self._refuse(error)
            return None, {}

    def _refuse(self, error: NotReady) -> None:
        if not self.dry_run:
            raise error
        self.reporter.warn(error.message, error.fix)
        self._warn(error.problems)

    def _warn(self, problems: list[NodeError], proviso: str = "") -> None:
        alike: dict[tuple[str, str], list[str]] = {}
        for problem in problems:
            alike.setdefault((problem.message, problem.fix), []).append(problem.node)
        for (message, fix), names in alike.items():
            self.reporter.warn(f"{fold(names)}: {message}{proviso}", "" if proviso else fix)
