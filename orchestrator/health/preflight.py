"""The checks before every start. They ask the nodes nothing more, and repeat no warning of the plan.

No fault of a node refuses: each spares some jobs, and orch cannot know what a command does.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from orchestrator.events import Reporter
from orchestrator.health import basics, drift, launchers, torchrun
from orchestrator.health.model import SKIPPED, WARN, Answer, Answers, Said, folded
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.plan.facts import Facts
from orchestrator.plan.hcas import CLOSED
from orchestrator.plan.model import NodePlan, Plan
from orchestrator.shell_text import names_in
from orchestrator.text import size

_NOTE = SKIPPED  # said, but not as a warning


def preflight(facts: dict[str, Facts], plan: Plan, job: Job, reporter: Reporter) -> None:
    if plan.nodes[0].env.get("PET_NNODES") == str(len(plan.nodes)):  # or the user has a scheme of their own
        torchrun.check(job, len(plan.nodes), reporter)
    launchers.check(job, len(plan.nodes), reporter)
    warned = {name for warning in plan.warnings if warning.topic == "rdma-closed" for name in warning.nodes}
    answers = [
        (node.name, answer)
        for node in plan.nodes
        for answer in _of_node(facts[node.name], node, job, len(plan.nodes) > 1, node.name in warned)
    ]
    for finding in folded("", [*answers, *_between_nodes(facts, plan, job)]):
        if finding.level == WARN:
            reporter.warn(f"{fold(finding.nodes)}: {finding.message}", finding.fix)
        elif finding.level == _NOTE:
            reporter.note(f"{fold(finding.nodes)}: {finding.message} {finding.fix}")


def _of_node(facts: Facts, node: NodePlan, job: Job, several: bool, verbs_warned: bool) -> Answers:
    host = facts.host
    found = [*basics.logind(facts), *basics.variables(facts, basics.settings(facts, node.env))]
    if not (job.container and job.container.name):  # one that orch starts has the host's /dev/shm
        found += basics.shm(host.shm_bytes, host.shm_free_bytes) if node.gpus or _on_torch(facts, job) else ()
    if node.gpus:
        found += basics.iommu(facts)
    if several and not verbs_warned and any(why in CLOSED for why in node.left_out.values()):
        found += basics.verbs(facts)
    yield from (answer for answer in found if answer.level == WARN)
    if several and node.rdma and not job.container:  # a container's limit is its engine's, and known only there
        yield from _memlock(facts)


def _on_torch(facts: Facts, job: Job) -> bool:
    return bool(job.template or facts.job.torch_version) or any("torchrun" in name for name in names_in(job.command))


def _memlock(facts: Facts) -> Iterator[Answer]:
    """A job starts with its soft limit raised to the hard one."""
    limit = facts.host.memlock_hard
    for answer in basics.memlock(limit):
        if answer.level == WARN and facts.host.uid == 0:
            yield Answer(
                _NOTE, f"memlock is {size(limit or 0)}, which binds root if it lacks CAP_IPC_LOCK.", answer.fix
            )
        elif answer.level == WARN:
            yield answer


def _between_nodes(facts: Mapping[str, Facts], plan: Plan, job: Job) -> Said:
    members = {node.name: facts[node.name] for node in plan.nodes}
    yield from drift.collective_settings({n.name: basics.settings(facts[n.name], n.env) for n in plan.nodes})
    torches = drift.of(members, drift.torch)
    alike = len(set(torches.values()) - {""}) < 2
    yield from drift.compare(drift.of(members, drift.library) if alike else torches, drift.SAME_TORCH)
    if any(node.gpus for node in plan.nodes):
        yield from drift.compare(drift.of(members, drift.driver), "Install one version everywhere.")
        if not job.container:
            yield from drift.compare(drift.of(members, drift.rocm), "Install one version everywhere: `orch play rocm`.")
