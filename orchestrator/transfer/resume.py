"""Decides what a launch resumes from, and brings that to the nodes. Old work is never trained over.

`Resume.decide` only looks, so that a refusal changes nothing. `Resume.carry_out` then copies.
"""

from __future__ import annotations

import glob
import hashlib
import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.node.checkpoints import restore
from orchestrator.node.checkpoints.chooser.before_nan import held_saves
from orchestrator.node.checkpoints.chooser.choice import Choice, Criteria, choose
from orchestrator.node.checkpoints.manifests import layouts, names, training_diff
from orchestrator.node.checkpoints.manifests.catalog import Catalog
from orchestrator.node.checkpoints.pool import NEWEST, NodeFailed, scan_disks
from orchestrator.node.protocol.checkpoints import Manifest, Release
from orchestrator.node.protocol.copying import AttemptStart, Copying, Resumption, Training
from orchestrator.node.protocol.loss import Divergence, Loss
from orchestrator.node.protocol.series import Series
from orchestrator.plan.model import Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.text import count, size
from orchestrator.transfer import checkpoints, credentials, training
from orchestrator.transfer.checkpoints import FleetPool, Folders
from orchestrator.transfer.launching import Launching, Origin

_FRESH = "To start from step 0, add `--fresh` to `orch up`, which moves the old work aside."
_MOST_DIFFERENCES = 10  # that a refusal lists
_MOST_SKIPPED = 5


@dataclass(frozen=True)
class _Elsewhere:
    """A checkpoint in another folder, which the job reads where it is."""

    pool: FleetPool
    plan: restore.Plan


