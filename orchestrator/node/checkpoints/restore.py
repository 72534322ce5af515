"""Before an attempt: gives each rank its files of the chosen checkpoint, and says how each disk is to begin.

All nodes fetch into their backup stores first, and only then put the files in place, so no file is replaced while
another node still needs it. What is newer than the checkpoint is moved aside later still, when the job does start.
"""

from __future__ import annotations

import posixpath
import re
import time
from dataclasses import dataclass, replace
from typing import Mapping, Sequence

from ..protocol import Refusal
from ..protocol.checkpoints import Claim, Fetch, FileToFetch, MakeRoom, Manifest, Place, StoreManifest
from ..protocol.copying import AttemptStart, BeginAttempt, Pointer, Resumption, Rollback, Tenant
from ..protocol.series import Series
from .chooser.before_nan import held_saves
from .chooser.choice import Choice, Criteria, choose
from .manifests import fileinfo, layouts, names, pointers
from .manifests.catalog import Catalog, Source, is_beyond
from .pool import Pool, scan_disks

_MOST_NAMED = 3


@dataclass(frozen=True)
class Plan:
    """What an attempt begins from."""

    catalog: Catalog
    choice: Choice
    start: AttemptStart
    aside: str  # the folder for what is in the way
    gives_up_newer: bool = False  # on purpose, so that no node which is away brings them back
    origin: tuple[Catalog, Manifest] | None = None  # where the files are, for a checkpoint from another folder

    @property
    def name(self) -> str:
        """The name of the chosen checkpoint; empty for a start from step 0."""
        return self.choice.manifest.name if self.choice.manifest else ""

    @property
    def abandoned(self) -> list[str]:
        """What the members have that is in the way: the job would mix it into its saves, or take it for the newest."""
        scans = [self.catalog.scans[node] for node in self.catalog.members]
        found = names.oldest_first(self.catalog.series.pattern, {name for each in scans for name in each.names})
        found = [name for name in found if self.origin or is_beyond(self.catalog.series, name, self.name)]
        if self.gives_up_newer:
            found += sorted({name for each in scans for name in each.weights})
        return [name for name in found if name != self.name]


def new_aside() -> str:
    return names.ASIDE + time.strftime("%Y%m%d-%H%M%S")


def restart(
    pool: Pool, series: Series, members: Sequence[str], others: Sequence[str], criteria: Criteria
) -> dict[str, Resumption]:
    """Prepare an attempt that the nodes make by themselves. Raises Refusal where it must not start."""
    owners = claim(pool, members, criteria.start)  # first, as it keeps the last attempt's copiers from any change
    catalog = scan_disks(pool, series, members, others)
    choice = choose(catalog, criteria)
    if choice.lost:
        raise Refusal(f"{describe_loss(choice)}. `orch up --fresh` would start from step 0")
    gives_up_newer = bool(choice.given_up or criteria.before_nan)
    plan = Plan(catalog, choice, criteria.start, new_aside(), gives_up_newer=gives_up_newer)
    resumptions = carry_out(pool, plan, owners)

    notes = (*describe_skipped(plan), *_describe_restart(plan, owners), *describe_moves(plan))
    resumptions[members[0]] = replace(resumptions[members[0]], notes=notes)
    return resumptions


def disk_ranks(owners: Mapping[str, str]) -> dict[str, int]:
    """Return one node for each disk, with its rank. `owners` is what `claim` has returned."""
    return {node: rank for rank, node in enumerate(owners) if owners[node] == node}


def claim(pool: Pool, members: Sequence[str], start: AttemptStart) -> dict[str, str]:
    """Return, for each node, the lowest rank's node among those that share its disk."""
    firsts = pool.ask({node: Claim(start.epoch, start.run, node) for node in members}).require()
    lowest: dict[str, str] = {}
    return {node: lowest.setdefault(firsts[node], node) for node in members}


def carry_out(pool: Pool, plan: Plan, owners: Mapping[str, str]) -> dict[str, Resumption]:
    """Bring the checkpoint to every member. `owners` is what `claim` has returned."""
    ranks = disk_ranks(owners)
    _store_manifests(pool, plan)
    if plan.choice.manifest:
        deliver(pool, plan, ranks)

    cuts = plan.catalog.cuts
    if plan.gives_up_newer:
        cuts = (*cuts, _rollback(plan))
    base = plan.choice.manifest.id if plan.choice.manifest else ""
    start = replace(plan.start, disks=tuple(ranks.values()), base=base)
    begin = BeginAttempt(
        tenant=Tenant(),
        name=plan.name,
        abandoned=tuple(plan.abandoned),
        rescued=_only_in_copies(plan),
        pointers=_pointers(plan),
        aside=plan.aside,
    )
    resumptions = {}
    for node, owner in owners.items():
        own = replace(
            begin, tenant=Tenant(start.run, start.epoch, owner, cuts), start=replace(start, rank=ranks[owner])
        )
        resumptions[node] = Resumption(own, plan.name, plan.choice.has_older)
    return resumptions


