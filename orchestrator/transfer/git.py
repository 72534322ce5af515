"""What the git program says of the files that `sync` names."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from orchestrator.node.files.trees import BOOKS

_SECONDS = 20.0
_GIT = ("git", "--no-optional-locks", "-c", "core.bigFileThreshold=16m")
_PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "--src-prefix=a/", "--dst-prefix=b/")
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE")  # in a git hook, these name the hook's repository
FAILURES = (OSError, subprocess.SubprocessError)


class Revision(NamedTuple):
    commit: str | None = None
    dirty: bool | None = None
    diff: bytes = b""  # against the commit; a file that git does not track is only in the snapshot


def revision(places: Sequence[str], held_back: Collection[str]) -> Revision:
    """Describes the first repository that holds one of the places. Empty without git, a repository or a commit."""
    for folder in dict.fromkeys(place if os.path.isdir(place) else os.path.dirname(place) for place in places):
        with suppress(*FAILURES):
            root, _, commit = os.fsdecode(_git(folder, "rev-parse", "--show-toplevel", "HEAD"))[:-1].rpartition("\n")
            paths = _pathspecs(root, places, magic="literal") + _pathspecs(root, held_back, magic="literal,exclude")
            changes = _git(root, "status", "--porcelain", "--untracked-files=normal", "--", *paths).splitlines()
            if all(BOOKS.encode() in line for line in changes):  # a live run's mark, where this is its workdir
                return Revision(commit, dirty=False)
            return Revision(commit, dirty=True, diff=_diff(root, paths))
    return Revision()


def _pathspecs(root: str, places: Collection[str], magic: str) -> list[str]:
    inside = [place for place in places if os.path.commonpath([root, place]) == root]
    return [f":({magic}){os.path.relpath(place, root)}" for place in inside]


def _diff(root: str, paths: list[str]) -> bytes:
    """Returns the edits since the commit, without old lines that may be secret: a deleted file's, or a key's."""
    diff = _git(root, "diff", *_PLAIN_DIFF, "--no-renames", "--irreversible-delete", "HEAD", "--", *paths)
    files = re.split(rb"(?m)^(?=diff --git )", diff)
    return b"".join(file for file in files if b"PRIVATE KEY" not in file)


def ignored_below(root: str, folder: str) -> set[str]:
    """Lists what git ignores in a folder of the repository at `root`. A listed folder stands for all that it holds."""
    flags = ("--porcelain", "-z", "--no-renames", "--ignored=matching", "--untracked-files=normal")
    paths = _pathspecs(root, [folder], magic="literal")
    listing = _git(root, "status", *flags, "--ignore-submodules=all", "--", *paths, only_here=True)
    lines = os.fsdecode(listing).split("\0")
    return {os.path.normpath(os.path.join(root, line[3:])) for line in lines if line.startswith("!! ")}


def has_rule_against(root: str, folder: str) -> bool:
    """True if an ignore rule matches the folder, or one above it, whether or not git tracks files there."""
    try:
        _git(root, "check-ignore", "--quiet", "--no-index", f"./{os.path.relpath(folder, root)}", only_here=True)
    except subprocess.CalledProcessError as error:
        if error.returncode == 1:
            return False
        raise
    return True


def _git(folder: str, *words: str, only_here: bool = False) -> bytes:
    """Runs git in the folder. With `only_here`, git looks for no repository above the folder."""
    env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    env.pop("GIT_LITERAL_PATHSPECS", None)
    if only_here:
        env["GIT_CEILING_DIRECTORIES"] = os.path.dirname(folder)
    return subprocess.run(
        [*_GIT, *words], cwd=folder, env=env, input=b"", capture_output=True, timeout=_SECONDS, check=True
    ).stdout
