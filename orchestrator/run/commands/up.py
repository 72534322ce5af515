"""`orch up`, and what it shares with `orch restart`: a launch, and then staying for as long as the user does."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator import files, owners
from orchestrator.errors import InputError, NotReady, OrchError
from orchestrator.events import Reporter
from orchestrator.hardware.survey import report_warnings, survey
from orchestrator.inventory import roles, workdir
from orchestrator.inventory.load import load, varied
from orchestrator.inventory.model import Cluster, Job
from orchestrator.inventory.requirements import with_packages
from orchestrator.node.protocol.roles import hosts_variable
from orchestrator.plan.model import NodePlan, Plan
from orchestrator.remote.access import Access
from orchestrator.remote.commands import secret_values
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet
from orchestrator.run.commands import background
from orchestrator.run.contact import code, posts
from orchestrator.run.contact.visit import Contact
from orchestrator.run.controller.driver import Controller
from orchestrator.run.controller.follow import as_mirrored, with_warnings
from orchestrator.run.controller.machine import Phase
from orchestrator.run.observe.lines import Block
from orchestrator.run.observe.logs import LogReader
from orchestrator.run.options import LaunchOptions
from orchestrator.run.records import adoption
from orchestrator.run.records.runs import ControllerRecord, Run
from orchestrator.run.records.status import Status, status
from orchestrator.run.submit import launch, launches, nodes, notify, resuming
from orchestrator.run.submit.launch import Launched, Launcher
from orchestrator.run.submit.waiting import GoesOnWaiting
from orchestrator.templates import prepare
from orchestrator.transfer import walk

_SET_BY = {"ORCH_CHECKPOINT": "the newest complete checkpoint", "ORCH_CHECKPOINT_STEP": "that checkpoint's step"}
_LOCK_PATIENCE = 15.0  # an earlier controller on this machine has so long to end


@dataclass(frozen=True)
class Caller:
    """Who starts the run, and how long they stay."""

    access: Access
    reporter: Reporter
    show: Callable[[Block], None] | None  # gets the output; to raise is to leave
    leave: threading.Event  # once it is set, return as soon as the job has started
    typed: dict[str, str] = field(default_factory=dict)  # passphrases, which a background controller cannot ask for

    @classmethod
    def of(
        cls,
        access: Access | None,
        reporter: Reporter,
        show: Callable[[Block], None] | None,
        leave: threading.Event | None,
    ) -> Caller:
        """Make a caller that remembers the passphrases it is given. One that wants no output leaves at the start."""
        leave = leave or threading.Event()
        if not show:
            leave.set()

        access = access or Access()
        typed: dict[str, str] = {}
        if ask := access.ask_secret:

            def ask_and_keep(prompt: str) -> str:
                typed[prompt] = ask(prompt)
                return typed[prompt]

            access = replace(access, ask_secret=ask_and_keep)
        return cls(access, reporter, show, leave, typed)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised again once the run has been stopped."""

    def __init__(self, run: Run) -> None:
        self.run = run


def dry_run(cluster: Cluster, options: LaunchOptions, access: Access | None, reporter: Reporter) -> Plan:
    """Return the plan that `up` would follow. Nothing on the nodes changes, so nothing is synced or pulled."""
    cluster = roles.assigned(cluster)
    template_env = prepare.check(cluster.job)
    resuming.check(prepare.has_checkpoints(cluster.job), options)
    for note in cluster.notes:
        reporter.warn(note)
    unrecorded = Run(os.urandom(4).hex())
    unrecorded.cluster = workdir.filled(cluster, unrecorded.id)
    with Connector(access, reporter) as connector:
        fleet = nodes.choose(unrecorded, nodes.reach(unrecorded, connector), reporter)
        plan = survey(fleet, cluster.job, probe=options.probe, template_env=template_env, reporter=reporter).plan
        report_warnings(plan, reporter)
        prepared = launches.of_members(
            unrecorded,
            plan,
            attempt=1,
            members=fleet,
            spares=Fleet([]),
            options=options,
            connector=connector,
            reporter=reporter,
            dry_run=True,
        )
    plan = replace(plan, nodes=tuple(_with_launch(node, prepared[node.name]) for node in plan.nodes))
    return _with_roles(plan) if cluster.job.roles else plan


