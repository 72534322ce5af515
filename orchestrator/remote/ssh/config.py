"""Reads ssh_config as OpenSSH does. Paramiko's reader skips Include and lets unknown Match criteria match."""

from __future__ import annotations

import glob
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from orchestrator.remote.access import Failure
from orchestrator.text import encoding_of

Settings = dict[str, list[str]]  # by lower-case keyword
UNREAD = "#unread"  # among the settings, if a line that may apply can be read only by ssh
SYSTEM_FILE = "/etc/ssh/ssh_config"
_MAX_DEPTH = 16
_LINE = re.compile(r"\s*([^\s=#]+)\s*=?\s*(.*?)\s*")
_WORD = re.compile(r"""(?:\\["'\\ ]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\s"'])+|(["'])""")
_PIECE = re.compile(r"""\\(["'\\ ])|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'""")
_ADDING = ("identityfile", "certificatefile")
_PROXIES = ("proxyjump", "proxycommand")
_COMMANDS = ("proxycommand", "localcommand", "remotecommand", "knownhostscommand")


@dataclass(frozen=True)
class _Line:
    place: str
    keyword: str
    words: tuple[str, ...]
    included: tuple[tuple[_Line, ...], ...] = ()


@cache
def _wildcard(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(re.sub(r"\*+", "*", pattern)).replace(r"\*", ".*").replace(r"\?", "."), re.S)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Some pattern fits, and none that starts with `!` does."""
    found = False
    for pattern in patterns:
        bare = pattern.removeprefix("!")
        if _wildcard(bare).fullmatch(name) if "*" in bare or "?" in bare else name == bare:
            if bare != pattern:
                return False
            found = True
    return found


def _words(text: str, place: str) -> tuple[str, ...]:
    words = []
    for word in _WORD.finditer(text):
        if word[1]:
            raise Failure(f"{place}: a quote is not closed", "Correct that line.")
        if word[0].startswith("#"):
            break
        words.append(_PIECE.sub(lambda p: p[1] or re.sub(r"""\\(["'\\])""", r"\1", p[2] or p[3] or ""), word[0]))
    return tuple(words)


def read_text(path: str) -> str:
    """One of ssh's files; empty if it cannot be read, as for ssh."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except (OSError, ValueError):
        return ""
    encoding = encoding_of(data)
    return data.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")  # a path may be any bytes


def _parse(path: str, folder: str, depth: int = 0) -> tuple[_Line, ...]:
    if depth > _MAX_DEPTH:
        raise Failure(f"{path}: Include goes round in a circle", "Correct that file.")
    lines = []
    for number, text in enumerate(read_text(path).splitlines(), 1):
        parts = _LINE.fullmatch(text.rstrip())
        if not parts:
            continue
        place, keyword = f"{path}:{number}", parts[1].lower()
        if "\0" in text:
            raise Failure(f"{place}: this is not text", "Save the file as UTF-8.")
        words = (parts[2],) if keyword in _COMMANDS else _words(parts[2], place)
        if not words:
            raise Failure(f"{place}: {parts[1][:40]} has no value", "Correct that line.")
        patterns = [os.path.join(glob.escape(folder), os.path.expanduser(w)) for w in words if keyword == "include"]
        included = [_parse(file, folder, depth + 1) for pattern in patterns for file in sorted(glob.glob(pattern))]
        lines.append(_Line(place, keyword, words, tuple(included)))
    return tuple(lines)


class Config:
    def __init__(self, user_file: str = "~/.ssh/config", system_file: str = SYSTEM_FILE) -> None:
        self._files = (
            _parse(os.path.expanduser(user_file), os.path.expanduser("~/.ssh")),
            _parse(system_file, os.path.dirname(system_file)),
        )

    def settings(self, host: str, given: Settings, tokens: Callable[[Settings], dict[str, str]]) -> Settings:
        """What applies to `host`. `given` counts as ssh's command line; `tokens` gives the values of %h and so on."""
        reading = _Reading(host, dict(given), tokens)
        for lines in self._files:
            reading.apply(lines)
        if reading.wants_final:
            reading.final, reading.host = True, tokens(reading.settings)["h"]
            reading.settings["hostname"] = [reading.host.replace("%", "%%")]
            for lines in self._files:
                reading.apply(lines)
        return reading.settings


def settings_by_ssh(host: str, options: Sequence[str]) -> Settings:
    """What `ssh -G` says applies to `host`. Empty if there is no ssh, or it finds a mistake."""
    settings: Settings = {}
    with suppress(OSError):
        said = subprocess.run(["ssh", "-G", *options, "--", host], stdin=subprocess.DEVNULL, capture_output=True)
        for line in os.fsdecode(said.stdout).splitlines():
            keyword, _, value = line.partition(" ")
            settings.setdefault(keyword, []).append(value)
    return settings


def expand(text: str, tokens: dict[str, str]) -> str:
    return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)


class _Reading:
    def __init__(self, host: str, settings: Settings, tokens: Callable[[Settings], dict[str, str]]) -> None:
        self.host, self.settings, self._tokens = host, settings, tokens
        self.final = self.wants_final = False

    def apply(self, lines: Sequence[_Line]) -> None:
        active = True
        for line in lines:
            if line.keyword == "host":
                active = matches(self.host, line.words)
            elif line.keyword == "match":
                active = self._match(line)
            elif active and line.keyword == "include":
                if any(sign in word for word in line.words for sign in "%$"):
                    self.settings[UNREAD] = [line.place]
                for file in line.included:
                    self.apply(file)
            elif active:
                self._set(line)

    def _set(self, line: _Line) -> None:
        if line.keyword in _ADDING:
            self.settings[line.keyword] = list(dict.fromkeys([*self.settings.get(line.keyword, ()), line.words[0]]))
        elif line.keyword not in _PROXIES or not any(proxy in self.settings for proxy in _PROXIES):
            self.settings.setdefault(line.keyword, list(line.words))

    def _match(self, line: _Line) -> bool:
        words, holds = iter(line.words), True
        for word in words:
            criterion, _, value = word.removeprefix("!").partition("=")
            criterion = criterion.lower()
            if criterion in ("all", "canonical", "final"):
                self.wants_final |= criterion == "final"
                result = criterion == "all" or self.final
            elif not (value := value or next(words, "")):
                raise Failure(f"{line.place}: Match {criterion[:40]} has no value", "Correct that line.")
            else:
                result = holds and self._test(criterion, value, line.place)
            holds = holds and result != word.startswith("!")
        return holds

    def _test(self, criterion: str, value: str, place: str) -> bool:
        tokens = self._tokens(self.settings)
        if criterion == "exec":
            argv, nothing = [os.environ.get("SHELL") or "/bin/sh", "-c", expand(value, tokens)], subprocess.DEVNULL
            return subprocess.call(argv, stdin=nothing, stdout=nothing, stderr=nothing) == 0
        if criterion in ("host", "originalhost"):
            return matches(tokens["h" if criterion == "host" else "n"].lower(), value.lower().split(","))
        subjects = {"user": tokens["r"], "localuser": tokens["u"], "tagged": self.settings.get("tag", [""])[0]}
        if criterion not in subjects:
            self.settings[UNREAD] = [place]
        return criterion in subjects and matches(subjects[criterion], value.split(","))
