"""Chooses the checkpoint that an attempt resumes from, for plain jobs and templates alike.

It takes the newest save that is complete and whose every file some disk within reach has. It says why it passes over a
newer one. Where there has been work and none of it can be had, or it is another training's, it refuses.
"""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

from ...protocol.checkpoints import Manifest
from ...protocol.copying import AttemptStart
from ...protocol.loss import Loss
from ..manifests import fileinfo, layouts, names, training_diff
from ..manifests.catalog import Catalog
from . import before_nan
from .candidates import Candidate, CandidateFinder
from .completeness import Flaw


@dataclass(frozen=True)
class Criteria:
    """Says which checkpoints an attempt may resume from."""

    start: AttemptStart  # of the attempt to come; without a training, any is taken
    is_new_run: bool = False
    rejected: str = ""  # a checkpoint that the job could not load
    before_nan: Loss | None = None  # only a save from before this loss became NaN will do
    had: str = ""  # a checkpoint that the run has had, though no disk may know of it any more
    of_run: str = ""  # this and the next narrow the choice, as `--from` does
    name: str = ""


@dataclass
class Choice:
    """The checkpoint to resume from, if there is one, and why the newer ones were passed over."""

    manifest: Manifest | None = None
    has_older: bool = False
    passed: dict[str, str] = field(default_factory=dict)  # the newer ones, the newest first, each with the reason
    given_up: list[str] = field(default_factory=list)  # those of them that must never come back
    edited: tuple[str, ...] = ()
    complete: list[Manifest] = field(default_factory=list)  # all that were found so, whether chosen or not
    lost: str = ""  # a checkpoint that cannot be had, which forbids a start from step 0
    other: Manifest | None = None  # a checkpoint of another training, which forbids any start
    differences: list[str] = field(default_factory=list)


def choose(catalog: Catalog, criteria: Criteria) -> Choice:
    """Return the newest save that meets the criteria and can be restored."""
    chooser = _Chooser(catalog, criteria)
    finder = CandidateFinder(catalog, world_size=criteria.start.world_size)
    for name in reversed(catalog.names):
        for candidate in finder.candidates(name):
            chooser.consider(candidate)
            if chooser.choice.other:
                return chooser.choice
    return chooser.finish()


class _Chooser:
    """Builds a `Choice` from the candidates, which it is given the newest first."""

    def __init__(self, catalog: Catalog, criteria: Criteria) -> None:
        self.choice = Choice()
        self._catalog = catalog
        self._criteria = criteria
        self._has_user_removed_one = False
        self._unusable: list[tuple[Candidate, Flaw]] = []

    def consider(self, candidate: Candidate) -> None:
        """Choose the candidate, or note why it is passed over."""
        choice = self.choice
        manifest = candidate.manifest
        name = manifest.name
        if not candidate.flaw:
            choice.complete.append(manifest)
        if not _is_wanted(self._catalog, manifest, self._criteria):
            return
        differences = _differences(self._catalog, manifest, self._criteria)
        if differences and not (self._criteria.is_new_run and _is_in_the_way(self._catalog, manifest)):
            return
        if self._skip_if_removed(candidate) or self._skip_if_after_nan(manifest):
            return

        flaw = self._flaw_of(candidate)
        if choice.manifest:
            if not flaw and not differences and name != choice.manifest.name:
                choice.has_older = True
        elif differences and (not flaw or flaw.is_uncertain):
            self.choice = Choice(other=manifest, differences=differences)
        elif flaw:
            choice.passed.setdefault(name, flaw.reason)
            self._unusable.append((candidate, flaw))
        elif name == self._criteria.rejected:
            self._give_up(name, "two attempts in a row have failed while loading it")
        else:
            choice.manifest = manifest
            choice.edited = candidate.edited
            choice.passed.pop(name, None)

    def finish(self) -> Choice:
        """Return the choice. If nothing was chosen, it names the work that a start from step 0 would lose."""
        choice = self.choice
        criteria = self._criteria
        if choice.manifest:
            return choice
        if criteria.rejected in choice.passed:
            choice.lost = criteria.rejected
        else:
            choice.lost = _lost_work(self._catalog, self._unusable)
        if criteria.had and not choice.lost:
            choice.lost = criteria.had
            choice.passed.setdefault(criteria.had, "the run had it, and no node within reach has it now")
        return choice

    def _skip_if_removed(self, candidate: Candidate) -> bool:
        """True if the user removed the save before this run. The newest such save is given up for good."""
        if not (self._criteria.is_new_run and candidate.is_recorded):
            return False
        if not _was_removed(self._catalog, candidate.manifest, was_newer_removed=self._has_user_removed_one):
            return False
        if not self.choice.manifest and not self._has_user_removed_one:
            self._give_up(candidate.manifest.name, "it has been removed")
        self._has_user_removed_one = True
        return True

    def _skip_if_after_nan(self, manifest: Manifest) -> bool:
        """True if a rollback must go back further than this save, which is then given up for good."""
        loss = self._criteria.before_nan
        if not loss or self.choice.manifest:
            return False
        is_of_later_attempt = manifest.run == self._criteria.start.run and manifest.attempt > loss.attempt
        if is_of_later_attempt or before_nan.is_sound(self._catalog, manifest, loss):
            return False
        self._give_up(manifest.name, "no finite loss was logged after it, and then the loss became NaN")
        return True

    def _flaw_of(self, candidate: Candidate) -> Flaw | None:
        """Return why the candidate cannot be used. One that the user has named needs no proof that it is finished."""
        flaw = candidate.flaw
        if flaw and not (flaw.is_unconfirmed and self._criteria.name):
            return flaw
        return _why_not_restorable(self._catalog, candidate.manifest, self._criteria)

    def _give_up(self, name: str, reason: str) -> None:
        self.choice.passed[name] = reason
        self.choice.given_up.append(name)


