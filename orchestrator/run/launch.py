"""One attempt, from the first connection to its verdict."""

from __future__ import annotations

import os
import random
from contextlib import closing
from dataclasses import replace

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hardware.survey import report_warnings, survey
from orchestrator.health.preflight import preflight
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.node import ranges
from orchestrator.node.convert import to_json
from orchestrator.node.protocol.runs import Arm, ClaimGpus, Manifest, NodeState, Report, Rules, Spec
from orchestrator.plan.model import Plan
from orchestrator.remote import images
from orchestrator.remote.commands import job_environment
from orchestrator.remote.fleet import Fleet
from orchestrator.run import explain, hardware_faults, lookup, nodes, notify, recovery, states
from orchestrator.run.contact import Contact
from orchestrator.run.control import Judged, Phase, rules_for
from orchestrator.run.controller import Controller
from orchestrator.run.mirror import clock_offset
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records import Attempt, Run, all_runs
from orchestrator.run.sharing import Shares
from orchestrator.run.states import RunState
from orchestrator.run.status import status
from orchestrator.run.waiting import Wait
from orchestrator.shell_text import what_must_exist
from orchestrator.templates import prepare
from orchestrator.text import count

_EARLIER_RUNS = 20
_EPHEMERAL_PORTS = (32768, 60999)  # Linux's default


def launch(controller: Controller, options: LaunchOptions) -> None:
    """An OrchError means that nothing has started, and up to `sync` that nothing of the job's was written."""
    run, job, reporter = controller.run, controller.run.cluster.job, controller.reporter
    number = controller.machine.number + 1

    fleet, shares = connect(controller, options)
    hardware_faults.warn(fleet.nodes, reporter)
    images.get_ready(fleet, job, reporter)
    plan = make_plan(fleet, job, options, shares, reporter)
    claims = admit(fleet, plan, run, options)
    if sync(fleet, plan, run, options, reporter):
        plan = make_plan(fleet, job, options, shares, Reporter())
    launches = prepare.prepare(fleet, job, plan, attempt=number, reporter=reporter, lineage=_lineage(run, options))
    attempt = record(run, number, fleet, plan, launches)
    rules = _rules(controller, plan, launches)
    arms = _requests_to_arm(attempt, plan, rules, launches, claims, controller.generation)
    arm_and_go(controller, attempt, plan, rules, fleet, arms)
    watch_and_judge(controller, options)


def connect(controller: Controller, options: LaunchOptions) -> tuple[Fleet, Shares]:
    """A job that takes whatever is free, or waits, has its GPUs before it has a plan."""
    run, job = controller.run, controller.run.cluster.job
    failed = Attempt(run, controller.machine.number) if controller.machine.number >= controller.since else None
    reached = nodes.reach(run, controller.connector, controller.generation, failed)
    if not (options.queue or options.after or job.gpus or job.nnodes):
        return nodes.choose(run, reached, controller.reporter, options.suspects), {}
    with closing(Wait(controller, options, reached)) as wait:
        return wait.until_served()


def make_plan(fleet: Fleet, job: Job, options: LaunchOptions, shares: Shares, reporter: Reporter) -> Plan:
    env = prepare.check(job)
    found = survey(fleet, job, probe=options.probe, template_env=env, reporter=reporter, shares=shares, will_arm=True)
    report_warnings(found.plan, reporter)
    preflight(found.facts, found.plan, job, reporter)
    return found.plan


def admit(fleet: Fleet, plan: Plan, run: Run, options: LaunchOptions) -> dict[str, ClaimGpus]:
    """Each helper holds its node's GPUs until the supervisor takes them over."""
    arrival = 0 if run.latest.number else options.arrival or None
    claims = {node.name: ClaimGpus(node.gpus, run.id, options.share, run.owner, arrival) for node in plan.nodes}
    with_gpus = fleet.only(name for name, claim in claims.items() if claim.indexes)
    with_gpus.each(lambda session: session.ask(claims[session.name])).require("cannot start; nothing was started")
    return {name: replace(claim, arrival=0) for name, claim in claims.items()}