def _with_roles(plan: Plan) -> Plan:
    """Return the plan with the variables that tell of the roles, which the nodes set for each attempt."""
    hosts = {hosts_variable(role): " ".join(own.addresses().values()) for role, own in plan.by_role().items()}
    reasons = {"ORCH_ROLE": "the node's role", **dict.fromkeys(hosts, "the addresses of that role's nodes")}
    planned = [
        replace(node, env={**node.env, "ORCH_ROLE": node.role, **hosts}, reasons=node.reasons | reasons)
        for node in plan.nodes
    ]
    return replace(plan, nodes=tuple(planned))


def _with_launch(node: NodePlan, launch: prepare.Launch) -> NodePlan:
    """Return the node's plan with the command and the variables that its launch adds."""
    added = {name: value for name, value in launch.env.items() if node.env.get(name) != value}
    reasons = node.reasons | {name: _SET_BY.get(name, "set by the template") for name in added}
    return replace(node, env=node.env | added, reasons=reasons, command=launch.command or None)


def cluster_like(model: Run, source: str | None, **changes: Any) -> Cluster:
    """Return the nodes and job of the run that `up --like` names, with the `changes` that `load` would take."""
    cluster = roles.unassigned(workdir.unfilled(model.cluster, model.id))
    if model.from_nodes:
        cluster = replace(cluster, job=adoption.vetted(cluster.job, load(source or cluster.source).job))
    changed = varied(cluster, **changes)
    if changed.job.sync != cluster.job.sync:
        raise InputError("--like takes the run's own code, so `sync` cannot change", "Leave out one of the two.")
    return changed


def up(cluster: Cluster, options: LaunchOptions, caller: Caller) -> Status:
    """Start a new run, and follow it for as long as the caller stays.

    A run that never started leaves no record, unless `down` was typed for it.
    """
    cluster = _checked(cluster, options, caller.reporter)
    run = Run(os.urandom(4).hex())
    try:
        run.create(cluster, owners.me())
        if run.store.error:
            raise run.store.error
        if cluster.job.sync and options.like:
            code.copy(Run(options.like), run)
        elif cluster.job.sync:
            code.take(run, caller.reporter)
        with Connector(caller.access, caller.reporter) as connector:
            return launch_and_follow(run, generation=0, connector=connector, options=options, caller=caller)
    except nodes.Superseded:
        run.mark_down(0)
        return status(run)
    except BaseException as error:
        if not run.attempts() or isinstance(error, NotReady):
            _withdraw(run, caller)
        raise


def _checked(cluster: Cluster, options: LaunchOptions, reporter: Reporter) -> Cluster:
    """Return the cluster as the run is to record it. Refuses all that can be refused without asking a node."""
    cluster = replace(cluster, job=prepare.with_template_files(with_packages(cluster.job)))
    cluster = roles.assigned(cluster)
    check(cluster.job, has_code=bool(options.like))
    resuming.check(prepare.has_checkpoints(cluster.job), options)
    if resuming.is_follow_up(cluster, options):
        cluster = replace(cluster, job=replace(cluster.job, checkpoints=None, on_nan="warn"))
        reporter.note(
            f"This is not run {options.after}'s program, so orch neither resumes nor keeps checkpoints for it. "
            f"To give it that run's newest, add `--from {options.after}`."
        )
    resuming.check_rollback(cluster.job)
    if len(cluster.active) < (cluster.job.nnodes or 0):
        message = f"nnodes is {cluster.job.nnodes}, and there are only {len(cluster.active)} nodes that are no spares"
        raise NotReady(message, "Lower it, or add nodes.")
    if options.queue and options.share:
        raise InputError("--queue waits for free GPUs, and --share does not", "Leave one out.")
    for note in cluster.notes:
        reporter.warn(note)
    return cluster


def _withdraw(run: Run, caller: Caller) -> None:
    """Remove a run that never started: its record, and the folders that were made for it on the nodes."""
    try:
        with Contact(caller.access) as contact:
            code.withdraw(run, contact)
    finally:
        run.remove()


