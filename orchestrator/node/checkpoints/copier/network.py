"""How copiers reach each other's disks, over TLS: a `Pool` for the one that asks, and the answers of the others."""

from __future__ import annotations

import itertools
import os
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Callable, Iterable, Iterator, Mapping, Tuple

from ... import peers
from ...convert import from_json, to_json
from ...files import batches, trees
from ...files.incoming import IncomingFiles
from ...protocol import Refusal
from ...protocol.checkpoints import AskCopier, Claim, Fetch, FileToFetch, LinkNewSave, Scan, StoreManifest
from ...protocol.copying import Copying
from ...protocol.files import Entry, EntryKind
from ...threads import in_background
from ..disk import container_access, handlers, listing
from ..disk.backup_store import BackupStore
from ..manifests import fileinfo, names
from ..pool import Answers
from .priority import give_way

Places = Mapping[str, Tuple[str, int]]
_PATIENCE = 120.0  # for a disk that does not answer
_LONGEST_ERROR = 500  # characters


def describe_error(error: Exception) -> str:
    """Return an error as a short message. One that is a fault of orch's also gives its type."""
    is_expected = isinstance(error, (Refusal, peers.Broken, OSError))
    message = str(error) if is_expected else repr(error)
    return message[:_LONGEST_ERROR]


def entries(paths: Iterable[tuple[str, FileToFetch]]) -> list[Entry]:
    """Return the entries for files that are to arrive at these paths: their folders, and then the files."""
    files = [
        Entry(path, EntryKind.FILE, file.info.mode & 0o777, file.info.size, file.info.mtime_ns) for path, file in paths
    ]
    folders = {file.path[:end] for file in files for end, letter in enumerate(file.path) if letter == "/"}
    return [*(Entry(path, EntryKind.FOLDER, 0o755) for path in sorted(folders)), *files]


def path_in_save(fetch: Fetch, file: FileToFetch) -> str:
    """Return where a file is to arrive, from its save's folder in the backup store."""
    return names.backup_path(fetch.id, fetch.name, file.rank, file.path).split("/", 2)[2]