def sync(fleet: Fleet, plan: Plan, run: Run, options: LaunchOptions, reporter: Reporter) -> bool:
    """Returns whether it may have changed a file that the plan rests on."""
    if not run.cluster.job.sync and not run.has_own_folder:
        return False
    from orchestrator.run import code

    changed = code.deliver(run, fleet, plan, options, reporter)
    return changed and any("NCCL_CONF_FILE" in node.env for node in fleet.nodes)


def record(run: Run, number: int, fleet: Fleet, plan: Plan, launches: dict[str, prepare.Launch]) -> Attempt:
    skewed = fleet.only(session.name for session in fleet if session.clock_offset)
    offsets = skewed.each(lambda session: clock_offset(session, measured=True)).require("cannot be reached")
    planned = tuple(replace(node, command=launches[node.name].command) for node in plan.nodes)
    Attempt(run, number).write("plan", replace(plan, nodes=planned))
    arming = {node.name: Report(NodeState.ARMING, offset=offsets.get(node.name, 0.0)) for node in plan.nodes}
    return run.add_attempt(number, list(arming), arming)


def arm_and_go(
    controller: Controller, attempt: Attempt, plan: Plan, rules: Rules, fleet: Fleet, arms: dict[str, Arm]
) -> None:
    machine = controller.machine
    with controller.reporter.phase("Running setup" if attempt.run.cluster.job.setup else "Arming"):
        controller.follow(attempt, rules, fleet.sessions, arms, _announcement(attempt, plan))
        controller.wait_for(Phase.WATCHING, Phase.SWEEPING, Phase.JUDGING)
    if machine.went is not None:
        if attempt.number > 1 and rules.notifies:
            words = f"has started attempt {attempt.number} on {fold(attempt.names)}"
            controller.notifier.post("restart", RunState.RUNNING, words)
        return
    if machine.problems and attempt.number == controller.since:
        controller.wait_for(Phase.JUDGING)
        controller.drain()
        problems = [NodeError(name, problem.message, problem.fix) for name, problem in machine.problems.items()]
        if attempt.number == 1:
            nodes.forget(attempt.run, fleet)
        raise NotReady(
            f"{count(len(problems), 'node')} of {len(fleet)} cannot start; nothing was started", "", problems
        )
    if any(report.absent and report.cause and report.cause.on_purpose for report in machine.view.reports.values()):
        controller.wait_for(Phase.JUDGING)
        attempt.remove()  # whoever came first may be using its number
        raise nodes.Superseded


def take_up_next(controller: Controller, options: LaunchOptions) -> None:
    """Follows the attempt that the supervisors have made by themselves."""
    from orchestrator.node.supervise.rollcall import following

    run, last = controller.run, controller.attempt
    attempt = Attempt(run, last.number + 1)
    if run.latest.number < attempt.number:
        if plan := last.plan():
            attempt.write("plan", plan)
        arming = {name: Report(NodeState.ARMING, offset=report.offset) for name, report in last.states().items()}
        attempt = run.add_attempt(attempt.number, last.names, arming)
    last.write("restarting", {})
    controller.reporter.note(
        f"Attempt {last.number} failed, and the nodes have begun attempt {attempt.number} by themselves."
    )
    controller.follow(attempt, following(controller.machine.rules))
    watch_and_judge(controller, options)


def watch_and_judge(controller: Controller, options: LaunchOptions) -> None:
    phase, attempt = controller.wait_for(Phase.JUDGING), controller.attempt
    if phase is not Phase.LEFT:
        controller.drain()
    if states.run_state(controller.machine.view.reports) is RunState.SUCCEEDED:
        hardware_faults.forget(map(attempt.run.node, attempt.names))
    if phase is Phase.JUDGING and controller.machine.is_overtaken:
        controller.send(Judged())
    elif phase is Phase.JUDGING:
        verdict, before = explain.last_verdicts(attempt, controller.since)
        options.suspects = tuple(recovery.suspects(verdict, before))
        hopeless = recovery.hopeless(verdict, before)
        if not hopeless and not attempt.is_restarting:  # as it is for a controller that took over just now
            attempt.write("restarting", {})
            if controller.machine.posts:
                controller.notifier.failure(attempt, verdict, RunState.RESTARTING)
        controller.send(Judged(f" on {verdict.place}: {verdict.cause}" if verdict else "", hopeless))


