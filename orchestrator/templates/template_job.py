"""Prepares a job that has a template: looks at the nodes, runs the checks, finds the checkpoint, and renders."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from orchestrator.errors import InputError, NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.node.checkpoints.manifests import training_diff
from orchestrator.node.protocol.copying import Copying, Training
from orchestrator.node.protocol.recipes import LaterCommands
from orchestrator.node.protocol.series import Series
from orchestrator.plan.model import NodePlan, Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.templates import later, paths, probes, request
from orchestrator.templates.expressions import as_text
from orchestrator.templates.model import Launch
from orchestrator.templates.paths import PathValue
from orchestrator.templates.render import TemplateScope, Values, plan_values, within_limits
from orchestrator.templates.request import TemplateRequest
from orchestrator.templates.template import Template
from orchestrator.text import count
from orchestrator.transfer import checkpoints, disks, sync
from orchestrator.transfer.disks import Disk
from orchestrator.transfer.launching import Launching
from orchestrator.transfer.resume import Resume

_T = TypeVar("_T")


def check(job: Job) -> dict[str, str]:
    """Run the checks that need no nodes, and return the template's environment variables."""
    asked = request.read(job)
    template = asked.template
    if job.checkpoints and not job.checkpoints.path and not template.checkpoints:
        raise InputError("job.checkpoints has no path", "Add `path: output/checkpoint-*`.")
    if job.checkpoints and job.checkpoints.path and template.checkpoints:
        message = f"job.checkpoints.path is set, and the template {template.name} finds its checkpoints itself"
        raise InputError(message, "Take it out; `params.output_dir` says where they are.")

    def check_and_get_env() -> dict[str, str]:
        scope = TemplateScope(asked, {})
        scope.check()
        return scope.env()

    return within_limits(template, check_and_get_env)


def checkpoint_folder(job: Job) -> tuple[str, Series]:
    """Return `output_dir` as the user wrote it, and what the checkpoints in it look like."""
    asked = request.read(job)
    folder = within_limits(asked.template, lambda: TemplateScope(asked, {}).get("output_dir"))
    return folder, _series(job, asked.template)


def _series(job: Job, template: Template) -> Series:
    keep = job.checkpoints.keep if job.checkpoints else None
    return Series("", "", "checkpoint-*", layout=template.checkpoints or "", keep=keep or 0)


def _training(asked: TemplateRequest, scope: TemplateScope) -> Training:
    """Return the parameters and flags that tell this training from another.

    A default that is worked out is left out, since it follows from the other parameters or from the nodes.
    """
    values = {}
    for name, param in asked.template.params.items():
        if name in asked.given or not param.is_derived:
            values[name] = scope.get(name)
    for flag, words in asked.extra.items():
        values[flag.removeprefix("--")] = words or "true"
    texts = {}
    for name, value in values.items():
        if value not in (None, []):
            texts[name] = " ".join(map(as_text, value)) if isinstance(value, list) else as_text(value)
    return training_diff.essentials(texts)