def _rollback(plan: Plan) -> Rollback:
    """Return the record that gives up every save beyond the chosen one."""
    reason = ""
    if plan.choice.given_up:
        newest = plan.choice.given_up[0]
        reason = f"{newest} was given up, as {plan.choice.passed[newest]}"
    return Rollback(plan.start.epoch, after="" if plan.origin else plan.name, reason=reason)


def _store_manifests(pool: Pool, plan: Plan) -> None:
    """Record what has been judged only now, since the next attempt will wipe out what the judgement rests on."""
    catalog = plan.catalog
    for manifest in plan.choice.complete:
        requests = {}
        for node, scan in catalog.scans.items():
            state = scan.notes.get(manifest.id)
            if state and state.revision < manifest.revision:
                requests[node] = StoreManifest(plan.start.epoch, manifest)
            elif not state and catalog.files_at(node, manifest.name):  # a writer with a new disk has written nothing
                rank = catalog.rank_at(node, manifest)
                if rank is not None:
                    requests[node] = StoreManifest(plan.start.epoch, manifest, rank=rank)
        pool.ask(requests)


def lacking(plan: Plan, node: str, rank: int) -> dict[str, int]:
    """Return the paths that the node does not have as `rank` needs them, each with the rank that wrote the file."""
    manifest = plan.choice.manifest
    catalog = plan.catalog
    assert manifest
    unneeded = layouts.LAYOUTS[catalog.series.layout].unneeded if catalog.series.layout else "(?!)"
    present = catalog.files_at(node, manifest.name)
    its_rank = catalog.rank_at(node, manifest)
    present_writers = fileinfo.writers_for(manifest.parts, its_rank) if its_rank is not None else {}

    found = {}
    for path, writer in fileinfo.writers_for(manifest.parts, rank).items():
        if writer != rank and re.fullmatch(unneeded, path):
            continue
        is_there = fileinfo.same(present.get(path), manifest.parts[writer][path])
        if is_there and present_writers.get(path) != writer:  # if several ranks wrote this path, it may be another's
            is_there = sum(path in files for files in manifest.parts.values()) == 1
        if not is_there:
            found[path] = writer
    return found


def _unread(plan: Plan, ranks: Mapping[str, int], node: str) -> set[str]:
    """Return the other nodes' shards that this node lacks and will not read, so that they need not travel."""
    manifest = plan.choice.manifest
    start = plan.start
    assert manifest
    has_same_ranks = manifest.nodes == start.nodes and manifest.world_size == start.world_size
    has_disk_for_each_node = len(manifest.parts) == len(ranks) == start.nodes
    is_second_try = plan.catalog.last_start.base == manifest.id  # the job may be one that does read them all
    if not has_same_ranks or not has_disk_for_each_node or is_second_try or manifest.is_elastic:
        return set()
    present = plan.catalog.files_at(node, manifest.name)
    return {
        path
        for path, writer in fileinfo.writers_for(manifest.parts, ranks[node]).items()
        if writer != ranks[node] and path not in present and layouts.is_read_by_its_writer_alone(path)
    }


def to_fetch(plan: Plan, ranks: Mapping[str, int]) -> dict[str, list[FileToFetch]]:
    """Return what each node must get from another. The nodes that lack a file form a chain."""
    manifest = plan.choice.manifest
    assert manifest
    catalog, original = plan.origin or (plan.catalog, manifest)
    sources = catalog.sources(original)
    last_taker: dict[tuple[int, str], str] = {}
    found: dict[str, list[FileToFetch]] = {}
    for node, rank in ranks.items():
        found[node] = []
        unread = _unread(plan, ranks, node)
        for path, writer in sorted(lacking(plan, node, rank).items()):
            if path in unread:
                continue
            holders = sources.get((writer, path))
            if not holders or (not plan.origin and Source(node, is_copy=True) in holders):
                continue  # a link, a folder, or a file that is in its backup store already
            holder = next((each for each in holders if each.node == node), holders[0])
            file = holder.file_to_fetch(original, writer, path)
            found[node].append(replace(file, follows=last_taker.get((writer, path), "")))
            last_taker[writer, path] = node
    return {node: files for node, files in found.items() if files}


