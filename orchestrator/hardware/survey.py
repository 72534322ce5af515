"""Reads the nodes' facts, probes their networks and makes the plan, in two round trips."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from orchestrator.errors import NodeError, NotReady, OrchError
from orchestrator.events import QUIET, Reporter
from orchestrator.hardware import nat
from orchestrator.hardware.after_setup import prove_as_the_job_will_run
from orchestrator.hardware.assemble import assemble
from orchestrator.hardware.probing import Prober
from orchestrator.hardware.rdma_probing import prove_rdma
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.node.protocol.commands import Environment
from orchestrator.node.protocol.facts import ReadFacts
from orchestrator.node.protocol.runs import ClaimPort
from orchestrator.plan.facts import Facts
from orchestrator.plan.model import Plan, Unconnected
from orchestrator.plan.planner import Planner, ports_before_facts
from orchestrator.plan.proof import Proof, Trials
from orchestrator.plan.settings import TemplateEnvs
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import PendingCall, Session

_FACTS_LIMIT = 180.0


@dataclass(frozen=True)
class Survey:
    facts: dict[str, Facts]
    plan: Plan
    fixed_ports: tuple[str, ...] = ()  # the roles whose master port the user has chosen


def try_gather(fleet: Fleet, job: Job, reporter: Reporter = QUIET, *, thorough: bool = False) -> Outcomes[Facts]:
    """Read each node's facts, or its error.

    `thorough` asks ifconfig, ibv_devices, ibv_devinfo and nvidia-smi even where the kernel has answered.
    """

    def read(session: Session) -> Facts:
        node = session.node
        own_job = job.for_role(node.role)
        request = ReadFacts(Environment(node.workdir, dict(node.env), container=own_job.container), thorough)
        return assemble(node, own_job, session.ask(request, _FACTS_LIMIT))

    with reporter.phase("Discovering"):
        return fleet.each(read, reporter)


def gather(fleet: Fleet, job: Job, reporter: Reporter = QUIET, *, thorough: bool = False) -> dict[str, Facts]:
    return try_gather(fleet, job, reporter, thorough=thorough).require("could not be inspected")


def survey(
    fleet: Fleet,
    job: Job,
    *,
    probe: bool = True,
    template_env: TemplateEnvs | None = None,
    reporter: Reporter = QUIET,
    shares: Mapping[str, tuple[int, ...]] | None = None,
) -> Survey:
    """Discover the nodes, prove their network, and return the plan. Its warnings are not yet shown.

    It also claims a master port on each role's rank 0, for as long as that session lasts.
    """

    def plan_and_prove(facts: dict[str, Facts]) -> Planner:
        planner = Planner(fleet.nodes, job, facts, template_env, probing=probe, shares=shares)
        if probe:
            prove_rdma(fleet, job, planner.rails, reporter)
        return planner

    masters = {role: next(iter(peers)) for role, peers in fleet.by_role().items()}
    wanted = ports_before_facts(fleet.nodes, job, template_env)
    claims = {role: master.submit(ClaimPort(wanted[role])) for role, master in masters.items()}
    with Prober(fleet) if probe and len(fleet) > 1 else nullcontext() as prober:
        facts, planner = prove_as_the_job_will_run(fleet, job, gather(fleet, job, reporter), plan_and_prove, reporter)
        ports = {
            role: _master_port(master, claims[role], wanted[role], planner.wanted_ports[role])
            for role, master in masters.items()
        }
        fixed_ports = tuple(role for role, port in planner.wanted_ports.items() if port)
        trials = None
        try:
            if prober and planner.contest.proofs:
                with reporter.phase("Proving the network"):
                    trials = prober.prove(planner.contest.proofs)
            return Survey(facts, planner.plan(ports, trials), fixed_ports)
        except Unconnected as refusal:
            raise nat.explain(refusal, fleet, facts) from None


def addresses(fleet: Fleet, reporter: Reporter) -> dict[str, str]:
    """Return each node's address on the best network that is proved between them all, or nothing if there is none."""
    try:
        with Prober(fleet) as prober:
            contest = Planner(fleet.nodes, Job(), gather(fleet, Job(), reporter)).contest
            with reporter.phase("Proving the network"):
                network = contest.decide(prober.prove(contest.proofs) if contest.proofs else None)
    except OrchError as error:
        reporter.warn(f"the files go through this machine, once for each node: {error.message}", error.fix)
        return {}
    return {name: end.address for name, end in network.ends.items()}


def probe_every_pair(fleet: Fleet, planner: Planner) -> tuple[list[Proof], Trials]:
    """Try every candidate network between all nodes, both ways. `plan.proof` reads the results."""
    proofs = planner.contest.proofs
    if not proofs:
        return [], {}
    with Prober(fleet) as prober:
        return proofs, prober.try_all(each.legs for each in proofs)


def report_warnings(plan: Plan, reporter: Reporter) -> None:
    for warning in plan.warnings:
        reporter.warn(f"{fold(warning.nodes)}: {warning.message}" if warning.nodes else warning.message, warning.fix)


def _master_port(master: Session, claim: PendingCall[int | None], claimed: int | None, wanted: int | None) -> int:
    try:
        port = claim.result()
        if wanted != claimed:  # a node's own environment names one
            port = master.ask(ClaimPort(wanted))
    except NodeError as error:
        raise NotReady("no master port could be claimed", problems=[error]) from None
    if port is None:
        taken = f"port {wanted} is in use, or not open to this user" if wanted else "500 ports from 29500 up are in use"
        fix = "Choose another `master_port`, or leave it and MASTER_PORT unset and orch finds a free one."
        raise NotReady("the master port is not free", problems=[NodeError(master.name, taken, fix)])
    return port
