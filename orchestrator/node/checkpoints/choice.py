"""Chooses the checkpoint that an attempt resumes from, for plain jobs and templates alike. Pure.

It takes the newest save that is complete and whose every file some disk within reach has. It says why it passes over a
newer one. Where there has been work and none of it can be had, or it is another training's, it refuses.
"""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

from ..protocol.checkpoints import Manifest, Start
from . import layouts, names, sameness, stamps
from .looks import Flaw
from .review import Candidate, Review
from .survey import Survey


@dataclass(frozen=True)
class Wish:
    start: Start  # of the attempt to come; without a training, any is taken
    is_new_run: bool = False
    rejected: str = ""  # a checkpoint that the job could not load
    had: str = ""  # a checkpoint that the run has had, though no disk may know of it any more
    of_run: str = ""  # this and the next narrow the choice, as `--from` does
    name: str = ""


@dataclass
class Choice:
    manifest: Manifest | None = None
    has_older: bool = False
    passed: dict[str, str] = field(default_factory=dict)  # the newer ones, the newest first, each with the reason
    given_up: list[str] = field(default_factory=list)  # those of them that must never come back
    edited: tuple[str, ...] = ()
    complete: list[Manifest] = field(default_factory=list)  # all that were found so, whether chosen or not
    lost: str = ""  # a checkpoint that cannot be had, which forbids a start from step 0
    other: Manifest | None = None  # a checkpoint of another training, which forbids any start
    differences: list[str] = field(default_factory=list)


def choose(survey: Survey, wish: Wish) -> Choice:
    choice = Choice()
    review = Review(survey, world_size=wish.start.world_size)
    has_user_removed = False
    unusable: list[tuple[Candidate, Flaw]] = []

    for candidate in (each for name in reversed(survey.names) for each in review.candidates(name)):
        manifest = candidate.manifest
        name = candidate.manifest.name
        if not candidate.flaw:
            choice.complete.append(manifest)
        if not _is_wanted(survey, manifest, wish):
            continue
        differences = _differences(survey, manifest, wish)
        if differences and not (wish.is_new_run and _is_in_the_way(survey, manifest)):
            continue

        if wish.is_new_run and candidate.is_recorded and _was_removed(survey, manifest, has_user_removed):
            if not choice.manifest and not has_user_removed:
                choice.passed[name] = "it has been removed"
                choice.given_up.append(name)
            has_user_removed = True
            continue
        flaw = candidate.flaw
        if wish.name and flaw and flaw.is_unproved:  # the user's word is the proof
            flaw = None
        flaw = flaw or _cannot_be_had(survey, manifest, wish)
        if choice.manifest:
            choice.has_older = choice.has_older or not (flaw or differences or name == choice.manifest.name)
        elif differences and (not flaw or flaw.is_doubt):
            return Choice(other=manifest, differences=differences)
        elif flaw:
            choice.passed.setdefault(name, flaw.reason)
            unusable.append((candidate, flaw))
        elif name == wish.rejected:
            choice.passed[name] = "two attempts in a row have failed while loading it"
            choice.given_up.append(name)
        else:
            choice.manifest = manifest
            choice.edited = candidate.edited
            choice.passed.pop(name, None)

    if not choice.manifest:
        choice.lost = wish.rejected if wish.rejected in choice.passed else _lost_work(survey, unusable)
    if wish.had and not choice.manifest and not choice.lost:
        choice.lost = wish.had
        choice.passed.setdefault(wish.had, "the run had it, and no node within reach has it now")
    return choice


def belongs_to(survey: Survey, manifest: Manifest, run: str) -> bool:
    """True for a save that the run wrote or resumed from, and for one whose run is not known."""
    starts = [holding.start for holding in survey.holdings.values() if holding.start]
    return manifest.run in (run, "") or any((start.run, start.base) == (run, manifest.id) for start in starts)


def _is_wanted(survey: Survey, manifest: Manifest, wish: Wish) -> bool:
    if wish.name and wish.name not in (manifest.name, posixpath.basename(manifest.name)):
        return False
    return not wish.of_run or belongs_to(survey, manifest, wish.of_run)


def _differences(survey: Survey, manifest: Manifest, wish: Wish) -> list[str]:
    """Return how the save's training differs. One that `--from` has brought into this training does not."""
    start = wish.start
    last = survey.last_start
    if not start.training or manifest.run == start.run:
        return []
    is_base = manifest.id == start.base
    was_base = manifest.id == last.base and not sameness.differences(last.training, start.training)
    return [] if is_base or was_base else sameness.differences(manifest.training, start.training)


def _is_in_the_way(survey: Survey, manifest: Manifest) -> bool:
    """True if the save is the work of the members' folder. Another run's may lie on a spare, or be copied here."""
    if any(survey.files_at(node, manifest.name) for node in survey.members):
        return True
    return bool(manifest.run) and manifest.run == survey.last_start.run


def _was_removed(survey: Survey, manifest: Manifest, was_newer_removed: bool) -> bool:
    """True if the user has deleted the save or moved it away, so that only orch's copies would bring it back."""
    sources = survey.sources(manifest).values()
    in_folders = [any(not source.is_copy for source in each) for each in sources]
    if all(in_folders):
        return False
    is_anywhere = any(manifest.name in holding.found for holding in survey.holdings.values())
    if was_newer_removed and not is_anywhere:
        return True
    for holding in survey.holdings.values():
        note = holding.notes.get(manifest.id)
        if not note or note.rank is None or manifest.name in holding.names:
            continue
        if any(names.is_later(survey.series.pattern, other, manifest.name) for other in holding.names):
            continue  # the job has made room for a newer one
        if not is_anywhere or (note.wrote and note.rank == min(manifest.parts)):
            return True
    return False


def _cannot_be_had(survey: Survey, manifest: Manifest, wish: Wish) -> Flaw | None:
    reason = survey.missing(manifest)
    if survey.series.layout and not reason:
        files = [path for path, stamp in stamps.files_for(manifest.parts, 0).items() if stamp.size]
        reason = layouts.LAYOUTS[survey.series.layout].lacks(files, wish.start.world_size)
    return Flaw(reason, is_doubt=True) if reason else None


def _lost_work(survey: Survey, unusable: list[tuple[Candidate, Flaw]]) -> str:
    """Return a checkpoint that a start from step 0 would give up. A very first save that broke off is no loss."""
    written = [(candidate, flaw) for candidate, flaw in unusable if candidate.manifest.parts]
    for candidate, flaw in written:
        is_brought = not candidate.manifest.run and survey.series.layout
        if flaw.is_doubt or is_brought:
            return candidate.manifest.name
    lost = list(dict.fromkeys(candidate.manifest.name for candidate, _ in written))
    return lost[0] if len(lost) > 1 else ""