class Resume:
    """The checkpoint of one launch. Call `decide`, and then `carry_out`."""

    def __init__(self, fleet: Fleet, job: Job, plan: Plan, launching: Launching, reporter: Reporter) -> None:
        self._fleet = fleet
        self._job = job
        self._plan = plan
        self._launching = launching
        self._reporter = reporter
        self._members = list(fleet.sessions)
        self._is_new_run = launching.attempt == 1
        self._elsewhere: _Elsewhere | None = None

    def decide(
        self,
        folders: Folders,
        as_written: str,
        like: Series,
        parameters: Training | None = None,
        policy: str = "auto",
        named: Folders | None = None,
    ) -> None:
        """Find the checkpoint to resume from. Raises NotReady where the launch must not start.

        `as_written` is the folder as the user gave it, and `like` a series without its place on a node. `policy` and
        `named` are a template's `resume` and `resume_from_checkpoint`.
        """
        launching = self._launching
        self._pool = self._locate(folders, like)
        self._pool.series |= checkpoints.locate_on_others(launching.others, self._job, as_written, self._pool.first)
        code = {} if launching.synced is None else training.of_code(launching.synced, as_written, like)
        self._training = training.of_job(self._job, launching.nodes or self._fleet.nodes, parameters) | code

        origin = launching.origin if self._is_new_run else None
        if named and self._is_new_run and not origin:
            origin = self._as_origin(named, folders, like)
            if origin:
                named = None
        if origin and self._is_own_folder(origin.pool):
            self._add_disks_of(origin.pool)

        catalog = self._catalog(self._pool, newest=0 if origin else NEWEST)
        self._start = AttemptStart(
            run=launching.run,
            attempt=launching.attempt,
            epoch=max(int(time.time() * 1000), catalog.last_epoch + 2),  # +1 is that of saves of unknown origin
            nodes=len(self._members),
            world_size=self._plan.world_size,
            training=self._training,
        )
        self._own = self._plan_for(catalog, origin, policy, is_named=bool(named))
        if not self._own.name and named:
            self._elsewhere = self._named(named)
        elif not self._own.name and not self._own.gives_up_newer and policy == "auto":
            self._elsewhere = self._among_earlier_runs(folders, like)

    @property
    def is_in_own_folder(self) -> bool:
        return bool(self._own.name)

    def variables(self, node: str) -> dict[str, str]:
        """Return the environment variables that tell the job on this node of its checkpoint."""
        pool = self._elsewhere.pool if self._elsewhere else self._pool
        plan = self._elsewhere.plan if self._elsewhere else self._own
        return names.variables(pool.series[node].seen_as, pool.series[node].pattern, plan.name)

    def carry_out(self) -> dict[str, Copying]:
        """Say what has been decided, do it, and return what each member's copier needs."""
        plan = self._own
        dry_run = self._launching.dry_run
        for line in restore.describe_skipped(plan):
            self._reporter.warn(line)
        if self._elsewhere:
            self._gather(self._elsewhere)
        else:
            self._report_copy(plan)
        resumptions = {} if dry_run else self._hand_out(plan)

        for line in restore.describe_moves(plan):
            self._reporter.note(line.replace("Moving aside", "Would move aside") if dry_run else line)
        chosen = self._elsewhere.plan if self._elsewhere else plan
        if chosen.choice.manifest:
            shown = self.variables(self._members[0])["ORCH_CHECKPOINT"]
            whose = f", which is run {chosen.origin[1].run}'s" if chosen.origin and chosen.origin[1].run else ""
            self._reporter.note(f"{'Would resume' if dry_run else 'Resuming'} from {shown}{whose}")
            catalog, manifest = chosen.origin or (chosen.catalog, chosen.choice.manifest)
            self._warn_of_surprises(manifest, chosen.catalog.series)
            self._warn_if_ruined(catalog, manifest)

        start = replace(self._start, base=plan.choice.manifest.id if plan.choice.manifest else "")
        keys = credentials.new()
        return {node: Copying(self._pool.series[node], keys, start, first) for node, first in resumptions.items()}

    def gather_named(self, folder: str, like: Series) -> None:
        """Bring a checkpoint in another folder to all of the fleet, which here has the spares too."""
        self._pool = self._locate(dict.fromkeys(self._members, folder), like)
        self._start = AttemptStart(
            run=self._launching.run, epoch=int(time.time() * 1000), world_size=self._plan.world_size
        )
        self._gather(self._named(dict.fromkeys(self._members, folder)))

    # Deciding.

    def _locate(self, folders: Folders, like: Series) -> FleetPool:
        series = checkpoints.locate(self._fleet, self._job, folders, like)
        fleet = Fleet([*self._fleet, *self._launching.others])
        return FleetPool(fleet, series, self._plan.addresses, self._reporter)

    def _catalog(self, pool: FleetPool, newest: int = NEWEST, members: Sequence[str] | None = None) -> Catalog:
        with self._reporter.phase("Looking for a checkpoint"), _refusing("cannot list the checkpoints"):
            return scan_disks(pool, pool.first, self._members if members is None else members, pool.series, newest)

    def _as_origin(self, named: Folders, folders: Folders, like: Series) -> Origin | None:
        """Treat a named checkpoint as `--from` would, if it is one of those in the job's own folder."""
        name = posixpath.basename(named[self._members[0]])
        is_in_own_folder = all(posixpath.dirname(path) == folders[node] for node, path in named.items())
        if is_in_own_folder and names.fits(like.pattern, name):
            return Origin(run="", name=name, pool=self._pool)
        return None

    def _add_disks_of(self, other: FleetPool) -> None:
        """Also look on the nodes of an earlier run in the same folder, which may have left the job."""
        self._pool.fleet = Fleet({**other.fleet.sessions, **self._pool.fleet.sessions}.values())
        for node, series in other.series.items():
            self._pool.series.setdefault(node, series)

    def _is_own_folder(self, other: FleetPool) -> bool:
        """True if the other pool's folder is this launch's own on some member."""
        own = self._pool.series
        return any(
            (series.seen_as, series.pattern) == (own[node].seen_as, own[node].pattern)
            for node, series in other.series.items()
            if node in self._members
        )

    def _plan_for(self, catalog: Catalog, origin: Origin | None, policy: str, is_named: bool) -> restore.Plan:
        """Return the plan for the job's own folder. Raises NotReady if work there would be trained over."""
        choice = self._choose(catalog, Criteria(self._start, is_new_run=self._is_new_run, had=self._launching.had))
        plan = restore.Plan(catalog, choice, self._start, restore.new_aside())
        where = catalog.series.seen_as
        has_weights = any(catalog.scans[node].weights for node in self._members)
        has_work = has_weights or any(catalog.scans[node].names for node in self._members)

        if self._is_new_run and policy == "refuse" and has_work and not self._launching.fresh:
            raise NotReady(f"{where} already holds work, and params.resume is `refuse`", _FRESH)
        if origin:
            return self._from_origin(plan, origin)
        if self._is_new_run and (self._launching.fresh or policy == "fresh" or is_named):
            return replace(plan, choice=Choice(complete=choice.complete), gives_up_newer=True)
        if choice.other:
            raise _other_training(where, choice.other, choice.differences)
        if choice.lost:
            raise _no_usable_checkpoint(catalog, choice)
        if has_weights and not choice.manifest and not is_named:
            raise NotReady(f"{where} holds a trained model, but no checkpoint to continue from", _FRESH)
        return replace(plan, gives_up_newer=bool(choice.given_up))

    def _choose(self, catalog: Catalog, criteria: Criteria) -> Choice:
        """Choose the newest checkpoint, or the held one if the newest may have been saved after a NaN loss."""
        choice = choose(catalog, criteria)
        newest = choice.manifest
        if not newest or not self._nan_before(catalog, newest):
            return choice
        if newest.id == catalog.last_start.base and newest.run != catalog.last_start.run:
            return choice  # the user has asked for it, with `--from`
        sound = choose(catalog, replace(criteria, before_nan=Loss(attempt=newest.attempt)))
        return sound if sound.manifest else choice

    def _nan_before(self, catalog: Catalog, manifest: Manifest) -> Divergence | None:
        """Return the NaN that the save's attempt ended with, unless the save is the one that was held from before."""
        find_nan = self._launching.find_nan
        if not find_nan or not manifest.run or manifest.id in {each.id for each in held_saves(catalog)}:
            return None
        return find_nan(manifest.run, manifest.attempt)

    def _from_origin(self, plan: restore.Plan, origin: Origin) -> restore.Plan:
        """Return the plan for `--from`. A checkpoint in another folder is copied in, as this run's own."""
        is_own_folder = self._is_own_folder(origin.pool)
        catalog = plan.catalog if is_own_folder else self._catalog(origin.pool, newest=0, members=[])
        choice = choose(catalog, Criteria(replace(self._start, training={}), of_run=origin.run, name=origin.name))
        if not choice.manifest:
            raise _origin_not_usable(origin, catalog.series, choice)
        if is_own_folder:
            return replace(plan, choice=choice, gives_up_newer=True)

        original = choice.manifest
        pattern = plan.catalog.series.pattern
        name = original.name
        if not names.fits(pattern, name):
            name = names.for_step(pattern, names.step(catalog.series.pattern, name) or 0)
        save_id = "save-" + hashlib.sha256(f"{original.id} {self._start.epoch}".encode()).hexdigest()[:12]
        copy = replace(original, id=save_id, name=name, epoch=self._start.epoch, writers={})
        copy = replace(copy, run=self._start.run, attempt=0, training=self._training)
        self._pool.origin = origin.pool
        choice = Choice(manifest=copy, passed=choice.passed, complete=plan.choice.complete)
        return replace(plan, choice=choice, gives_up_newer=True, origin=(catalog, original))

    def _named(self, named: Folders) -> _Elsewhere:
        """Return the checkpoint that `resume_from_checkpoint` names, which stays in its folder."""
        first = named[self._members[0]]
        like = replace(self._pool.first, pattern=glob.escape(posixpath.basename(first)), keep=0)
        pool = self._locate({node: posixpath.dirname(folder) for node, folder in named.items()}, like)
        catalog = self._catalog(pool, newest=0)
        choice = choose(catalog, Criteria(replace(self._start, training={})))
        if not choice.manifest:
            reason = next(iter(choice.passed.values()), "no node has it")
            raise NotReady(f"cannot resume from {first}: {reason}", "Check `params.resume_from_checkpoint`.")
        return _Elsewhere(pool, restore.Plan(catalog, choice, self._start, restore.new_aside()))

    def _among_earlier_runs(self, folders: Folders, like: Series) -> _Elsewhere | None:
        """Return the newest checkpoint of the latest earlier run with the same training."""
        run = self._launching.run
        lineage = self._launching.lineage
        if not lineage or run not in folders[self._members[0]]:
            return None
        for earlier in lineage.earlier:
            with suppress(NotReady):
                pool = self._locate({node: own.replace(run, earlier) for node, own in folders.items()}, like)
                others = self._pool.series.items()
                pool.series |= {node: _of_run(own, run, earlier) for node, own in others if node not in pool.series}
                catalog = self._catalog(pool)
                choice = self._choose(catalog, Criteria(self._start, is_new_run=True))
                if choice.manifest and choice.manifest.training:
                    if lineage.repeats and self._is_finished(choice.manifest, like):
                        return None
                    return _Elsewhere(pool, restore.Plan(catalog, choice, self._start, restore.new_aside()))
        return None

    def _is_finished(self, manifest: Manifest, series: Series) -> bool:
        step = names.step(series.pattern, manifest.name) or 0
        return bool(series.layout) and training_diff.is_finished(
            step, manifest.planned_steps, manifest.training, self._training
        )

    # Carrying out.

    def _hand_out(self, plan: restore.Plan) -> dict[str, Resumption]:
        """Bring the checkpoint to all members, and return how each begins the attempt."""
        series = self._pool.first
        if not all(self._pool.series[node].folder for node in self._members):
            fix = "Put it in a volume that the login can write."
            self._reporter.warn(f"{series.seen_as} is only inside the container, so no checkpoint is copied", fix)
        try:
            owners = self._claim(self._pool, self._start)
        except NodeFailed as error:
            if plan.abandoned or (plan.name and self._lacking_nodes(plan)):
                raise _copy_failed(plan, error) from None
            self._reporter.warn(f"{error}, so no checkpoint is copied")
            return dict.fromkeys(self._members, Resumption(name=plan.name))
        try:
            with self._reporter.phase("Copying the checkpoint"):
                return restore.carry_out(self._pool, plan, owners)
        except NodeFailed as error:
            raise _copy_failed(plan, error) from None

    def _gather(self, elsewhere: _Elsewhere) -> None:
        """Make a checkpoint in another folder whole on every member."""
        pool = elsewhere.pool
        plan = elsewhere.plan
        for line in restore.describe_skipped(plan):
            self._reporter.warn(line)
        self._report_copy(plan)
        if self._launching.dry_run or not self._lacking_nodes(plan):
            return
        try:
            with self._reporter.phase("Copying the checkpoint"):
                owners = self._claim(pool, plan.start)
                restore.deliver(pool, plan, restore.disk_ranks(owners))
        except NodeFailed as error:
            raise _copy_failed(plan, error) from None
        pool.ask(dict.fromkeys(self._members, Release(plan.start.run, keeps_held=True)))

    def _claim(self, pool: FleetPool, start: AttemptStart) -> dict[str, str]:
        """Claim the members' disks. If that fails, the container makes the folder, and it tries again."""
        with suppress(NodeFailed):
            return restore.claim(pool, self._members, start)
        checkpoints.make_in_container(self._fleet, self._job, pool.series)
        return restore.claim(pool, self._members, start)

    def _lacking_nodes(self, plan: restore.Plan) -> list[str]:
        return [node for rank, node in enumerate(self._members) if restore.lacking(plan, node, rank)]

    def _report_copy(self, plan: restore.Plan) -> None:
        ranks = {node: rank for rank, node in enumerate(self._members)}
        fetches = restore.to_fetch(plan, ranks) if plan.name else {}
        files = {(file.rank, file.path): file for own in fetches.values() for file in own}.values()
        if files:
            holders = fold(sorted({file.holder for file in files}))
            ends = f"among {holders}" if holders == fold(fetches) else f"from {holders} to {fold(fetches)}"
            verb = "Would copy" if self._launching.dry_run else "Copying"
            self._reporter.note(f"{verb} {plan.name} {ends} ({size(sum(file.info.size for file in files))})")

    def _warn_if_ruined(self, catalog: Catalog, manifest: Manifest) -> None:
        nan = self._nan_before(catalog, manifest)
        step = names.step(catalog.series.pattern, manifest.name)
        if nan is None or (step is not None and nan.step is not None and step < nan.step - 1):
            return
        self._reporter.warn(
            f"the weights in {manifest.name} may be ruined: in run {manifest.run}, {nan.describe()}",
            "`orch up --from RUN:NAME` takes an older checkpoint, and `orch up --fresh` starts from step 0.",
        )

    def _warn_of_surprises(self, manifest: Manifest, series: Series) -> None:
        """Say what may surprise the user about going on from this save."""
        start = self._start
        nodes = manifest.nodes
        if not nodes:  # orch did not see the save, and a single part may be of any number of nodes
            nodes = len(manifest.parts) if len(manifest.parts) > 1 else start.nodes
        if nodes != start.nodes or manifest.world_size not in (0, start.world_size):
            then = f" and a world size of {manifest.world_size}" if manifest.world_size else ""
            self._reporter.warn(
                f"the number of ranks has changed: {manifest.name} was written with {count(nodes, 'node')}{then}, "
                f"and the job now has {count(start.nodes, 'node')} and a world size of {start.world_size}",
                "A checkpoint with a shard for each rank loads only if the framework can reshard it.",
            )
        has_no_optimizer = series.layout and layouts.lacks_optimizer(
            path for files in manifest.parts.values() for path, info in files.items() if info.size
        )
        if self._is_new_run and self._is_finished(manifest, series):
            fix = "Raise the limit of steps or epochs to go on, or add `--fresh` to train again."
            self._reporter.warn("that checkpoint is the last of a finished training, so nothing is left to train", fix)
        elif has_no_optimizer:
            self._reporter.warn("that checkpoint has no optimizer state, so the optimizer and learning rate start over")
        rates = training_diff.changed_rates(manifest.training, self._training)
        if rates and not has_no_optimizer:
            who = "the framework restores" if series.layout else "most trainers restore"
            self._reporter.warn(
                f"{rates[0]}, but {who} the old learning rate from the checkpoint, and the new one is then ignored",
                "To train at the new rate, load only the checkpoint's weights, as the model of a new training.",
            )