class Preparation:
    """Prepares one job on the nodes of `fleet`. Call either `for_members` or `for_spares`, once.

    Each step adds to what the template knows about each node: the plan, then absolute paths, then the probes'
    answers, and last the checkpoint. In a dry run, what would refuse the job only warns.
    """

    def __init__(
        self,
        fleet: Fleet,
        job: Job,
        plan: Plan,
        launching: Launching,
        reporter: Reporter,
        services: Sequence[NodePlan] = (),
    ) -> None:
        self._services = services
        self._fleet = fleet
        self._job = job
        self._plan = plan  # the members', even where `fleet` holds the spares
        self._launching = launching
        self._reporter = reporter
        self._request = request.read(job)
        self._template = self._request.template
        # These three are by node.
        self._known: dict[str, Values] = {}
        self._paths: dict[str, list[PathValue]] = {}
        self._disks: dict[str, Disk] = {}  # empty if there is no path to look for, or a dry run could not look

    def for_members(self, has_spares: bool) -> dict[str, Launch]:
        """Return the launch of each node of the plan."""
        self._known = {
            node.name: plan_values(self._plan, node, self._launching.attempt, self._services)
            for node in self._plan.nodes
        }
        self._look_for_paths()
        training = self._describe_training()  # with paths as the user wrote them
        self._make_paths_absolute()
        probed = self._run_probes()
        self._run_checks()
        self._require_paths()
        resume = self._choose_checkpoint(training)

        commands = self._for_each_node(TemplateScope.command)
        later_commands = {}
        if self._job.goes_on_by_itself or has_spares:
            if resume and resume.is_in_own_folder:
                self._tell_all({"checkpoint": None})
            later_commands = self._later_commands(resumes=bool(resume), may_change_rank=has_spares)
        tokens = self._new_tokens()
        copying = resume.carry_out() if resume else {}  # last, as it moves files and every step above may refuse
        return {
            name: Launch(
                command=command,
                env=tokens | (resume.variables(name) if resume else {}),
                secrets=tuple(tokens),
                later_commands=later_commands.get(name, {}),
                required_paths=paths.required_at_restart(self._paths[name], self._disks.get(name)),
                copying=copying.get(name),
                probed=probed,
            )
            for name, command in commands.items()
        }

    def for_spares(self, pool_plan: Plan, members: Fleet, model: Launch) -> dict[str, Launch]:
        """Return the launch of each spare. `pool_plan` covers members and spares, and `model` is rank 0's launch."""
        process_counts = {node.nproc for node in self._plan.nodes}
        for name in self._fleet.sessions:
            if pool_plan[name].nproc not in process_counts:
                problem = NodeError(name, "it would run another number of processes than the nodes that it replaces")
                raise NotReady("a spare does not fit", problems=[problem])
            self._known[name] = plan_values(self._plan, pool_plan[name], self._launching.attempt, self._services)
        self._look_for_paths()
        self._require_paths()
        self._make_paths_absolute()
        self._tell_all(model.probed)

        resumes = bool(model.copying and self._template.checkpoints)
        copying = self._share_checkpoints_with_spares(members, model) if resumes else {}
        return {
            name: replace(
                model,
                later_commands=commands,
                required_paths=paths.required_at_restart(self._paths[name], self._disks.get(name)),
                copying=copying.get(name),
            )
            for name, commands in self._later_commands(resumes=resumes, may_change_rank=True).items()
        }

    # Evaluating the template

    def _for_each_node(self, work: Callable[[TemplateScope], _T]) -> dict[str, _T]:
        """Return what `work` makes of each node's scope, given what is known so far."""

        def on_all_nodes() -> dict[str, _T]:
            return {name: work(TemplateScope(self._request, known)) for name, known in self._known.items()}

        return within_limits(self._template, on_all_nodes)

    def _tell_all(self, values: Mapping[str, Any]) -> None:
        for known in self._known.values():
            known.update(values)

    def _param_by_node(self, name: str) -> dict[str, str]:
        """Return a parameter's value on each node where it has one."""
        if name not in self._template.params:
            return {}
        values = self._for_each_node(lambda scope: scope.get(name))
        return {node: value for node, value in values.items() if value}

    def _run_probes(self) -> dict[str, list[str]]:
        if not self._template.probes:
            return {}
        scripts = self._for_each_node(lambda scope: probes.script(self._template, scope))
        answers = probes.run(self._fleet, self._job, self._template, scripts)
        self._tell_all(answers)
        return answers

    def _run_checks(self) -> None:
        warnings = [advice for of_node in self._for_each_node(TemplateScope.check).values() for advice in of_node]
        for advice in dict.fromkeys(warnings):
            self._reporter.warn(advice.message, advice.fix)

    def _later_commands(self, *, resumes: bool, may_change_rank: bool) -> dict[str, dict[int, LaterCommands]]:
        output_dirs = self._param_by_node("output_dir") if resumes else {}

        def on_all_nodes() -> dict[str, dict[int, LaterCommands]]:
            return {
                name: later.commands(
                    self._request, known, output_dir=output_dirs.get(name), may_change_rank=may_change_rank
                )
                for name, known in self._known.items()
            }

        return within_limits(self._template, on_all_nodes)

    def _new_tokens(self) -> dict[str, str]:
        """Return a random secret for each of the template's `tokens` that the job does not set itself."""
        if self._launching.dry_run:  # it would print them
            return {}
        set_by_job = set(self._job.secrets).union(*(node.env for node in self._plan.nodes))
        return {name: secrets.token_hex(32) for name in self._template.tokens if name not in set_by_job}

    # The job's files

    def _look_for_paths(self) -> None:
        def look(session: Session) -> Disk:
            return disks.look(session, self._job, [each.path for each in self._paths[session.name]])

        self._paths = self._for_each_node(lambda scope: paths.values_in(self._template, scope))
        if not any(self._paths.values()):
            return
        try:
            with self._reporter.phase("Looking for the job's files"):
                self._disks = self._fleet.each(look, self._reporter).require("cannot show the job's files")
        except NotReady as error:
            self._refuse(error)

    def _make_paths_absolute(self) -> None:
        for name in self._disks:
            self._known[name].update(paths.absolute_on(name, self._paths[name], self._disks))

    def _require_paths(self) -> None:
        """Refuse a job whose inputs are missing. One that `setup` mentions only gets a warning."""
        problems = []
        perhaps_made_by_setup = []
        for name in self._disks:
            for missing in paths.missing_on(name, self._paths[name], self._disks):
                if self._launching.dry_run and sync.brings(self._job, missing.path):  # a dry run has not synced
                    continue
                error = paths.missing_error(name, missing, self._fleet[name].node.workdir)
                if missing.file_name in (self._job.setup or ""):
                    perhaps_made_by_setup.append(NodeError(name, f"{error.message}, unless `setup` makes it"))
                else:
                    problems.append(error)
        self._warn(perhaps_made_by_setup)
        if self._launching.dry_run:
            self._warn(problems)
        elif problems:
            nodes = count(len({problem.node for problem in problems}), "node")
            raise NotReady(f"files that the job needs are missing on {nodes} of {len(self._disks)}", problems=problems)

    # Checkpoints

    def _describe_training(self) -> Training:
        if not self._template.checkpoints:
            return {}
        scope = TemplateScope(self._request, self._known[self._plan.nodes[0].name])
        return within_limits(self._template, lambda: _training(self._request, scope))

    def _choose_checkpoint(self, training: Training) -> Resume | None:
        """Decide where the job starts from, and tell the template. This changes nothing on the nodes."""
        if not self._template.checkpoints or not self._disks:
            return None
        as_written = next(each.path for each in self._paths[self._plan.nodes[0].name] if each.name == "output_dir")
        output_dirs = self._param_by_node("output_dir")
        if all(disk.has_workdir for disk in self._disks.values()):
            checkpoints.require_volume(self._fleet, self._job, output_dirs, "params.output_dir")
        policy = next(iter(self._param_by_node("resume").values()), "auto")
        named = self._param_by_node("resume_from_checkpoint")
        resume = Resume(self._fleet, self._job, self._plan, self._launching, self._reporter)
        try:
            resume.decide(output_dirs, as_written, _series(self._job, self._template), training, policy, named)
        except NotReady as error:
            self._refuse(error)
            return None
        for name, known in self._known.items():
            known["checkpoint"] = resume.variables(name)["ORCH_CHECKPOINT"] or None
        return resume

    def _share_checkpoints_with_spares(self, members: Fleet, model: Launch) -> dict[str, Copying]:
        """Return the settings of each spare's copier. A first checkpoint from outside `output_dir` is copied now."""
        assert model.copying
        output_dirs = self._param_by_node("output_dir")
        outside_checkpoint = "" if model.copying.first.name else model.env["ORCH_CHECKPOINT"]
        if outside_checkpoint:
            everyone = Resume(Fleet([*members, *self._fleet]), self._job, self._plan, self._launching, self._reporter)
            everyone.gather_named(outside_checkpoint, model.copying.series)
        self._tell_all({"checkpoint": outside_checkpoint or None})
        return checkpoints.of_spares(self._fleet, self._job, output_dirs, model.copying)

    # Reporting

    def _refuse(self, error: NotReady) -> None:
        """Raise the error, or in a dry run show it as a warning."""
        if not self._launching.dry_run:
            raise error
        self._reporter.warn(error.message, error.fix)
        self._warn(error.problems)

    def _warn(self, problems: list[NodeError]) -> None:
        """Show one warning for each distinct problem, with the nodes that have it."""
        nodes: dict[tuple[str, str], list[str]] = {}
        for problem in problems:
            nodes.setdefault((problem.message, problem.fix), []).append(problem.node)
        for (message, fix), names in nodes.items():
            self._reporter.warn(f"{fold(names)}: {message}", fix)
