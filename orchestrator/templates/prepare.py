"""From a job and a plan to the command that each node starts."""

from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.events import QUIET, Reporter
from orchestrator.inventory.model import Job
from orchestrator.plan.model import Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.templates.model import Launch as Launch
from orchestrator.templates.model import Lineage as Lineage


def check(job: Job) -> dict[str, str]:
    """Refuses a bad template or parameter before any connection. Returns the template's variables."""
    if job.template is None:
        if job.params:
            raise InputError("job.params is set, but there is no template to use it", "Set `template` too.")
        return {}
    from orchestrator.templates import templated

    return templated.check(job)


def with_template_files(job: Job) -> Job:
    kept = dict(job.template_files)
    if job.template:
        from orchestrator.templates import catalog

        catalog.load(job.template, job.base_dir, kept)
    return replace(job, template_files=kept)


def prepare(
    fleet: Fleet,
    job: Job,
    plan: Plan,
    *,
    attempt: int = 1,
    dry_run: bool = False,
    reporter: Reporter = QUIET,
    lineage: Lineage | None = None,
    has_spares: bool = False,
) -> dict[str, Launch]:
    """Each node's launch, by name in rank order. A dry run changes nothing on the nodes."""
    launches = {node.name: Launch(job.command or "") for node in plan.nodes}
    if not job.template and not job.checkpoints:
        return launches
    planned = fleet.only(launches)
    if job.template:
        from orchestrator.templates.templated import Preparation

        launches = Preparation(planned, job, plan, attempt, dry_run, reporter, lineage).launches(has_spares)
    if job.checkpoints:
        from orchestrator.transfer import checkpoints

        found, copying = checkpoints.of_job(planned, job, plan, attempt == 1, dry_run, reporter)
        for name, launch in launches.items():
            env = launch.env | {"ORCH_CHECKPOINT": found.get(name, "")}
            launches[name] = replace(launch, env=env, copying=copying.get(name))
    return launches


def for_spares(
    spares: Fleet,
    job: Job,
    pool_plan: Plan,
    members: Fleet,
    plan: Plan,
    of_members: dict[str, Launch],
    reporter: Reporter,
) -> dict[str, Launch]:
    """Each spare's launch, after the model of rank 0's. It raises where a spare lacks something that the job needs."""
    model = of_members[plan.nodes[0].name]
    launches = dict.fromkeys(spares.sessions, replace(model, copying=None))
    if job.template:
        from orchestrator.templates.templated import Preparation

        preparation = Preparation(spares, job, plan, attempt=1, dry_run=False, reporter=reporter, lineage=None)
        launches = preparation.for_spares(pool_plan, members, model)
    if job.checkpoints and model.copying:
        from orchestrator.transfer import checkpoints

        copying = checkpoints.of_spares(spares, job, checkpoints.folders_of_job(spares, job, reporter), model.copying)
        launches = {name: replace(launch, copying=copying[name]) for name, launch in launches.items()}
    return launches
