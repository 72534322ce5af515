"""Makes every node's workdir match a snapshot. Nothing is written until every node has looked and none has refused."""

import os
import threading
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from orchestrator.errors import NodeError, NotReady
from orchestrator.events import Reporter
from orchestrator.hosts import fold_machines
from orchestrator.node.files import trees
from orchestrator.node.files.aside import ASIDE
from orchestrator.node.files.live_runs import mark_path
from orchestrator.node.files.outlines import Outline
from orchestrator.node.protocol.files import Entry
from orchestrator.node.protocol.snapshots import (
    Arranged,
    ArrangeWorkdir,
    FindContents,
    Item,
    LeaveWorkdir,
    Needs,
    Opened,
    OpenWorkdir,
    SettleWorkdir,
    Snapshot,
    SurveyWorkdir,
)
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.text import count
from orchestrator.transfer import contents, dangling, sync
from orchestrator.transfer.delivery import Written, deliver, refresh
from orchestrator.transfer.relay import Addresses, Relay, Share, Source
from orchestrator.transfer.snapshot import Taken, listed
from orchestrator.transfer.wording import some

Untouched = Mapping[str, list[int]]  # by node, the origins that are its workdir
_LISTINGS_IN_FLIGHT = 64 << 20  # bytes
_REFUSED = "cannot be synced"
OWN_FOLDER = "Put {run} in `workdir`, as in `workdir: ~/runs/{run}`, to give each run a folder of its own"