def _of_run(series: Series, run: str, other: str) -> Series:
    return replace(series, folder=series.folder.replace(run, other), seen_as=series.seen_as.replace(run, other))


@contextmanager
def _refusing(message: str) -> Iterator[None]:
    """Turn a node's failure into a refusal of the launch."""
    try:
        yield
    except NodeFailed as error:
        raise NotReady(message, problems=[NodeError(error.node, error.reason)]) from None


def _copy_failed(plan: restore.Plan, error: NodeFailed) -> NotReady:
    where = posixpath.join(plan.catalog.series.seen_as, plan.name)
    fix = "Mend that, or put the checkpoints on storage that all nodes share."
    message = f"cannot resume: {where} is not complete on every node, and copying it failed"
    return NotReady(message if plan.name else f"cannot use {where}", fix, [NodeError(error.node, error.reason)])


def _origin_not_usable(origin: Origin, series: Series, choice: Choice) -> NotReady:
    reason = next(iter(choice.passed.values()), "no node within reach has such a checkpoint")
    if not origin.run:
        return NotReady(f"cannot resume from {origin.name}: {reason}", "Check `params.resume_from_checkpoint`.")
    what = f"run {origin.run} {origin.name}" if origin.name else f"run {origin.run}"
    fix = (
        f"`orch checkpoints {origin.run}` lists them. What a later run has moved aside is in "
        f"{series.seen_as}/{names.ASIDE}*; move it back on every node."
    )
    return NotReady(f"cannot resume from {what}: {reason}", fix)


def _other_training(where: str, manifest: Manifest, differences: list[str]) -> NotReady:
    lines = "".join(f"\n  {line}" for line in differences[:_MOST_DIFFERENCES])
    whose = f"run {manifest.run}" if manifest.run else "an earlier run"
    fix = f"{_FRESH}\nTo go on from that work all the same, add `--from {manifest.run or 'RUN'}`."
    return NotReady(f"{where} holds {manifest.name} of {whose}, which is another training:{lines}", fix)


def _no_usable_checkpoint(catalog: Catalog, choice: Choice) -> NotReady:
    lines = "".join(f"\n  {name}: {reason}" for name, reason in list(choice.passed.items())[:_MOST_SKIPPED])
    fix = f"If a node has left the job, bring it back, if only as a spare.\n{_FRESH}"
    if not catalog.names:
        return NotReady(restore.describe_loss(choice), fix)
    return NotReady(f"{catalog.series.seen_as} holds work, but no complete checkpoint to resume from:{lines}", fix)
