"""Turns a plan and a prepared job into each node's recipe, which serves it for every attempt of the run."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass, replace

from orchestrator.hardware.survey import Survey
from orchestrator.node import ranges
from orchestrator.node.convert import to_json
from orchestrator.node.protocol.checks import ExpectedHardware
from orchestrator.node.protocol.recipes import Enrol, Part, Recipe
from orchestrator.node.protocol.roles import machine_of
from orchestrator.node.protocol.runs import Manifest
from orchestrator.plan.model import NodePlan
from orchestrator.remote.commands import job_environment
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records.runs import Attempt, Run
from orchestrator.run.submit import expected_hardware, notify
from orchestrator.run.submit.enrolling import Pool
from orchestrator.shell_text import what_must_exist
from orchestrator.templates import prepare
from orchestrator.templates.model import Launch

_EPHEMERAL_PORTS = (32768, 60999)  # Linux's default


@dataclass(frozen=True)
class Prepared:
    """All that is known of a launch's nodes."""

    members: Survey
    launches: dict[str, Launch]  # of the members in rank order, and then of the spares
    with_spares: Survey | None = None  # of the whole pool, where spares stand by


def for_pool(attempt: Attempt, generation: int, prepared: Prepared, options: LaunchOptions) -> Pool:
    """Return the launch's pool, with the request that enrols each of its nodes."""
    run = attempt.run
    job = attempt.run.cluster.job
    plan = prepared.members.plan
    own_plans = {node.name: node for node in plan.nodes}
    pool_plans = {node.name: node for node in prepared.with_spares.plan.nodes} if prepared.with_spares else {}
    rules = replace(
        run.rules,
        is_network_proved=options.probe,
        has_spares=len(prepared.launches) > len(plan.nodes),
        rails=len(plan.nodes[0].rails),
    )
    common = Recipe(
        node="",
        rules=rules,
        part=Part(job_environment(run.node(plan.nodes[0].name), job), plan=None),
        command="",
        planned_addresses=ranges.pack(node.address for node in plan.nodes),
        shares_gpus=options.share,
        port=random.randrange(*_EPHEMERAL_PORTS),
        key=os.urandom(32).hex(),
        title=run.title,
        webhook=notify.url(job),
    )
    manifest = Manifest(
        run=run.id,
        created=run.created,
        attempt=attempt.number,
        attempt_created=attempt.created,
        nodes=(),
        job=to_json(job),
        plan=None,
        generation=generation,
        owner=run.owner,
        code=run.code,
    )
    pool = ranges.pack(prepared.launches)

    own_hardware = _expected_hardware(run, prepared.members, prepared, options)
    pool_hardware = _expected_hardware(run, prepared.with_spares, prepared, options)

    masters = {role: own.nodes[0] for role, own in plan.by_role().items()}
    master_ports = {role: own.master_port for role, own in plan.by_role().items()}
    enrolments = {}
    for name, launch in prepared.launches.items():
        role = run.role_of(name)
        parts = []
        if name in own_plans:
            parts.append(_part(run, own_plans[name], launch, own_hardware.get(name)))
        if prepared.with_spares:
            as_member = _with_size_of(masters[role], pool_plans[name])
            parts.append(_part(run, as_member, launch, pool_hardware.get(name)))
        program, script = what_must_exist(launch.command)
        recipe = replace(
            common,
            node=name,
            part=parts[0],
            part_with_spares=parts[1] if len(parts) > 1 else None,
            command=launch.command,
            later_commands=launch.later_commands,
            program=program,
            script=script,
            required_paths=launch.required_paths,
            is_master_port_fixed=role in prepared.members.fixed_ports,
            copying=launch.copying,
            address=(pool_plans.get(name) or own_plans[name]).address,
        )
        enrolments[name] = Enrol(
            recipe=recipe,
            manifest=replace(manifest, workdir=recipe.part.environment.workdir),
            pool=pool,
            size=len(plan.nodes),
            restarts=job.restarts,
            master_ports=master_ports,
        )
    return Pool(enrolments, options)


def _expected_hardware(
    run: Run, survey: Survey | None, prepared: Prepared, options: LaunchOptions
) -> dict[str, ExpectedHardware]:
    job = run.cluster.job
    if not survey or not (job.restarts or prepared.with_spares):  # a spare may step in for a drain
        return {}
    return expected_hardware.of_nodes(
        survey,
        members_plan=prepared.members.plan,
        nodes={name: run.node(name) for name in survey.facts},
        job=job,
        template_env=prepare.check(job) or {},
        shares_gpus=options.share,
    )


def _part(run: Run, node: NodePlan, launch: Launch, hardware: ExpectedHardware | None) -> Part:
    """Return what a node needs to take its part in one plan: the members' own, or the whole pool's."""
    job = run.cluster.job
    identity = {"ORCH_RUN_ID": run.id, "ORCH_NODE": machine_of(node.name), "ORCH_ROLE": node.role}
    environment = job_environment(run.node(node.name), job, {**node.env, **launch.env, **identity})
    return Part(
        environment=replace(environment, secrets=(*environment.secrets, *launch.secrets)),
        plan=node,
        gpus=node.gpus,
        devices=tuple(filter(None, (node.nic, *node.hcas))),
        sifts_log=node.sifts_log,
        hardware=hardware or ExpectedHardware(),
    )


def _with_size_of(member: NodePlan, node: NodePlan) -> NodePlan:
    """Return a node's part of the pool's plan, which counts the spares, with the number of nodes that its role has."""
    size: dict[str, str] = {name: member.env[name] for name in ("NNODES", "PET_NNODES") if name in member.env}
    reasons = {name: member.reasons[name] for name in size}
    return replace(node, env={**node.env, **size}, reasons={**node.reasons, **reasons})