@dataclass
class Matching:
    """Syncs a snapshot to the nodes' workdirs. `node/files/workdir.py` does each step on the node."""

    fleet: Fleet
    taken: Taken
    outline: Outline
    holder: str  # the run; a workdir with this in its name is the run's own
    share: bool  # writes even where that disturbs a live run
    reporter: Reporter
    addresses: Addresses
    exact: bool = False  # refuses a working tree that is the workdir and has changed, where otherwise it warns
    attempt: int = 0  # that is about to start; 0 for a sync without a run
    _lack_listing: set[str] = field(default_factory=set, init=False)

    def carry_out(self) -> dict[str, Written]:
        """Sync, and return what each writing node got.

        The workdirs then count as in use, until `leave` or the end of the helpers and their supervisors.
        """
        token = os.urandom(8).hex()
        try:
            with self.reporter.phase("Syncing"):
                writers = {name: opened for name, opened in self._open(token).items() if opened.signature}
                self._lack_listing = {name for name, opened in writers.items() if not opened.has_listing}
                caches = {name: opened.cache for name, opened in writers.items()}
                written = self._write(self.fleet.only(writers), caches, self._working_trees(writers, token))
        except (NotReady, OSError):
            leave(self.fleet)
            raise

        workdirs = {session.name: (session.node.workdir,) for session in self.fleet}
        refresh(self.fleet.only(name for name in workdirs if name not in writers), workdirs, written.values())
        sync.report(written, self.reporter)
        fix = "To send what a link points to, name the link in `sync`."
        links = self.outline.links
        dangling.warn(self.fleet, links, lambda session: workdirs[session.name], self.reporter, fix=fix)
        return written

    @cached_property
    def snapshot(self) -> Snapshot:
        """The whole listing, which most syncs do without."""
        found = listed(self.taken.code)
        if not found:
            raise _no_listing()
        return found

    def _open(self, token: str) -> dict[str, Opened]:
        """Open the workdirs. One node goes first, so that a shared folder always has the same writer and ledger."""

        def ask(session: Session) -> Opened:
            return session.ask(OpenWorkdir(session.node.workdir, self.holder, self.taken.code, token))

        names = sorted(self.fleet.sessions)
        first = self.fleet.only(names[:1]).each(ask)
        rest = self.fleet.only(names[1:]).each(ask)
        return Outcomes(first.results | rest.results, first.errors | rest.errors).require(_REFUSED)

    def _write(self, writers: Fleet, caches: Mapping[str, str], untouched: Untouched) -> dict[str, Written]:
        """Write the small files from each node's cache, and then send the large ones."""
        needs = self._survey(writers, untouched)
        suppliers = self._suppliers(needs)
        self._report_left_alone(needs)
        sent, arranged = self._arrange(writers, caches, needs)

        # A cached content may be damaged, or have been collected just now. Such a node gets one more try.
        retrying = writers.only(name for name in arranged if arranged[name].damaged)
        if retrying.sessions:
            needs_now = self._survey(retrying, untouched)
            if any(needs_now[name].large != needs[name].large for name in needs_now):
                suppliers = self._suppliers(needs | needs_now)
            needs |= needs_now
            _, arranged_now = self._arrange(retrying, caches, needs_now)
            arranged |= arranged_now
        problems = [NodeError(name, "a file arrived damaged") for name in arranged if arranged[name].damaged]
        if problems:
            fix = f"Check {contents.folder()} here."
            if contents.remove_damaged(self.outline.contents):
                fix = f"It was damaged in {contents.folder()}, and has been removed from there. Try again."
            raise NotReady("the snapshot cannot be delivered", fix, problems)
        self._report(arranged)

        for supplier, places in suppliers.items():
            for name, nbytes in self._send_large(writers, needs, supplier, places).items():
                sent[name] = sent.get(name, 0) + nbytes
        got_large = writers.only(name for name in needs if needs[name].large)
        got_large.each(lambda session: session.ask(SettleWorkdir())).require(_REFUSED)

        return {
            name: Written(
                paths=(*arranged[name].written, *self._paths(needs[name].large)),
                nbytes=sent.get(name, 0),
                kept=tuple(self._paths(needs[name].kept)),
            )
            for name in needs
        }

    def _paths(self, indexes: Iterable[int]) -> list[str]:
        """Return the paths of these items, in the snapshot's order."""
        return [self.snapshot.items[index].entry.path for index in sorted(indexes)]

    def _survey(self, writers: Fleet, untouched: Untouched) -> dict[str, Needs]:
        """Ask each writer what it needs. Raises NotReady if the sync would disturb a live run."""
        listing = self._compressed_listing if self._lack_listing else b""
        turns = threading.Semaphore(1 + _LISTINGS_IN_FLIGHT // (1 + len(listing)))

        def survey(session: Session) -> Needs:
            own = self.holder in (session.node.workdir or "")
            request = SurveyWorkdir(own, untouched.get(session.name, []), self.attempt)
            with turns:
                call = session.submit(request, listing if session.name in self._lack_listing else b"")
            needs = call.result()
            if needs.users and not self.share:
                what = f"this would change {some(needs.changes)}" if needs.changes else "it is syncing other code"
                message = f"run {', '.join(needs.users)} is live in {session.node.workdir or '~'}, and {what}"
                raise NodeError(session.name, message, f"{OWN_FOLDER}; or wait for that run, or pass --share.")
            return needs

        return writers.each(survey).require(f"{_REFUSED}; nothing was changed")

    @cached_property
    def _compressed_listing(self) -> bytes:
        if not contents.has(self.taken.code.listing):
            raise _no_listing()
        compressor = zlib.compressobj(1)
        parts = []
        with open(contents.place(self.taken.code.listing), "rb") as listing:
            while block := listing.read(1 << 20):
                parts.append(compressor.compress(block))
        return b"".join([*parts, compressor.flush()])

    def _working_trees(self, opened: Mapping[str, Opened], token: str) -> Untouched:
        """Find the nodes whose workdir is the very folder that is synced. There the user's edits must not be undone."""
        untouched: dict[str, list[int]] = {}
        node_by_signature = {each.signature: name for name, each in opened.items()}
        for number, (place, name) in enumerate(self.taken.origins):
            path = mark_path(os.path.dirname(place) if name else place, self.holder, self.taken.code.digest, token)
            with suppress(OSError, KeyError), open(path, errors="replace") as mark:
                untouched.setdefault(node_by_signature[mark.read()], []).append(number)
        if not untouched:
            return {}

        origins = {number for numbers in untouched.values() for number in numbers}
        files = {
            index: item for index, item in enumerate(self.snapshot.items) if item.digest and item.origin in origins
        }
        changed = self._paths(self._changed_here(files))
        if changed:
            where = f"the workdir on {fold_machines(untouched)} is your working tree"
            message = f"{where}, where {some(changed)} has changed since the snapshot"
            if self.exact:
                raise NotReady(message, f"{OWN_FOLDER}.")
            self.reporter.warn(f"{message}, so this attempt runs the edits", f"{OWN_FOLDER}.")
        return untouched

    def _arrange(
        self, writers: Fleet, caches: Mapping[str, str], needs: Mapping[str, Needs]
    ) -> tuple[dict[str, int], dict[str, Arranged]]:
        """Fill the caches, and have the nodes write from them. Returns the bytes sent, and what each node did."""
        known = {self.taken.code.listing, *self.outline.contents}
        lacking = {digest for each in needs.values() for digest in each.contents} & known
        sent = self._fill_caches(writers.only(name for name in needs if needs[name].contents), caches, lacking)

        def arrange(session: Session) -> Arranged:
            def show(written: int, _: bytes) -> None:
                self.reporter.progress(f"{written:,} files written on {session.name}")

            return session.submit(ArrangeWorkdir(), on_event=show).result()

        return sent, writers.each(arrange).require(_REFUSED)

    def _suppliers(self, needs: Mapping[str, Needs]) -> dict[str | None, dict[int, str]]:
        """Return who sends which large files, each by its index and with its place. None stands for this machine."""
        if not self.outline.has_data:
            return {}
        items = self.snapshot.items
        wanted = {index for each in needs.values() for index in each.large}
        changed = self._changed_here(
            {index: item for index, item in enumerate(items) if item.digest and not item.stored}
        )
        suppliers: dict[str | None, dict[int, str]] = {}
        suppliers[None] = {index: self.taken.place_of(items[index]) or "" for index in wanted - changed}

        missing = wanted & changed
        for session in self.fleet:
            if missing:
                suppliers[session.name] = self._find_on(session, missing)
                missing -= suppliers[session.name].keys()
        if missing:
            names = fold_machines([name for name in needs if missing.intersection(needs[name].large)])
            why = "has changed since the snapshot" if self.taken.origins else "is not on this machine"
            raise NotReady(
                f"{some(self._paths(missing))} {why}, and no node has the run's version to give to {names}",
                "Large data is recorded by hash, not stored. Put the old file back, or start a new run.",
            )
        if changed and self.taken.origins:
            what = some(self._paths(changed))
            self.reporter.warn(f"{what} has changed here since the snapshot; the run keeps the nodes' earlier version")
        return {supplier: places for supplier, places in suppliers.items() if places}

    def _find_on(self, session: Session, indexes: set[int]) -> dict[int, str]:
        """Return where the node has the snapshot's version of these files, as far as it has them."""
        items = {index: self.snapshot.items[index] for index in indexes}
        try:
            places = session.ask(
                FindContents(session.node.workdir, [(item.digest, item.entry.path) for item in items.values()])
            )
        except NodeError:
            return {}
        return {index: places[item.digest] for index, item in items.items() if item.digest in places}

    def _changed_here(self, items: Mapping[int, Item]) -> set[int]:
        """Return the indexes of the items that this machine no longer has as the snapshot saw them."""
        changed = set(items)
        if not items or not self.taken.origins:
            return changed
        digests = contents.Digests(self.taken.code.project)
        for index, item in items.items():
            place = self.taken.place_of(item) or ""
            with suppress(OSError):
                has_same_size = os.path.isfile(place) and os.stat(place).st_size == item.entry.size
                if has_same_size and digests.of(place) == item.digest:
                    changed.remove(index)
        digests.save()
        return changed

    def _fill_caches(self, fleet: Fleet, caches: Mapping[str, str], digests: set[str]) -> dict[str, int]:
        """Gets these contents into each node's cache, and returns the bytes that each was sent.

        Whoever uses a content checks it against its name, so it does not matter by which way it came.
        """
        names = sorted(digests)
        entries = [Entry(name, trees.FILE, 0o600, os.stat(contents.place(name)).st_size) for name in names]
        source = Source(entries, [contents.place(name) for name in names])
        written = deliver(fleet, source, {name: (caches[name],) for name in caches}, self.addresses, self.reporter)
        return {name: got.nbytes for name, got in written.require(_REFUSED).items()}

    def _send_large(
        self, writers: Fleet, needs: Mapping[str, Needs], supplier: str | None, places: Mapping[int, str]
    ) -> dict[str, int]:
        """Send one supplier's large files straight into the workdirs, and return the bytes that each node got."""
        items = {index: self.snapshot.items[index] for index in sorted(places)}
        source = Source(
            entries=[item.entry for item in items.values()],
            places=[places[index] for index in items],
            node=self.fleet[supplier] if supplier else None,
            known={item.entry.path: item.digest for item in items.values()},
        )
        shares = {}
        for node in writers.nodes:
            wanted = set(needs[node.name].large)
            lacking = [position for position, index in enumerate(items) if index in wanted]
            shares[node.name] = Share(folder=(node.workdir,), lacking=lacking)

        sent = Relay(writers, source, shares, self.reporter).run(self.addresses)
        if sent.errors and not supplier:
            changed = self._paths(self._changed_here(items))
            if changed:
                fix = "Wait until it is whole, or list it in .gitignore."
                raise NotReady(f"{some(changed)} changed while it was sent", fix)
        return sent.require(_REFUSED)

    def _report_left_alone(self, needs: Mapping[str, Needs]) -> None:
        """Tell the user of the files that the sync will not write."""
        nodes, paths = _summary({name: each.login_files for name, each in needs.items()})
        if paths:
            message = f"the workdir is the home on {nodes}, so the login's own files are not synced: {some(paths)}"
            self.reporter.warn(message, f"{OWN_FOLDER}.")
        nodes, paths = _summary({name: each.left_changed for name, each in needs.items()})
        if paths:
            self.reporter.note(f"Changed or deleted on {nodes} since the run began, and left so: {some(paths)}")

    def _report(self, arranged: Mapping[str, Arranged]) -> None:
        """Tell the user of the files that the sync has moved aside."""
        nodes, paths = _summary({name: each.dropped for name, each in arranged.items()})
        if paths:
            self.reporter.note(f"No longer in the project: {some(paths)}; moved to {ASIDE} on {nodes}")
        nodes, paths = _summary({name: each.edited for name, each in arranged.items()})
        if paths:
            message = f"{nodes} had another version of {count(len(paths), 'file')} ({some(paths)})"
            self.reporter.note(f"{message}; it is kept in {ASIDE}")


def _no_listing() -> NotReady:
    return NotReady("the snapshot's listing is missing or damaged", f"Check {contents.folder()} here.")


def _summary(paths_by_node: Mapping[str, list[str]]) -> tuple[str, list[str]]:
    """Return the nodes that have any paths, folded, and all of their paths."""
    nodes = [name for name, paths in paths_by_node.items() if paths]
    return fold_machines(nodes), sorted({path for name in nodes for path in paths_by_node[name]})


def leave(fleet: Fleet) -> None:
    """Mark the workdirs as no longer in use."""
    fleet.each(lambda session: session.ask(LeaveWorkdir()))