def deliver(pool: Pool, plan: Plan, ranks: Mapping[str, int]) -> None:
    """Give each of these nodes the checkpoint, as its rank is to have it."""
    manifest = plan.choice.manifest
    catalog = plan.catalog
    epoch = plan.start.epoch
    assert manifest
    paths = {node: sorted(lacking(plan, node, rank)) for node, rank in ranks.items()}
    in_need = [node for node in ranks if paths[node]]
    pool.ask(dict.fromkeys(ranks, StoreManifest(epoch, manifest))).require(in_need)

    fetches = to_fetch(plan, ranks)
    sizes = {node: sum(file.info.size for file in files) for node, files in fetches.items()}
    pool.ask({node: MakeRoom(epoch, manifest.id, sizes[node], is_needed=True) for node in fetches}).require()
    pool.ask({node: Fetch(epoch, manifest.id, manifest.name, files) for node, files in fetches.items()}).require()
    places = {
        node: Place(
            epoch,
            manifest.id,
            rank,
            paths[node],
            plan.aside,
            was_rank=catalog.rank_at(node, manifest),
            placeholders=tuple(sorted(_unread(plan, ranks, node))),
        )
        for node, rank in ranks.items()
    }
    pool.ask(places).require(in_need)


def _only_in_copies(plan: Plan) -> tuple[str, ...]:
    """Return the ids of the newest save and the held one, where they are abandoned and would go with orch's copies."""
    if not plan.gives_up_newer:
        return ()
    ids = []
    for manifest in (*plan.choice.complete[:1], *held_saves(plan.catalog)):
        if manifest.name in plan.choice.given_up or not is_beyond(plan.catalog.series, manifest.name, plan.name):
            continue
        all_sources = plan.catalog.sources(manifest).values()
        if any(sources and all(source.is_copy for source in sources) for sources in all_sources):
            ids.append(manifest.id)
    return tuple(dict.fromkeys(ids))


def _pointers(plan: Plan) -> dict[str, Pointer | None]:
    """Return what each pointer must say, so that a trainer which reads it follows the choice on every node."""
    series = plan.catalog.series
    manifest = plan.choice.manifest
    models = dict(manifest.pointers) if manifest else {}
    wanted: dict[str, Pointer | None] = {}
    for node in plan.catalog.members:
        for path, pointer in plan.catalog.scans[node].pointers.items():
            if pointer.text:
                models.setdefault(posixpath.basename(path), pointer)
            is_older = plan.name and not pointers.names_later(series, pointer, plan.name)
            if not is_older:
                wanted[path] = None
    if not plan.name:
        return wanted
    for file_name, model in models.items():
        wanted[pointers.path_beside(plan.name, file_name)] = pointers.turned_to(series, model, plan.name)
    return wanted


# Messages.


def _describe_restart(plan: Plan, owners: Mapping[str, str]) -> list[str]:
    series = plan.catalog.series
    if not plan.name and plan.choice.given_up:
        return ["There is no older checkpoint, so the job starts over"]
    if not plan.name:
        return [f"There is no checkpoint in {series.seen_as}/{series.pattern} yet, so the job starts over"]
    lines = []
    fetches = to_fetch(plan, disk_ranks(owners))
    holders = sorted({file.holder for files in fetches.values() for file in files})
    if holders:
        lines.append(f"Copying {plan.name} from {_some(holders)} to {_some(list(fetches))}")
    lines.append(f"Resuming from {series.seen_as}/{plan.name}")
    return lines


def describe_loss(choice: Choice) -> str:
    return f"cannot resume from {choice.lost}, and no older checkpoint is complete: {choice.passed[choice.lost]}"


def describe_skipped(plan: Plan) -> list[str]:
    """Return why the attempt does not resume from something newer."""
    lines = [f"{name} is passed over: {reason}" for name, reason in plan.choice.passed.items()][:_MOST_NAMED]
    if plan.name and plan.catalog.cuts:
        last_rollback = plan.catalog.cuts[-1]
        if last_rollback.reason and last_rollback.after == plan.name:
            lines.append(last_rollback.reason)
    return lines


def describe_moves(plan: Plan) -> list[str]:
    """Return what is moved aside, and what the user has changed."""
    catalog = plan.catalog
    manifest = plan.choice.manifest
    moved = list(plan.abandoned)
    wanted = _pointers(plan)
    for rank, node in enumerate(catalog.members):
        found = catalog.scans[node].pointers
        moved += [path for path in wanted if path in found and found[path] != wanted[path] and not found[path].is_ours]
        if manifest:
            present = catalog.files_at(node, plan.name)
            moved += [names.job_path(plan.name, path) for path in lacking(plan, node, rank) if path in present]

    lines = []
    if plan.choice.edited:
        edited = [names.job_path(plan.name, path) for path in plan.choice.edited]
        lines.append(f"Changed since the save, and used as it is now: {_some(edited)}")
    if moved:
        lines.append(f"Moving aside to {catalog.series.seen_as}/{plan.aside}: {_some(list(dict.fromkeys(moved)))}")
    return lines


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more