def _rules(controller: Controller, plan: Plan, launches: dict[str, prepare.Launch]) -> Rules:
    run, machine = controller.run, controller.machine
    rules = replace(run.rules, proved=plan.proved, pauses=machine.pauses)
    rules = replace(rules, copies=all(launch.copying for launch in launches.values()))
    if rules.time_limit:
        spent = sum(states.running_time(each.states()) for each in run.attempts() if each.number >= controller.since)
        rules = replace(rules, time_limit=max(0.0, rules.time_limit - spent))
    rules = rules_for(rules, machine.number + 1, machine.last_attempt, any(node.gpus for node in plan.nodes))
    return rules if all(launch.again for launch in launches.values()) else replace(rules, restarts=0)


def _lineage(run: Run, options: LaunchOptions) -> prepare.Lineage | None:
    if not (run.cluster.job.template and run.has_own_folder):
        return None

    def precedes(other: Run) -> bool:
        same = (other.name, other.owner) == (run.name, run.owner) and other.created < run.created
        return same and other.has_own_folder and not status(other).live

    earlier = [other.id for other in lookup.readable(all_runs(), precedes, Contact())][::-1]
    return prepare.Lineage(run.id, tuple(earlier[:_EARLIER_RUNS]), bool(options.like))


def _requests_to_arm(
    attempt: Attempt,
    plan: Plan,
    rules: Rules,
    launches: dict[str, prepare.Launch],
    claims: dict[str, ClaimGpus],
    generation: int,
) -> dict[str, Arm]:
    run, job, names, key = attempt.run, attempt.run.cluster.job, ranges.pack(attempt.names), os.urandom(32).hex()
    arms, webhook, told_job, port = {}, notify.url(job), to_json(job), random.randrange(*_EPHEMERAL_PORTS)
    for node in plan.nodes:
        launch = launches[node.name]
        identity = {"ORCH_RUN_ID": run.id, "ORCH_NODE": node.name, "ORCH_ATTEMPT": str(attempt.number)}
        environment = job_environment(run.node(node.name), job, {**node.env, **launch.env, **identity})
        environment = replace(environment, secrets=(*environment.secrets, *launch.secrets))
        needed = what_must_exist(launch.command)
        spec = Spec((), node.rank, rules, key, node.address, plan.master_port, launch.command, environment, *needed)
        devices = tuple(filter(None, (node.nic, *node.hcas)))
        spec = replace(spec, sifts_log=node.sifts_log, devices=devices, title=run.title, webhook=webhook)
        spec = replace(spec, again=launch.again or spec.again, copying=launch.copying, port=port)
        planned = replace(node, command=launch.command)
        manifest = Manifest(
            run.id, run.created, attempt.number, attempt.created, (), told_job, planned, generation, run.owner
        )
        manifest = replace(manifest, workdir=environment.workdir, code=run.code)
        arms[node.name] = Arm(spec, manifest, claims[node.name], names)
    return arms


def _announcement(attempt: Attempt, plan: Plan) -> str:
    parts = [f"{count(plan.world_size, 'rank')} on {fold(node.name for node in plan.nodes)}"]
    if len(plan.nodes) > 1 and plan.network and not plan.network.startswith("127."):
        parts.append(f"network {plan.network}" + ("" if plan.proved else " (not proved)"))
    if attempt.run.cluster.job.gpus and len({node.gpus for node in plan.nodes}) == 1:
        parts.append(f"GPU {','.join(map(str, plan.nodes[0].gpus))}")
    if any(node.rdma for node in plan.nodes):
        parts.append("RDMA")
    again = f", attempt {attempt.number}" if attempt.number > 1 else ""
    return f"{attempt.run.title}{again}: {', '.join(parts)}"
