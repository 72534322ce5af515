"""Puts files that arrive in batches on disk."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable, Sequence

from ..protocol import Refusal
from ..protocol.files import Entry, Piece
from . import drafts
from .aside import Aside
from .batches import BATCH_BYTES, unpack
from .hashing import RunningHash
from .trees import FOLDER, split

_FICLONE = 0x40049409  # linux/fs.h: gives a file the blocks of another, until either is written
_WRITE_BYTES = 1 << 17  # in a virtual machine, larger writes have cost the kernel much more time for each byte


class Damaged(Refusal):
    """A file did not match its digest, and was dropped."""


@dataclass
class Draft:
    """The file that is being written, under a temporary name."""

    entry: Entry
    name: str  # beside the file's place
    descriptor: int
    size: int = 0
    hash: RunningHash = field(default_factory=RunningHash)


def give_up(path: str) -> None:
    """End the copy at a file that cannot be had. None may follow, as a checkpoint's last says that it is whole."""
    raise Refusal(f"{path} keeps changing at its source, or can no longer be read", "Try again once nothing writes it.")


class Writer:
    """Writes entries under `root`; a file appears whole or not at all. Unless told to, it follows no link.

    `on_missing` gets the path of each file that the sender could not read whole. `aside` keeps replaced files.
    """

    def __init__(
        self, root: str, on_missing: Callable[[str], None], follow: bool = False, aside: Aside | None = None
    ) -> None:
        self._root = root
        self._on_missing = on_missing
        self._aside = aside
        self._marker = drafts.CopyMarker(root, os.urandom(8).hex())
        self._flags = os.O_RDONLY | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW)
        self._open: tuple[list[str], int] | None = None  # the current folder's path, and its descriptor
        self.draft: Draft | None = None
        self._starts: dict[Entry, int] = {}  # for each file that may be continued, how much of it is here

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        draft = self.draft
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        is_kept = bool(draft and draft.name != self._marker.draft and not is_full)
        self._discard(is_kept)
        self._close_folder()
        self._marker.close(is_kept)

    def held(self, entry: Entry) -> int:
        """Return how many bytes of the file are here. After this, a large file's draft outlasts a broken copy."""
        if self.draft and self.draft.entry == entry:
            return self.draft.size
        if entry.size >= drafts.KEPT_FROM and entry not in self._starts:
            self._starts[entry] = 0
            with suppress(OSError):
                self._starts[entry] = os.stat(self.beside(entry, drafts.part_name(entry))).st_size
        return self._starts.get(entry, 0)

    def beside(self, entry: Entry, name: str) -> str:
        return os.path.join(self._root, os.path.dirname(entry.path), name)

    def make(self, entry: Entry) -> None:
        """Make a folder or a link."""
        self._with_path_in_errors(entry, self._make_folder if entry.kind == FOLDER else self._make_link)

    def copy(self, entry: Entry, source: str, digest: str) -> None:
        """Writes a file from another on this machine: as a reflink where the file system can, and else byte by byte.

        Raises Damaged if the result does not have the digest. An empty digest is not checked.
        """
        self._with_path_in_errors(entry, self._copy, source, digest)

    def put(self, entry: Entry, data: bytes, digest: str) -> None:
        """Write a whole file. Raises Damaged if it does not have the digest."""
        self.add(entry, Piece(0, len(data), is_last=True, digest=digest), memoryview(data))

    def write(self, files: Sequence[Entry], pieces: Sequence[Piece], blob: bytes) -> int:
        """Write one batch, and return how many bytes of files it held."""
        data = unpack(blob)
        offset = 0
        for piece in pieces:
            self.add(files[piece.file], piece, data[offset:])
            offset += piece.length or 0
        return offset

    def add(self, entry: Entry, piece: Piece, data: memoryview) -> None:
        """Write one piece of a file. `data` starts with the piece's bytes."""
        if piece.length is not None:
            self._with_path_in_errors(entry, self._append, data[: piece.length], piece.is_last, piece.digest)
            return
        self._with_path_in_errors(entry, self._begin)
        self._discard()
        if piece.is_last:
            self._on_missing(entry.path)

    def _with_path_in_errors(self, entry: Entry, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(entry, *arguments)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.path.join(self._root, entry.path)) from None

    def _parent(self, entry: Entry) -> tuple[int, str]:
        """Return a descriptor of the entry's folder, and its name. Opening part by part lets no link lead out."""
        *folders, name = split(entry.path)
        if not self._open or self._open[0] != folders:
            self._discard()
            self._close_folder()
            descriptor = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
            for part in folders:
                outer = descriptor
                try:
                    descriptor = os.open(part, self._flags, dir_fd=outer)
                finally:
                    os.close(outer)
            self._open = folders, descriptor
            self._marker.note("/".join(folders))
        return self._open[1], name

    def _close_folder(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def _make_folder(self, entry: Entry) -> None:
        parent, name = self._parent(entry)
        try:
            os.mkdir(name, 0o700, dir_fd=parent)
        except FileExistsError:
            return
        folder = os.open(name, self._flags | os.O_NOFOLLOW, dir_fd=parent)
        try:
            _if_possible(os.fchmod, folder, entry.mode & 0o777 | 0o700 | os.fstat(folder).st_mode & stat.S_ISGID)
        finally:
            os.close(folder)

    def _make_link(self, entry: Entry) -> None:
        parent, name = self._parent(entry)
        draft = self._marker.draft
        os.symlink(entry.link, draft, dir_fd=parent)
        try:
            self._keep_old(entry, draft)
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError:
            os.unlink(draft, dir_fd=parent)
            raise

    def _keep_old(self, entry: Entry, draft_name: str) -> None:
        if self._aside:
            self._aside.keep_if_lost(entry.path, replacement=self.beside(entry, draft_name))

    def _copy(self, entry: Entry, source: str, digest: str) -> None:
        draft = self._begin(entry)
        with open(source, "rb") as original:
            try:
                fcntl.ioctl(draft.descriptor, _FICLONE, original.fileno())
            except OSError:
                while block := original.read(BATCH_BYTES):
                    self._append(entry, memoryview(block), is_last=False, digest="")
            else:
                with open(self.beside(entry, draft.name), "rb") as clone:
                    while block := clone.read(BATCH_BYTES):
                        draft.hash.update(block)
        self._append(entry, memoryview(b""), is_last=True, digest=digest)

    def _begin(self, entry: Entry) -> Draft:
        """Return the entry's draft, and start one if there is none."""
        parent, _ = self._parent(entry)
        if not self.draft or self.draft.entry != entry:
            self._discard()
            name = self._marker.draft
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self.draft = self._continue(entry, parent) or Draft(entry, name, os.open(name, flags, 0o600, dir_fd=parent))
        return self.draft

    def _continue(self, entry: Entry, parent: int) -> Draft | None:
        """Open the part of a large file, if `held` was asked about it and no other copy has it."""
        if entry not in self._starts:
            return None
        start = self._starts[entry]
        self._starts[entry] = 0  # a second try begins afresh
        name = drafts.part_name(entry)
        draft = Draft(entry, name, os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=parent), start)
        try:
            fcntl.flock(draft.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # another copy has it, or there are no locks
            os.close(draft.descriptor)
            return None
        os.ftruncate(draft.descriptor, start)
        while block := os.read(draft.descriptor, BATCH_BYTES):
            draft.hash.update(block)
        return draft

    def _append(self, entry: Entry, data: memoryview, is_last: bool, digest: str) -> None:
        """Add bytes to the draft. With the last, check the digest and give the file its name."""
        draft = self._begin(entry)
        parent, name = self._parent(entry)
        draft.hash.update(data)
        draft.size += len(data)
        while data:
            data = data[os.write(draft.descriptor, data[:_WRITE_BYTES]) :]
        if digest and digest != draft.hash.hexdigest():
            self._discard()
            raise Damaged(f"{entry.path} arrived damaged, or changed while it was sent")
        if is_last:
            _if_possible(os.fchmod, draft.descriptor, entry.mode & 0o777)
            _if_possible(os.utime, draft.descriptor, ns=(entry.mtime_ns, entry.mtime_ns))
            os.close(os.dup(draft.descriptor))  # NFS reports a full disk only at a close
            self._keep_old(entry, draft.name)
            os.rename(draft.name, name, src_dir_fd=parent, dst_dir_fd=parent)
            self._discard(keep=True)

    def _discard(self, keep: bool = False) -> None:
        """Close the draft, and delete it unless told to keep it."""
        if self.draft and self._open:
            draft = self.draft
            self.draft = None
            if not keep:
                _if_possible(os.unlink, draft.name, dir_fd=self._open[1])
            _if_possible(os.close, draft.descriptor)


def _if_possible(action: Callable[..., object], *arguments: object, **options: object) -> None:
    try:
        action(*arguments, **options)
    except OSError:
        pass  # some file systems keep no modes or times
