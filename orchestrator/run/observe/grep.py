"""Finds the lines that `--grep` matches, without trying the pattern on each.

Nearly every pattern needs some plain word, such as `Error` in `Error: \\d+`. A search for that word in the stored bytes
is many times quicker than the pattern, so only the lines that have it are decoded and matched.
"""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any

from orchestrator.run.observe.lines import decoded
from orchestrator.text import decode, printable

# The parser of `re` itself, so that a pattern means here just what it means there. Python 3.11 renamed it.
_PARSER = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_COMMON_ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
# Such a word may be in a line only as it is shown, where an odd byte is spelt out as `\xff`.
_SPELT_OUT = re.compile(r"\\|^x[0-9a-f]")
# The only letters that `re` takes for ASCII ones when it ignores case. The last is the sign for kelvin.
_AS_IF_ASCII = {"\u0130": b"i", "\u0131": b"i", "\u017f": b"s", "\u212a": b"k"}
_MOST_WORDS = 8
_SAMPLE_BYTES = 1 << 21
_LONG_TEXT = 1 << 20
_BYTES_A_HIT = 1000  # where hits are closer than this, it is quicker to match every line


class Grep:
    """A pattern, which is matched against each line as the user would see it."""

    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._pattern = pattern
        self._ignores_case = bool(pattern.flags & re.IGNORECASE)
        self._choices: list[list[bytes]] = []  # a match has one word of each
        for words in _needed_words(_PARSER.parse(pattern.pattern, pattern.flags)):
            if not self._ignores_case:
                self._choices.append([word.encode(errors="replace") for word in words])
            elif all(word.isascii() for word in words):
                self._choices.append([word.lower().encode() for word in words])
        self._bytes_sampled = 0

    @property
    def is_quick(self) -> bool:
        """True if the pattern needs a word. Only then may `may_match` and `candidates` be asked."""
        return bool(self._choices)

    def may_match(self, data: bytes) -> bool:
        """Return False only if no line in these stored bytes can match."""
        if b"\x1b" in data:  # a colour may begin in the middle of a word
            data = _COMMON_ESCAPE.sub(b"", data)
        if b"\x1b" in data:
            return True
        searched = _in_lower_case(data) if self._ignores_case else data
        # For a short word in a long text, `rfind` takes less than half the time of `in`.
        return any(searched.rfind(word) >= 0 for word in self._possible_words(searched))

    def candidates(self, lines: bytes) -> bytes:
        """Return those of these whole lines, as they are stored, that may match."""
        if b"\x1b" in lines:
            return lines if self.may_match(lines) else b""
        searched = _in_lower_case(lines) if self._ignores_case else lines
        if len(searched) != len(lines):  # a hit's place no longer tells its line
            return lines
        ends = {}  # of the lines, by their starts
        for word in self._possible_words(searched):
            end = 0
            while (hit := searched.find(word, end)) >= 0:
                end = lines.index(b"\n", hit) + 1
                ends[lines.rfind(b"\n", 0, hit) + 1] = end
                if len(ends) * _BYTES_A_HIT > len(lines):
                    return lines
        return b"".join(lines[start : ends[start]] for start in sorted(ends))

    def _possible_words(self, data: bytes) -> list[bytes]:
        """Return the words whose every letter is in the data. To find one byte missing is far quicker than a word."""
        return [word for word in self._rarest_words(data) if all(letter in data for letter in word)]

    def _rarest_words(self, data: bytes) -> list[bytes]:
        """Return the words to search for. In `step \\d+000`, only the log can show that `000` is the better one."""
        if len(self._choices) > 1 and self._bytes_sampled < _SAMPLE_BYTES:
            self._bytes_sampled += len(data)
            self._choices.sort(key=lambda words: sum(map(data.count, words)))
        return self._choices[0]

    def matching(self, lines: bytes) -> bytes:
        """Return those of these whole lines that match."""
        stored = lines.split(b"\n")[:-1]
        text = printable(decode(lines)) if len(lines) < _LONG_TEXT else "".join(map(printable, decoded(lines)))
        search = self._pattern.search
        kept = [line for line, shown in zip(stored, text.split("\n"), strict=False) if search(shown)]
        return b"\n".join([*kept, b""])


def _in_lower_case(data: bytes) -> bytes:
    if not data.isascii():
        for letter, in_ascii in _AS_IF_ASCII.items():
            data = data.replace(letter.encode(), in_ascii)
    return data.lower()


def _needed_words(parsed: Any) -> list[list[str]]:
    """Return lists of words, such that every match has a word of each list. Those with long words come first."""
    choices = []
    run = ""  # of plain characters
    for operation, argument in parsed:
        if operation is _PARSER.LITERAL:
            run += chr(argument)
            continue
        choices.append([run])
        run = ""
        if operation is _PARSER.BRANCH:
            branches = [_needed_words(branch) for branch in argument[1]]
            if all(branches):
                choices.append([word for branch in branches for word in branch[0]])
        elif operation is _PARSER.SUBPATTERN:
            _, added_flags, _, inner = argument
            if not added_flags:
                choices += _needed_words(inner)
    choices.append([run])
    usable = [words for words in choices if 0 < len(words) <= _MOST_WORDS and all(map(_is_usable, words))]
    return sorted(usable, key=lambda words: -min(map(len, words)))


def _is_usable(word: str) -> bool:
    return bool(word) and "\n" not in word and not _SPELT_OUT.search(word)
