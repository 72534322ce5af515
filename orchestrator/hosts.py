"""Host ranges: `gpu[01-04,07]` as Slurm and pdsh write them, `gpu[01:04]` as Ansible does.

ClusterShell's NodeSet does not fit: it knows only the first spelling, and it is a sorted set, where the order written
is rank order and a repeat is a mistake to report.
"""

import itertools
import re
from collections.abc import Iterable

from orchestrator.errors import InputError
from orchestrator.node.protocol.roles import machine_of

MAX_HOSTS = 10_000
MAX_NAME = 253

_EXAMPLE = "Write a range as gpu[01-04], gpu[01:04] or gpu[1,3,5-8]."
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_TERM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_NUMBERS = re.compile(r"([0-9]{1,18}|(?=:))(?:[-:]([0-9]{1,18})(?:[:/]([0-9]{1,9}))?)?")
_LETTERS = re.compile(r"([a-z]|[A-Z])(?:[-:]([a-z]|[A-Z])(?:[:/]([0-9]{1,9}))?)?")
_DIGITS = re.compile(r"([0-9]{1,18})")


def split(pattern: str) -> list[str]:
    """Split a list into its terms, at the commas and spaces that are outside brackets."""
    return _TERM.findall(pattern)


def expand(pattern: str) -> list[str]:
    """Return every name in a list of names and ranges, in the order written, repeats included."""
    names: list[str] = []
    for term in split(pattern):
        names += _expand_term(term, room=MAX_HOSTS - len(names))
    return names


def _expand_term(term: str, room: int) -> list[str]:
    """Expand one term into at most `room` names."""
    choices = []  # for each piece of the name, the texts that it can be
    longest_name = 0
    for index, part in enumerate(_BRACKETS.split(term)):
        if "[" in part or "]" in part:
            raise _mistake(term, "has a bracket without its partner")
        was_in_brackets = index % 2 == 1
        values = _values(term, part, room) if was_in_brackets else [part]
        choices.append(values)
        room //= len(values)
        longest_name += max(map(len, values))
        if longest_name > MAX_NAME:
            raise _mistake(term, f"is longer than a host name can be ({MAX_NAME} characters)", "Shorten it.")
    if term and not room and all(len(values) == 1 for values in choices):
        raise _too_many(term)
    return ["".join(parts) for parts in itertools.product(*choices)]


def _values(term: str, inside: str, room: int) -> list[str]:
    """Expand what stands inside one pair of brackets, such as `01-04,07`."""
    values: list[str] = []
    for piece in map(str.strip, inside.split(",")):
        match = _NUMBERS.fullmatch(piece) or _LETTERS.fullmatch(piece)
        if not match or match[1].isupper() != (match[2] or match[1]).isupper():
            raise _mistake(term, "is not a host range")
        first = match[1] or "0"
        last = match[2] or match[1]
        step = int(match[3] or 1)
        position = ord if first.isalpha() else int
        if position(first) > position(last):
            raise _mistake(term, "counts backwards", f"Write [{last}-{first}].")
        if not step:
            raise _mistake(term, "has a step of 0")
        span = range(position(first), position(last) + 1, step)
        if len(values) + len(span) > room:
            raise _too_many(term)
        values += [chr(number) if first.isalpha() else str(number).zfill(len(first)) for number in span]
    return values


def _too_many(term: str) -> InputError:
    return _mistake(term, f"makes more than {MAX_HOSTS:,} hosts", "Check the ends of the range.")


def _mistake(term: str, what: str, fix: str = _EXAMPLE) -> InputError:
    return InputError(f'"{term[:60]}{"…" if term[60:] else ""}" {what}', fix)


def fold(names: Iterable[str]) -> str:
    """Return a short text that `expand` turns into the same set of names: `gpu[01-04,07],login`."""
    families: dict[tuple[str, ...], list[list[str]]] = {}
    for name in dict.fromkeys(names):
        parts = _DIGITS.split(name)
        families.setdefault(tuple(parts[::2]), []).append(parts)
    return ",".join(map(_fold_family, families.values()))


def fold_machines(nodes: Iterable[str]) -> str:
    """Fold the nodes of a run's pool under the inventory's names. A machine with several roles is named once."""
    return fold(map(machine_of, nodes))


def _fold_family(members: list[list[str]]) -> str:
    """Fold names that differ only in their numbers, at whichever number gives the shortest text."""
    if len(members) == 1:
        return "".join(members[0])
    return min((_fold_at(members, index) for index in reversed(range(1, len(members[0]), 2))), key=len)


def _fold_at(members: list[list[str]], index: int) -> str:
    """Fold the number at `index` of each name's parts."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for parts in members:
        numbers.setdefault(("".join(parts[:index]), "".join(parts[index + 1 :])), []).append(parts[index])
    return ",".join(before + _bracket(found) + after for (before, after), found in numbers.items())


def _bracket(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return "[" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs) + "]"