def check(job: Job, has_code: bool = False) -> None:
    """Raise if this machine lacks something that the job needs. `has_code` says that a snapshot exists already."""
    for name, role in job.roles.items():
        if not job.for_role(name).command and not job.for_role(name).template:
            raise InputError(f"{role.place}: {name} has no command to run", "Give it a `command` or a `template`.")
    if not job.main.command and not job.main.template:
        raise InputError(
            "there is no command to run",
            "Set `job.command` or `job.template` in the inventory, or give one: orch up -- torchrun train.py",
        )
    prepare.check(job)
    secret_values(job)
    notify.url(job)
    if job.sync and not has_code:
        walk.check(job)
    files.check_home()


def launch_and_follow(
    run: Run, generation: int, connector: Connector, options: LaunchOptions, caller: Caller
) -> Status:
    """Launch the run, and stay with it for as long as the caller does.

    The status is that of this controller's own last attempt, whatever another has started since.
    """
    last_before_waiting = run.latest.number
    lock = run.take_control(patience=_LOCK_PATIENCE)
    if lock is None:
        raise NotReady(f"run {run.id} has another controller on this machine", "Resume or end that `orch` first.")
    launcher = Launcher(
        run=run,
        attempt=max(last_before_waiting, run.latest.number) + 1,
        generation=generation,
        options=options,
        connector=connector,
        reporter=caller.reporter,
        leave=caller.leave,
    )
    try:
        run.introduce(ControllerRecord("attached", os.getpid(), first_attempt=launcher.attempt))
        try:
            launched = launch.launch(launcher)
        except GoesOnWaiting:
            background.hand_over(launcher, pool=None, lock=lock, typed=caller.typed)
            return status(run)
        controller = _attend(launched, connector, caller)
        has_left = controller.machine.phase is Phase.LEFT
        if has_left and controller.machine.standing.restarts_left:
            background.hand_over(launcher, pool=launched.pool, lock=lock, typed=caller.typed)
    finally:
        os.close(lock)

    if controller.interrupts:
        raise Interrupted(run)
    if has_left:
        return status(run)
    if posts.are_worth_asking_about(run):
        posts.record(run, connector, wait=posts.LAST_POST_SECONDS)
    return status(run, ended_attempt=controller.attempt)


def _attend(launched: Launched, connector: Connector, caller: Caller) -> Controller:
    """Follow the run and show its output, until it has ended or the caller leaves."""
    run = launched.attempt.run
    done = threading.Event()
    controller = Controller(run, connector, caller.reporter, launched.pool)
    controller.leave = caller.leave
    showing = threading.Thread(target=_show, args=(controller, launched.attempt.number, caller, done), daemon=True)
    try:
        showing.start()
        launch.await_start(controller, launched, caller.reporter)
        controller.stay()
    except KeyboardInterrupt:
        if controller.interrupts < 2:  # it came while the controller was not waiting for the nodes
            controller.interrupt()
            controller.stay()
    finally:
        controller.close()
        if controller.interrupts:
            run.mark_down(controller.attempt.number)
        done.set()
        controller.output_ready.set()
        with suppress(RuntimeError):  # it may not have been started
            showing.join(2.0)
    if not controller.interrupts:
        showing.join()
    return controller


def _show(controller: Controller, first_attempt: int, caller: Caller, done: threading.Event) -> None:
    """Pass the output to the caller. This has its own thread, so that a slow reader cannot hold up the controller."""
    if not caller.show:
        return
    reader = LogReader(controller.run, bars=True)
    reader.skip_earlier_attempts(first_attempt)
    try:
        for block in with_warnings(controller.run, as_mirrored(reader, controller.output_ready, done), caller.reporter):
            try:
                caller.show(block)
            except BaseException as error:
                controller.leave.set()
                if isinstance(error, OSError):  # the reader has gone, as `head` does
                    return
                raise
    except (OrchError, OSError) as error:
        caller.reporter.warn(f"no more output can be shown ({error}); the job goes on")
