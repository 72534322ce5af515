"""Which checkpoint a template continues from, given `params.resume`. Old work is never trained over."""

import glob
import posixpath
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.inventory.model import Job
from orchestrator.node.checkpoints.layouts import LAYOUTS, lacks_optimizer
from orchestrator.node.checkpoints.names import inside
from orchestrator.node.protocol.checkpoints import Copying, Seal, Series
from orchestrator.plan.model import Plan
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.transfer import disks, sameness
from orchestrator.transfer.checkpoints import Checkpoints, Folders
from orchestrator.transfer.disks import Disk, step_of
from orchestrator.transfer.sameness import Training

_ELSEWHERE = (
    "To start from step 0, change `params.output_dir`, or set `params.resume=fresh` to move the old work aside."
)
_SHARE = "Put `params.output_dir` on storage that all nodes share."


@dataclass
class Resume:
    fleet: Fleet
    job: Job
    layout: str
    output: Folders
    seen: Mapping[str, Disk]
    plan: Plan
    dry_run: bool
    reporter: Reporter
    training: Training
    finished: bool = False  # the checkpoint that was found leaves nothing to train
    seal: Seal | None = None  # of the checkpoint that was found, if it is in `output`
    _changes: list[Callable[[], None]] = field(default_factory=list)

    def find(self, attempt: int, policy: str, named: Folders) -> Folders:
        """Each node's checkpoint folder; none for a start from step 0. `named` is the one that the user chose.

        It only looks, so that a refusal changes nothing. `carry_out` then copies and moves what it has decided to.
        """
        work = {name for disk in self.seen.values() for name in disk.outputs}
        self._own = self._look(self.output)
        if attempt == 1 and work and policy == "refuse":
            raise NotReady(f"{self._where} already holds work, and params.resume is `refuse`", _ELSEWHERE)
        differences = self._differences(self.seen) if work else []
        if attempt == 1 and work and (policy == "fresh" or (named and differences)):
            self._changes.append(partial(self._set_aside, named))
        elif differences:
            lines = "".join(f"\n  {line}" for line in differences[:10])
            fix = f"{_ELSEWHERE}\nTo go on from that work all the same, name it in `params.resume_from_checkpoint`."
            raise NotReady(f"{self._where} holds work that was trained with other parameters:{lines}", fix)
        elif attempt > 1 or not (named or policy != "auto" or self._differences(self.seen, of_copies=True)):
            return self._newest(self._own, work, attempt) or self._named(named)
        return self._named(named)

    def find_among(self, outputs: Sequence[Folders], repeats: bool) -> Folders:
        """The newest whole checkpoint of the first of these other output folders that has the same training.

        With `repeats`, work that is finished is done again.
        """

        def look(session: Session) -> list[Disk]:
            return disks.look_at_outputs(session, self.job, [output[session.name] for output in outputs])

        found = self.fleet.each(look).require("cannot show the earlier runs' files")
        for index, output in enumerate(outputs):
            seen = {name: found[name][index] for name in found}
            work = {name for disk in seen.values() for name in disk.outputs}
            if work and any(disk.training for disk in seen.values()) and not self._differences(seen):
                earlier = replace(self, output=output, seen=seen, _changes=[])
                with suppress(NotReady):
                    folders = earlier._newest(self._look(output), work, attempt=1)
                    if repeats and earlier.finished:
                        return {}
                    self._changes += earlier._changes
                    return folders
        return {}

    def carry_out(self, attempt: int) -> dict[str, Copying]:
        for change in reversed(self._changes):  # the copy first: if it fails, the old work is still in its place
            change()
        self._record_training()
        return {} if self.dry_run else self._own.begin(self.seal, is_new_run=attempt == 1)

    def get_spares_ready(self, members: Fleet, named: str) -> None:
        """Prepare `fleet`, which here are spares. `named` is a checkpoint from elsewhere that the run begins from."""
        if self._differences(self.seen):
            names = [name for name, disk in self.seen.items() if disk.outputs]
            problems = [NodeError(name, f"{self.output[name]} holds other work", "Move it away.") for name in names]
            raise NotReady("a spare's output folder is in use", problems=problems)
        if named:
            everyone = replace(self, fleet=Fleet([*members, *self.fleet]), _changes=[])
            everyone._named(dict.fromkeys(everyone.fleet.sessions, named))
            for change in everyone._changes:
                change()
        self._record_training()

    def _record_training(self) -> None:
        lacking = [name for name, disk in self.seen.items() if disk.training != self.training and not self.dry_run]
        recorded = self.fleet.only(lacking).each(
            lambda session: disks.record_training(session, self.job, self.output[session.name], self.training)
        )
        for name, error in list(recorded.errors.items())[:1]:
            self.reporter.warn(f"{name}: the parameters cannot be recorded in {self._where}: {error.message}")

    def _differences(self, seen: Mapping[str, Disk], of_copies: bool = False) -> list[str]:
        recorded = (disk.training for disk in seen.values() if (disk.outputs or of_copies) and disk.training)
        return max((sameness.differences(before, self.training) for before in recorded), key=len, default=[])

    @property
    def _where(self) -> str:
        return next(iter(self.output.values()))

    def _look(self, folders: Folders, pattern: str = "checkpoint-*") -> Checkpoints:
        like = Series("", "", pattern, LAYOUTS[self.layout].marker, self.layout, self.plan.world_size)
        return Checkpoints.at(self.fleet, self.job, self.plan, self.reporter, folders, like)

    def _named(self, folders: Folders) -> Folders:
        if folders:
            first = next(iter(folders.values()))
            parents = {node: posixpath.dirname(folder) for node, folder in folders.items()}
            found = self._look(parents, glob.escape(posixpath.basename(first)))
            chosen = found.choose(is_new_run=True)
            if not chosen.seal:
                flaw = next(iter(chosen.passed.values()), "no node has it")
                raise NotReady(f"cannot resume from {first}: {flaw}", "Check `params.resume_from_checkpoint`.")
            self._changes.append(partial(self._spread, found, chosen.seal))
        return folders

    def _newest(self, found: Checkpoints, work: set[str], attempt: int) -> Folders:
        chosen = found.choose(is_new_run=attempt == 1)
        if seal := chosen.seal:
            found.warn_of(chosen)
            planned = max(holding.planned_steps.get(seal.name, 0) for holding in found.holdings.values())
            before = next(filter(None, (disk.training for disk in self.seen.values())), None)
            self.finished = sameness.is_finished(step_of(seal.name) or 0, planned, before, self.training)
            self._changes.append(partial(self._spread, found, seal, attempt == 1 and self.finished))
            self.seal = seal
            return found.places(seal)
        is_first = len(work) == 1 and work == set(chosen.passed) and not chosen.lost
        if attempt > 1 and is_first and _first_save_was_cut(found, min(work)):
            self.reporter.warn(f"the job ended while it wrote its first checkpoint, {min(work)}, so it starts over")
            self._changes.append(partial(self._set_aside, {}))
            return {}
        if work or chosen.passed:
            raise self._nothing_whole(chosen.passed)
        return {}

    def _nothing_whole(self, flaws: Mapping[str, str]) -> NotReady:
        if not flaws:
            return NotReady(f"{self._where} holds a trained model, but no checkpoint to continue from", _ELSEWHERE)
        lines = "".join(f"\n  {name}: {flaw}" for name, flaw in list(flaws.items())[:5])
        fix = _ELSEWHERE
        if len({disk.outputs for disk in self.seen.values()}) > 1:
            fix = f"The nodes' disks differ. If a node has left the job, copy its files from there. {_SHARE}\n{fix}"
        return NotReady(f"{self._where} holds work, but no whole checkpoint to resume from:{lines}", fix)

    def _spread(self, found: Checkpoints, seal: Seal, finished: bool = False) -> None:
        found.spread(seal, self.dry_run)
        if finished:
            fix = "Raise the limit of steps or epochs to go on, or set `params.resume=fresh` to train again."
            self.reporter.warn("that checkpoint is the last of a finished training, so nothing is left to train", fix)
        elif lacks_optimizer(inside(path) for files in seal.parts.values() for path in files):
            self.reporter.warn("that checkpoint has no optimizer state, so the optimizer and learning rate start over")

    def _set_aside(self, keep: Folders) -> None:
        into = time.strftime("earlier-%Y%m%d-%H%M%S")

        def move(session: Session) -> None:
            output, found = self.output[session.name], self.seen[session.name].outputs
            names = [
                name for name in found if not f"{keep.get(session.name)}/".startswith(posixpath.join(output, name, ""))
            ]
            if names:
                disks.set_aside(session, self.job, output, names, into)

        if not self.dry_run:
            self.fleet.each(move).require("cannot move the old work aside")
        self.reporter.note(f"{'Would move' if self.dry_run else 'Moved'} the old work to {self._where}/{into}")


def _first_save_was_cut(found: Checkpoints, name: str) -> bool:
    """Rank 0 began it, and no node finished it. A rank 0 without the folder may be a spare, in a holder's place."""
    finished = any(f"{name}/{found.first.done}" in disk.own.get(name, {}) for disk in found.holdings.values())
    mine = found.holdings[0].own.get(name)
    only_others_files = bool(mine) and all(inside(path).startswith("rng_state_") for path in mine or ())
    return mine is not None and not (finished or only_others_files)
