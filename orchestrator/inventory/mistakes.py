"""How a mistake in a user's file is worded, and how several are reported at once."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from orchestrator.errors import InputError
from orchestrator.text import suggestion

MAX_REPORTED = 10

_LOOKALIKES = {
    "\uff1a": '":" and a space',
    "\uff0c": '","',
    "\u3001": '","',
    "\uff1d": '"="',
    "\uff3b": '"["',
    "\uff3d": '"]"',
    "\u3010": '"["',
    "\u3011": '"]"',
    "\uff03": '"#"',
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212\uff0d", '"-"'),
    **dict.fromkeys("\u201c\u201d\u2018\u2019", "a straight quote"),
    **dict.fromkeys("\u00a0\u2002\u2003\u2009\u202f\u3000", "a space"),
    **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff", "nothing"),
}
_LOOKALIKE = re.compile(f"[{''.join(_LOOKALIKES)}]")


def quoted(text: str) -> str:
    """Short, and on one line."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:60])
    return f'"{shown}{"…" if text[60:] else ""}"'


def lookalike(text: str) -> str:
    """What to do about a character that an input method or a web page put in place of the plain one."""
    found = _LOOKALIKE.search(text)
    if not found:
        return ""
    name = unicodedata.name(found[0]).lower().replace("fullwidth", "full-width")
    return f"Replace the {name} (U+{ord(found[0]):04X}) with {_LOOKALIKES[found[0]]}."


def choose_from(word: str, known: Iterable[str]) -> str:
    words = list(known)
    return lookalike(word) or suggestion(word[:60].lower(), words) or f"Use one of: {', '.join(words)}."


@contextmanager
def located(place: str) -> Iterator[None]:
    """Give a place to the mistakes of code that knows none."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error.message}", error.fix) from None


class _Several(InputError):
    def __init__(self, found: list[InputError]) -> None:
        lines = [f"{error.message}\n  {error.fix}".rstrip() for error in found[:MAX_REPORTED]]
        if found[MAX_REPORTED:]:
            lines.append("There are more mistakes after these.")
        super().__init__("\n".join(lines))
        self.found = found


class Mistakes:
    """`with Mistakes() as mistakes:` raises, at its end, all that `with mistakes.noted():` caught inside it."""

    def __init__(self) -> None:
        self._found: dict[str, InputError] = {}
        self._caught = 0

    def __enter__(self) -> Mistakes:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, InputError):
            self._add(error)
        elif error:
            return
        found = list(self._found.values())
        if found:
            raise (_Several(found) if found[1:] else found[0]) from None

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._add(error)
            self._caught += 1
            if self._caught > MAX_REPORTED:
                raise

    @classmethod
    def raise_all(cls, errors: Iterable[InputError]) -> None:
        with cls() as mistakes:
            for error in errors:
                mistakes._add(error)

    def _add(self, error: InputError) -> None:
        for one in error.found if isinstance(error, _Several) else [error]:
            self._found.setdefault(one.message, one)
