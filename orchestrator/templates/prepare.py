"""Turns a job and its plan into the command that each node starts.

Templates and checkpoints are imported where they are used, which keeps Jinja2 out of the start of a plain job.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.errors import InputError, NotReady
from orchestrator.events import QUIET, Reporter
from orchestrator.inventory.mistakes import located
from orchestrator.inventory.model import Job
from orchestrator.plan.model import NodePlan, Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.templates.model import Launch as Launch
from orchestrator.transfer.launching import Launching

if TYPE_CHECKING:
    from orchestrator.node.protocol.series import Series


def check(job: Job) -> dict[str, dict[str, str]]:
    """Refuse a bad template or parameter before any connection. Returns, by role, its template's variables."""
    jobs = job.by_role()
    if job.params and not any(each.template for each in jobs.values()):
        raise InputError("job.params is set, but there is no template to use it", "Set `template` too.")
    variables = {}
    for role, own_job in jobs.items():
        with located(f"{job.roles[role].place}: {role}") if job.roles else nullcontext():
            variables[role] = _check_role(own_job)
    if job.roles and job.params:
        from orchestrator.templates import request

        request.refuse_unused_params(job)
    return variables


def _check_role(job: Job) -> dict[str, str]:
    if job.template is None:
        if job.params:
            raise InputError("params is set, but there is no template to use it", "Set `template` too.")
        return {}
    from orchestrator.templates import template_job

    return template_job.check(job)


def with_template_files(job: Job) -> Job:
    """Return the job with its template's files and `stop_grace`, so that later edits do not reach this run."""
    job = _with_grace_of_template(job)
    texts = dict(job.template_files)
    for name in filter(None, (each.template for each in job.by_role().values())):
        from orchestrator.templates import catalog

        catalog.load(name, job.base_dir, saved_texts=texts)
    return replace(job, template_files=texts)


def has_checkpoints(job: Job) -> bool:
    """Return whether orch looks after this job's checkpoints, because the job or its template asks for that."""
    job = job.main
    if job.checkpoints:
        return True
    if not job.template:
        return False
    from orchestrator.templates import request

    return bool(request.read(job).template.checkpoints)


def checkpoint_folder(job: Job) -> tuple[str, Series]:
    """Return the folder of a job's checkpoints as the user wrote it, and a series without its place on a node."""
    job = job.main
    if job.checkpoints and job.checkpoints.path:
        from orchestrator.transfer import checkpoints

        return checkpoints.model_series(job)
    from orchestrator.templates import template_job

    return template_job.checkpoint_folder(job)


def prepare(
    fleet: Fleet,
    job: Job,
    plan: Plan,
    launching: Launching,
    reporter: Reporter = QUIET,
    has_spares: bool = False,
    services: Sequence[NodePlan] = (),
) -> dict[str, Launch]:
    """Return each node's launch, by name in rank order. A dry run changes nothing on the nodes.

    `job` and `plan` are one role's, and `services` are the nodes of the roles that it needs.
    """
    launches = {node.name: Launch(job.command or "") for node in plan.nodes}
    planned = fleet.only(launches)
    if job.template:
        from orchestrator.templates.template_job import Preparation

        launches = Preparation(planned, job, plan, launching, reporter, services).for_members(has_spares)
    if job.checkpoints and job.checkpoints.path:
        launches = _with_checkpoint(launches, planned, job, plan, launching, reporter)
    return launches


def _with_grace_of_template(job: Job) -> Job:
    """Return the job with its template's `stop_grace`, if that has one and the job sets none."""
    name = job.main.template
    if not name or job.stop_grace_from or job.stop_grace != Job.stop_grace:
        return job
    from orchestrator.templates import catalog

    template = catalog.load(name, job.base_dir, dict(job.template_files))
    if template.stop_grace is None:
        return job
    return replace(job, stop_grace=template.stop_grace, stop_grace_from="template")


def _with_checkpoint(
    launches: dict[str, Launch], fleet: Fleet, job: Job, plan: Plan, launching: Launching, reporter: Reporter
) -> dict[str, Launch]:
    """Choose the checkpoint for a job with `checkpoints.path`, and add its variables to the launches."""
    from orchestrator.node.checkpoints.manifests import names
    from orchestrator.transfer import checkpoints
    from orchestrator.transfer.resume import Resume

    without_checkpoint = {
        name: replace(each, env=each.env | names.variables("", "", "")) for name, each in launches.items()
    }
    folders = checkpoints.folders_of_job(fleet, job, reporter)
    if len(folders) < len(fleet):  # a workdir is missing, which arming refuses
        return without_checkpoint
    checkpoints.require_volume(fleet, job, folders, "job.checkpoints")
    resume = Resume(fleet, job, plan, launching, reporter)
    try:
        resume.decide(folders, *checkpoints.model_series(job))
    except NotReady as error:
        if not launching.dry_run:
            raise
        reporter.warn(error.message, error.fix)
        return without_checkpoint
    copying = resume.carry_out()
    return {
        name: replace(launch, env=launch.env | resume.variables(name), copying=copying.get(name))
        for name, launch in launches.items()
    }


def for_spares(
    spares: Fleet,
    job: Job,
    pool_plan: Plan,
    members: Fleet,
    plan: Plan,
    of_members: dict[str, Launch],
    reporter: Reporter,
    services: Sequence[NodePlan] = (),
) -> dict[str, Launch]:
    """Return each spare's launch, modelled on rank 0's. Raises where a spare lacks something that the job needs."""
    model = of_members[plan.nodes[0].name]
    launches = dict.fromkeys(spares.sessions, replace(model, copying=None))
    if job.template:
        from orchestrator.templates.template_job import Preparation

        preparation = Preparation(spares, job, plan, Launching(), reporter, services)
        launches = preparation.for_spares(pool_plan, members, model)
    if job.checkpoints and job.checkpoints.path and model.copying:
        from orchestrator.transfer import checkpoints

        folders = checkpoints.folders_of_job(spares, job, reporter)
        copying = checkpoints.of_spares(spares, job, folders, model.copying)
        launches = {name: replace(launch, copying=copying[name]) for name, launch in launches.items()}
    return launches
