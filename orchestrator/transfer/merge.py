"""Decides, for `orch fetch --merge`, which node sends which file, and refuses names whose contents clash."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from orchestrator.errors import NodeError, OrchError
from orchestrator.hosts import fold
from orchestrator.node.files import trees
from orchestrator.node.protocol.files import Entry, HashFiles
from orchestrator.remote.fleet import Fleet, Outcomes
from orchestrator.remote.session import Session
from orchestrator.text import count
from orchestrator.transfer.wording import some

Digests = dict[str, str | None]  # one node's, by path; None for a file that it could not read


@dataclass
class Listing:
    """What one node is to send, and what is left behind there."""

    entries: list[tuple[str, Entry]] = field(default_factory=list)  # each with where it is; parents first
    skipped_links: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)

    def arriving(self) -> set[str]:
        """Returns the paths of the files and links."""
        return {entry.path for _, entry in self.entries if entry.kind != trees.FOLDER}


def share_out(fleet: Fleet, listings: Mapping[str, Listing]) -> Outcomes[Listing]:
    """Leaves each file in the listing of the first node that can read it. Raises OrchError if contents clash.

    Files of one name and size are hashed on their nodes. Their times prove nothing: ranks save at the same moment.
    """
    holders: dict[str, dict[str, Entry]] = defaultdict(dict)  # by path, and then by node
    for node, listing in listings.items():
        for _, entry in listing.entries:
            holders[entry.path][node] = entry
    shared = {path: entries for path, entries in holders.items() if len(entries) > 1}
    _refuse_clashes(shared, digests={})  # before the slow hashing

    hashed = fleet.only(listings).each(lambda session: _hash(session, listings[session.name], shared))
    comparable = {}
    for path, entries in shared.items():
        comparable[path] = {node: entry for node, entry in entries.items() if _was_read(hashed.results, node, path)}
    _refuse_clashes(comparable, digests=hashed.results)

    taken: set[str] = set()
    shares = {}
    for node in hashed.results:
        share = Listing(skipped_links=listings[node].skipped_links)
        for place, entry in listings[node].entries:
            if not _was_read(hashed.results, node, entry.path):
                share.unreadable.append(entry.path)
            elif entry.path not in taken:
                share.entries.append((place, entry))
        taken |= share.arriving()  # not folders: each node makes those that its files need
        shares[node] = share
    return Outcomes(shares, hashed.errors)


def _hash(session: Session, listing: Listing, paths: Collection[str]) -> Digests:
    """Has the node hash those of its files that are at these paths."""
    places = {entry.path: place for place, entry in listing.entries if entry.kind == trees.FILE and entry.path in paths}
    digests = session.ask(HashFiles(list(places.values())))
    if len(digests) != len(places):
        raise NodeError(session.name, "it did not hash all of its files")
    return dict(zip(places, digests, strict=True))


def _was_read(digests: Mapping[str, Digests], node: str, path: str) -> bool:
    """False if the node failed to hash this file, or failed altogether."""
    return node in digests and digests[node].get(path, "") is not None


def _refuse_clashes(holders: Mapping[str, Mapping[str, Entry]], digests: Mapping[str, Digests]) -> None:
    """Raises OrchError if nodes have different things at one path. Modes and times may differ."""
    clashes = {}
    for path, entries in sorted(holders.items()):
        nodes_by_contents = defaultdict(list)
        for node, entry in entries.items():
            digest = digests.get(node, {}).get(path)
            nodes_by_contents[entry.kind, entry.size, entry.link, digest].append(node)
        if len(nodes_by_contents) > 1:
            clashes[path] = list(nodes_by_contents.values())
    if not clashes:
        return
    described = [f"{path} ({fold(first)} against {fold(second)})" for path, (first, second, *_) in clashes.items()]
    raise OrchError(
        f"cannot merge: the nodes have different contents under {count(len(clashes), 'name')}: {some(described)}",
        "Nothing was written. Name a PATH without them, pick nodes with --node, or leave out --merge.",
    )
