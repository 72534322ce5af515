"""Makes the links of a listing work at the place where it is copied to."""

from __future__ import annotations

import os
from typing import Mapping

from ..protocol.files import Entry, FindDangling
from ..rpc.helper import Call
from . import trees


def portable(place: str, link: Entry, sent: Mapping[str, str], *, has_top_name: bool) -> Entry:
    """Returns what to send for the link at `place`. `has_top_name` says that its path starts with the named folder.

    `sent` gives the path at which each real place arrives. A link to one of those stays a link. A relative link to a
    file outside the named folder, as in a Hugging Face cache, becomes that file. Any other link is left as it is: it
    may mean a place on the node, such as `/scratch`.
    """
    depth = link.path.count("/") - (1 if has_top_name else 0)
    climbs_out = os.path.normpath(link.link).split("/").count("..") > depth
    target = os.path.realpath(place)
    is_absolute = os.path.isabs(link.link)
    if not is_absolute and not climbs_out:
        return link
    if target in sent:
        return link._replace(link=os.path.relpath(f"/{sent[target]}", f"/{os.path.dirname(link.path)}"))
    if not is_absolute and os.path.isfile(target):
        return trees.describe(target, link.path) or link
    return link


def dangling(call: Call, request: FindDangling) -> list[str]:
    root = trees.absolute(*request.folder)
    places = {path: os.path.join(root, path) for path in request.links}
    return [path for path, place in places.items() if os.path.islink(place) and not os.path.exists(place)]