class CopierPool:
    """A `Pool` over the links between copiers. It also answers the others' requests to this node's disk."""

    def __init__(self, node: str, copying: Copying) -> None:
        self.places: Places = {}  # each copier's address and port
        self.epoch = 0  # the latest in which this node's disk was asked for a change
        self.claimed_epoch = 0  # the latest whose attempt has wanted this node's disk, for its job or for copies
        self.last_asked = time.monotonic()
        self._node = node
        self._series = copying.series
        self._credentials = copying.credentials
        self._incoming: tuple[int, IncomingFiles | None] = (0, None)
        self._changed = threading.Condition()

    # Asking.

    def ask(self, requests: Mapping[str, Any]) -> Answers:
        """Put each node's request to its disk, each in a thread of its own."""
        outcomes: SimpleQueue[tuple[str, Any]] = SimpleQueue()

        def ask_one(node: str) -> None:
            try:
                outcomes.put((node, self._ask_disk(node, requests[node])))
            except Exception as error:
                outcomes.put((node, error))

        for node in requests:
            in_background(ask_one, node)
        found = dict(outcomes.get() for _ in requests)
        answers = Answers()
        for node in requests:
            if isinstance(found[node], Exception):
                answers.errors[node] = describe_error(found[node])
            else:
                answers.replies[node] = found[node]
        return answers

    def _ask_disk(self, node: str, request: Any) -> Any:
        if node == self._node:
            return self._work(request, self.places)
        files = request.files if isinstance(request, Fetch) else []
        places = {each: self.places[each] for file in files for each in (file.holder, file.follows) if each}
        reply = self.ask_copier(node, AskCopier(kind=type(request).__name__, body=request, places=places))
        return handlers.decode_reply(request, reply)

    def ask_copier(self, node: str, request: AskCopier) -> Any:
        """Send a request to another node's copier, and wait for its reply."""
        if not self.places.get(node, ("", 0))[1]:
            raise Refusal("it is not known where its copier listens")
        events = [event for event, _ in peers.ask(self.places[node], self._credentials, request) if event]
        return events[0][0]

    # Answering.

    def answer(self, request: AskCopier) -> Iterator[tuple[Any, bytes]]:
        """Stream the files that a peer asks for, or else carry out its request to this disk."""
        answers: Iterator[tuple[Any, bytes]]
        if request.read:
            give_way(sum(info.size for info in request.expected.values()))
            answers = batches.pack(self._blocks(path, start, request) for path, start in request.read)
        elif request.kind == Fetch.__name__:
            answers = while_working(lambda: self._work(from_json(Fetch, request.body), request.places))
        else:
            asked = handlers.decode(request.kind, request.body)
            answers = while_working(lambda: self._work(asked, {}), _PATIENCE if isinstance(asked, Scan) else None)
        for each in answers:
            self.last_asked = time.monotonic()
            yield each

    def _work(self, request: Any, places: Places) -> Any:
        """Carry out a request on this node. `places` says where a `Fetch` finds the files' holders."""
        self.epoch = max(self.epoch, getattr(request, "epoch", 0))
        if isinstance(request, Claim):
            self.claimed_epoch = max(self.claimed_epoch, request.epoch)
        if isinstance(request, (StoreManifest, LinkNewSave)):
            manifest = request.manifest
            self._require_inside(
                manifest.id, manifest.name, (path for part in manifest.parts.values() for path in part)
            )
        if isinstance(request, Fetch):
            self._require_inside(request.id, request.name, (file.path for file in request.files))
            return self._fetch(request, places)
        return container_access.ask(self._series, request)

    def _require_inside(self, save_id: str, name: str, paths: Iterable[str]) -> None:
        """Raise Refusal if a request's paths would lead out of the checkpoints' folder."""
        if not names.fits(self._series.pattern, name) or len(trees.split(save_id)) > 1:
            raise Refusal(f"{name} is no checkpoint")
        for path in paths:
            trees.split(names.job_path(name, path))

    def _fetch(self, fetch: Fetch, places: Places) -> None:
        """Get files into the backup store, and flush them to the disk."""
        if not self._series.folder:
            raise Refusal(f"{self._series.seen_as} cannot be reached from outside the container")
        give_way(sum(file.info.size for file in fetch.files))
        root = BackupStore(self._series).path(fetch.id)
        arriving = [(path_in_save(fetch, file), file) for file in fetch.files]
        try:
            with IncomingFiles(root, entries(arriving)) as incoming_files:
                self._offer(fetch.epoch, incoming_files)
                for _, group in itertools.groupby(arriving, lambda each: (each[1].follows, each[1].holder)):
                    self._receive(fetch, incoming_files, dict(group), places)
        finally:
            self._offer(fetch.epoch, None)
        for path, file in arriving:
            with open(os.path.join(root, path), "rb") as copy:
                os.fsync(copy.fileno())
                if os.fstat(copy.fileno()).st_size != file.info.size:
                    raise Refusal(f"{names.job_path(fetch.name, file.path)} changed while it was copied")

    def _receive(
        self, fetch: Fetch, incoming_files: IncomingFiles, files: dict[str, FileToFetch], places: Places
    ) -> None:
        """Get files that all come from one node."""
        first = next(iter(files.values()))
        supplier = first.follows or first.holder
        remote_paths = {
            path: f"{names.BACKUP_STORE}/{fetch.id}/{path}" if first.follows else file.place
            for path, file in files.items()
        }
        wants = incoming_files.wants(files)
        request = AskCopier(
            read=[(remote_paths[path], start) for path, start in wants],
            follow=fetch.epoch if first.follows else 0,
            expected={remote_paths[path]: file.info for path, file in files.items()},
        )
        if supplier == self._node:
            answers = ((to_json(pieces), blob) for pieces, blob in self.answer(request))  # as a link gives them
        else:
            answers = peers.ask(places[supplier], self._credentials, request, incoming_files.bytes_in(wants))
        for pieces, blob in answers:
            if self.epoch > fetch.epoch:
                raise Refusal("a later attempt has begun")
            incoming_files.take(wants, pieces, blob)
        if incoming_files.wants(files):
            raise Refusal(f"{supplier} sent only a part")

    def _offer(self, epoch: int, incoming_files: IncomingFiles | None) -> None:
        """Let the next node in a chain read the files that are arriving here; None ends that."""
        with self._changed:
            if epoch >= self._incoming[0]:
                self._incoming = epoch, incoming_files
            self._changed.notify_all()

    def _blocks(self, path: str, start: int, request: AskCopier) -> Iterator[batches.Block]:
        """Yield a file's blocks from the offset `start`. The file may itself still be arriving."""
        parts = trees.split(path)
        name = "/".join(parts[: self._series.pattern.count("/") + 1])
        if parts[0] != names.BACKUP_STORE and not names.fits(self._series.pattern, name):
            raise Refusal(f"{path} is no part of a checkpoint")
        deadline = time.monotonic() + _PATIENCE
        while request.follow > self._incoming[0] and time.monotonic() < deadline:
            with self._changed:
                self._changed.wait(1.0)
            yield batches.PAUSE

        incoming_files = self._incoming[1] if request.follow else None
        if incoming_files and "/".join(parts[2:]) in incoming_files.files:
            yield from incoming_files.blocks("/".join(parts[2:]), start)
            return
        place = os.path.join(self._series.folder, path)
        if not os.access(place, os.R_OK):
            listing.reclaim(self._series, place)
        for block in batches.blocks(place, start):
            # A copy gets the time that the manifest has, so it must not be of a file that has changed since.
            if block.is_last:
                info_now = listing.files_under(self._series, place).get("")
                if not fileinfo.same(info_now, request.expected[path]):
                    raise Refusal(f"{path} has changed or gone")
            yield block


def while_working(work: Callable[[], Any], patience: float | None = None) -> Iterator[tuple[Any, bytes]]:
    """Yield a sign of life each second, and at last the result."""
    outcome: SimpleQueue[Any] = SimpleQueue()

    def attempt() -> None:
        try:
            outcome.put([work()])
        except Exception as error:
            outcome.put(Refusal(describe_error(error)))

    in_background(attempt)
    for waited in itertools.count():
        with suppress(Empty):
            result = outcome.get(timeout=1.0)
            if isinstance(result, Refusal):
                raise result
            yield result, b""
            return
        if patience is not None and waited > patience:
            raise Refusal("its disk does not answer")
        yield None, b""