def belongs_to(catalog: Catalog, manifest: Manifest, run: str) -> bool:
    """True for a save that the run wrote or resumed from, and for one whose run is not known."""
    starts = [scan.start for scan in catalog.scans.values() if scan.start]
    return manifest.run in (run, "") or any((start.run, start.base) == (run, manifest.id) for start in starts)


def _is_wanted(catalog: Catalog, manifest: Manifest, criteria: Criteria) -> bool:
    """True unless `--from` names another run or checkpoint."""
    if criteria.name and criteria.name not in (manifest.name, posixpath.basename(manifest.name)):
        return False
    return not criteria.of_run or belongs_to(catalog, manifest, criteria.of_run)


def _differences(catalog: Catalog, manifest: Manifest, criteria: Criteria) -> list[str]:
    """Return how the save's training differs. One that `--from` has brought into this training does not."""
    start = criteria.start
    last = catalog.last_start
    if not start.training or manifest.run == start.run:
        return []
    is_base = manifest.id == start.base
    was_base = manifest.id == last.base and not training_diff.differences(last.training, start.training)
    return [] if is_base or was_base else training_diff.differences(manifest.training, start.training)


def _is_in_the_way(catalog: Catalog, manifest: Manifest) -> bool:
    """True if the save is the work of the members' folder. Another run's may lie on a spare, or be copied here."""
    if any(catalog.files_at(node, manifest.name) for node in catalog.members):
        return True
    return bool(manifest.run) and manifest.run == catalog.last_start.run


def _was_removed(catalog: Catalog, manifest: Manifest, was_newer_removed: bool) -> bool:
    """True if the user has deleted the save or moved it away, so that only orch's copies would bring it back."""
    if not any(all(source.is_copy for source in sources) for sources in catalog.sources(manifest).values()):
        return False  # every file is still in some node's folder
    is_in_some_folder = any(manifest.name in scan.found for scan in catalog.scans.values())
    if was_newer_removed and not is_in_some_folder:
        return True
    for scan in catalog.scans.values():
        state = scan.notes.get(manifest.id)
        if not state or state.rank is None or manifest.name in scan.names:
            continue
        if any(names.is_later(catalog.series.pattern, other, manifest.name) for other in scan.names):
            continue  # the job has made room for a newer one
        is_first_writer = state.wrote and state.rank == min(manifest.parts)
        if is_first_writer or not is_in_some_folder:
            return True
    return False


def _why_not_restorable(catalog: Catalog, manifest: Manifest, criteria: Criteria) -> Flaw | None:
    """Return a flaw if a file is out of reach, or if the save does not fit the coming world size."""
    reason = catalog.missing(manifest)
    if catalog.series.layout and not reason:
        files = [path for path, info in fileinfo.files_for(manifest.parts, 0).items() if info.size]
        reason = layouts.LAYOUTS[catalog.series.layout].lacks(files, criteria.start.world_size)
    return Flaw(reason, is_uncertain=True) if reason else None


def _lost_work(catalog: Catalog, unusable: list[tuple[Candidate, Flaw]]) -> str:
    """Return a checkpoint that a start from step 0 would give up. A very first save that broke off is no loss."""
    written = [(candidate, flaw) for candidate, flaw in unusable if candidate.manifest.parts]
    for candidate, flaw in written:
        is_from_user = not candidate.manifest.run and catalog.series.layout
        if flaw.is_uncertain or is_from_user:
            return candidate.manifest.name
    lost = list(dict.fromkeys(candidate.manifest.name for candidate, _ in written))
    return lost[0] if len(lost) > 1 else ""
