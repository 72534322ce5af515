"""Getting files onto a node, from the controller or from another node."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Dict, List, Optional, Tuple

from . import Request
from .credentials import Credentials
from .files import Entry, Folder

Wants = List[Tuple[str, int]]  # the paths of files, each with the number of bytes that need not be sent


@dataclass(frozen=True)
class Progress:
    received: int  # bytes, of files that are whole or on their way
    wants: Optional[Wants] = None  # to begin a feed


class Ending(str, Enum):
    WHOLE = "whole"
    DAMAGED = "damaged"  # worth another try, which starts that file over
    BROKEN = "broken"  # the supplier cannot be reached, or has stopped sending


@dataclass(frozen=True)
class OpenTransfer(Request[None, int]):
    """Makes the folders and links, emits the port at which peers get the files, and holds until it is cancelled."""

    op = "files.transfers.open_"
    token: str
    folder: Folder
    lacking: List[Entry]
    adjust: List[Entry]
    digests: Dict[str, str]  # by path, where they are known beforehand
    offered: Dict[str, str]  # the path and the place of each file that a peer may read, besides those that arrive
    address: str = ""
    credentials: Optional[Credentials] = None  # without them, and where it cannot listen, the port is 0
    aside: str = ""  # where, below `folder`, to keep the files that are replaced


@dataclass(frozen=True)
class Receive(Request[Ending, Progress]):
    """Gets the files from a peer or, with no address, from the controller. Over SSH, an empty batch ends them."""

    op = "files.transfers.receive"
    token: str
    address: str = ""
    port: int = 0
    link: str = ""  # the token of a direct link, on which the controller sends
    places: Dict[str, str] = field(default_factory=dict)  # by path, where the files are on this very node


@dataclass(frozen=True)
class OpenDirectLink(Request[None, int]):
    """Emits the port at which the controller may dial the node, or 0, and holds until it is cancelled."""

    op = "files.direct.open_"
    token: str
    credentials: Credentials
