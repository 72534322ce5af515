"""Which files git ignores. git is asked where it can be; otherwise pathspec reads the patterns."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.inventory import textfile
from orchestrator.transfer import git, git_fallback

_THROUGH_A_PARENT = "ps_d"  # the group that pathspec sets when a pattern matched a folder above the path


@dataclass(frozen=True)
class _Rule:
    folder: str  # ends with a slash
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool

    def fits(self, place: str) -> bool:
        match = self.regex.search(place[len(self.folder) :])
        return bool(match and not match.groupdict().get(_THROUGH_A_PARENT))


class _Patterns:
    """Works out git's answer from the ignore files in `top` and below it, and from the `outer` rules."""

    def __init__(self, top: str, outer: tuple[_Rule, ...], tracked: set[str]) -> None:
        self._tracked = tracked
        self._rules = {top: (*_own(top), *outer)}
        self._matched_folders = {top: False}

    def ignores(self, place: str, is_folder: bool) -> bool:
        return place not in self._tracked and self.matches(place, is_folder)

    def may_ignore_in(self, folder: str) -> bool:
        return bool(self._rules_in(folder))

    def matches(self, place: str, is_folder: bool) -> bool:
        """True if the rules exclude the place or a folder above it."""
        folder = _folder_of(place)
        if folder not in self._matched_folders:
            self._matched_folders[folder] = self.matches(folder, is_folder=True)
        if self._matched_folders[folder]:
            return True
        for rule in self._rules_in(folder):
            if (is_folder or not rule.only_folders) and rule.fits(place):
                return rule.ignores
        return False

    def _rules_in(self, folder: str) -> tuple[_Rule, ...]:
        """Lists the rules that hold in a folder, the strongest first."""
        if folder not in self._rules:
            self._rules[folder] = (*_own(folder), *self._rules_in(os.path.dirname(folder)))
        return self._rules[folder]


class _GitsAnswer:
    """The places that git itself has listed as ignored."""

    def __init__(self, places: set[str]) -> None:
        self._places = places
        self._folders = set(map(_folder_of, places))

    def ignores(self, place: str, is_folder: bool) -> bool:
        return place in self._places

    def may_ignore_in(self, folder: str) -> bool:
        return folder in self._folders


_Judge = _Patterns | _GitsAnswer


class Ignored:
    """Tells what git ignores below the folder `top`. A nested repository or submodule has its own rules."""

    def __init__(self, top: str) -> None:
        self._top = top
        root = repository_of(top)
        self.top_is_ignored = bool(root and root != top and _has_rule_against(root, top))
        if root and not self.top_is_ignored:
            judge = _repository_judge(root, top)
        else:  # the user has named this folder, so only the ignore files inside it count
            judge = _Patterns(top, outer=(), tracked=git_fallback.tracked(root) if root else set())
        self._judges = {top: judge}

    def __call__(self, place: str, is_folder: bool) -> bool:
        """True if the place is ignored. Ask about a folder before what is in it, and skip an ignored one."""
        return place.endswith("/.git") or self._judge_in(_folder_of(place)).ignores(place, is_folder)

    def may_ignore_in(self, folder: str) -> bool:
        """False if nothing but `.git` can be ignored in this folder, so that its files need not be asked about."""
        return self._judge_in(folder).may_ignore_in(folder)

    def hides(self, place: str) -> bool:
        """True if the place, or a folder on the way to it, is ignored."""
        if place == self._top:
            return False
        return self.hides(os.path.dirname(place)) or self(place, os.path.isdir(place))

    def _judge_in(self, folder: str) -> _Judge:
        if folder not in self._judges:
            if _is_repository(folder):
                self._judges[folder] = _repository_judge(folder, folder)
            else:
                self._judges[folder] = self._judge_in(os.path.dirname(folder))
        return self._judges[folder]


def _folder_of(place: str) -> str:
    """Does for a normalised, absolute place what `os.path.dirname` does, in a fifth of the time."""
    return place.rpartition("/")[0] or "/"


def repository_of(folder: str) -> str | None:
    """Finds the root of the nearest repository that holds the folder."""
    while not _is_repository(folder):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def _is_repository(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, ".git"))


def _repository_judge(root: str, top: str) -> _Judge:
    try:
        return _GitsAnswer(git.ignored_below(root, top))
    except git.FAILURES:
        return _patterns_of(root)


def _has_rule_against(root: str, folder: str) -> bool:
    try:
        return git.has_rule_against(root, folder)
    except git.FAILURES:
        return _patterns_of(root).matches(folder, is_folder=True)


def _patterns_of(root: str) -> _Patterns:
    outer = tuple(rule for path in git_fallback.exclude_files(root) for rule in _read(path, root))
    return _Patterns(root, outer, git_fallback.tracked(root))


def _own(folder: str) -> tuple[_Rule, ...]:
    return tuple(_read(os.path.join(folder, ".gitignore"), folder))


def _read(path: str, folder: str) -> Iterator[_Rule]:
    if not os.path.isfile(path):
        return
    from pathspec import GitIgnoreSpec  # it is slow to import, and needless where git answers

    for line in reversed(_text(path).splitlines()):
        line = re.sub(r"(?<!\\) +$", "", line)
        with suppress(ValueError, re.error):  # git, too, passes over a pattern that means nothing
            for pattern in GitIgnoreSpec.from_lines([line.removesuffix("/")]).patterns:
                if pattern.include is not None and pattern.regex:
                    yield _Rule(os.path.join(folder, ""), pattern.regex, pattern.include, line.endswith("/"))


def _text(path: str) -> str:
    try:
        return textfile.read(path)
    except InputError:  # git takes any bytes
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
