"""Copying files to and from a node. Rows are tuples, since a listing may have 200,000 of them."""

from dataclasses import dataclass, field
from enum import Enum
from typing import List, NamedTuple, Optional, Tuple

from . import Question, Request
from .commands import Container

Folder = Tuple[Optional[str], ...]  # each part starts at the one before, and the first at the home


class EntryKind(str, Enum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"


class Entry(NamedTuple):
    """A file, folder or link, with the path at which it is to arrive."""

    path: str
    kind: EntryKind
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    link: str = ""


class Piece(NamedTuple):
    """Part of a file. A batch is a list of these, with their bytes in one blob."""

    file: int  # counts in the list of files that both sides hold
    length: Optional[int]  # None takes back the file's pieces so far
    is_last: bool
    digest: str = ""  # with the last: the SHA-256 of the whole file


@dataclass(frozen=True)
class ListFiles(Question[Optional[List[Tuple[str, Entry]]]]):
    """What `path` names, each with where it is; None if there is no such path. What a container wrote is reclaimed."""

    op = "files.fetch.listing"
    workdir: Optional[str]
    path: str
    contents: bool  # leaves out a folder's own name
    container: Optional[Container] = None  # the run's; see `ownership.reclaim`


@dataclass(frozen=True)
class HashFiles(Question[List[Optional[str]]]):
    """Asks for the SHA-256 of each file. The answer has None for a file that cannot be read."""

    op = "files.fetch.digests"
    places: List[str]
    folder: Folder = ()  # where relative places start


@dataclass(frozen=True)
class ReadVersions(Question[List[str]]):
    """Asks for a text for each file that changes whenever the file does. It is empty where there is no such text."""

    op = "files.versions.read"
    places: List[str]
    folder: Folder = ()  # where relative places start


@dataclass(frozen=True)
class ToCopy:
    files: List[Tuple[str, Entry]]  # each with where it is
    held_back: List[str]  # the paths of private files


@dataclass(frozen=True)
class ListToCopy(Question[Optional[ToCopy]]):
    """What `orch copy` is to send of `path`, which starts at the home; None if there is no such path."""

    op = "files.copy.listing"
    path: str
    contents: bool  # leaves out a folder's own name


@dataclass(frozen=True)
class FindDangling(Question[List[str]]):
    """Asks which of these links point to nothing."""

    op = "files.links.dangling"
    folder: Folder
    links: List[str]


@dataclass(frozen=True)
class SendFiles(Request[None, List[Piece]]):
    """Streams these files to the controller, as batches."""

    op = "files.fetch.send"
    places: List[str]
    starts: List[int] = field(default_factory=list)  # where to begin in each
    link: str = ""  # the token of a direct link, which then carries the batches


@dataclass(frozen=True)
class IsFolder(Question[bool]):
    op = "files.destination.is_folder"
    path: str


@dataclass(frozen=True)
class ClaimFolder(Request[None, bool]):
    """Makes the folder, and emits whether this node is the first of those that share it. Holds until cancelled."""

    op = "files.destination.claim"
    folder: Folder
    token: str


@dataclass(frozen=True)
class Differences:
    """How a node's folder differs from a listing, as indexes of its entries."""

    send: List[int] = field(default_factory=list)
    adjust: List[int] = field(default_factory=list)  # only the mode differs
    kept: List[int] = field(default_factory=list)  # links, where the node has a folder


@dataclass(frozen=True)
class CompareFiles(Question[Differences]):
    """Asks how a folder differs from these entries."""

    op = "files.destination.compare"
    folder: Folder
    entries: List[Entry]


@dataclass(frozen=True)
class RefreshFolders(Question[None]):
    """Opens folders that another node has written in, which makes an NFS client drop its cache of them."""

    op = "files.destination.refresh"
    folder: Folder
    paths: List[str]
