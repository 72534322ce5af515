"""Fits painted text and tables to a width, and never breaks a word.

Rich's own wrapping cuts a word that is wider than its column, and then an id or a path cannot be copied.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RESET = "\x1b[0m"
# A `command` counts as one word. A list of nodes may break after a comma.
_WORD = re.compile(r" *(?:`[^`]*`|[^ ])+")
_LIST_PART = re.compile(r"[^,]+,*|,+")
_MARGIN = re.compile(r" *(?:\| )?")
_GAP = "  "
_NARROWEST_COLUMN = 16


def columns(painted: str) -> int:
    """How many columns the text takes on a terminal."""
    text = _COLOUR.sub("", painted)
    if text.isascii():
        return len(text.expandtabs())
    from rich.cells import cell_len

    return cell_len(text.expandtabs())


def wrap_line(painted: str, width: int) -> list[str]:
    """The line, broken at spaces. Its later parts are indented like its first."""
    if columns(painted) <= width:
        return [painted]
    margin = _MARGIN.match(_COLOUR.sub("", painted))
    indent = " " * min(margin.end() if margin else 0, width // 2)
    return _fill(_words(painted, width - len(indent)), width, indent)


def table(rows: Sequence[Sequence[str]], titles: Sequence[str], width: int) -> list[str]:
    """Aligned rows, with long cells wrapped. Where even that is too wide, each cell gets a line of its own."""
    every_row = [titles, *rows] if titles else rows
    widths = _column_widths(every_row, width)
    if widths is None:
        return _stacked(rows, titles, width)
    lines = []
    for row in every_row:
        cells = [_wrap_cell(cell, room) for cell, room in zip(row, widths, strict=True)]
        for depth in range(max(map(len, cells))):
            parts = [cell[depth] if depth < len(cell) else "" for cell in cells]
            lines.append(aligned(parts, widths))
    return lines


def fits(rows: Sequence[Sequence[str]], width: int) -> bool:
    """Whether `table` can keep these rows in columns."""
    return _column_widths(rows, width) is not None


def natural_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """The width of each column's widest cell."""
    return [max(map(columns, column)) for column in zip(*rows, strict=True)]


def aligned(cells: Sequence[str], widths: Sequence[int]) -> str:
    """Joins the cells into one line, each padded to its column's width."""
    padded = [cell + " " * (room - columns(cell)) for cell, room in zip(cells, widths, strict=True)]
    return _GAP.join(padded).rstrip()


def _column_widths(rows: Sequence[Sequence[str]], width: int) -> list[int] | None:
    """Narrows the widest columns until the table fits. None if it cannot."""
    widths = natural_widths(rows)
    room = width - len(_GAP) * (len(widths) - 1)
    if sum(widths) <= room:
        return widths
    least = []
    for column, natural in zip(zip(*rows, strict=True), widths, strict=True):
        words = [word.strip() for cell in column for word in _words(cell, _NARROWEST_COLUMN)]
        least.append(min(natural, max([_NARROWEST_COLUMN, *map(columns, words)])))
    if sum(least) > room:
        return None
    widths = [min(natural, room) for natural in widths]
    while sum(widths) > room:
        can_shrink = [place for place in range(len(widths)) if widths[place] > least[place]]
        widths[max(can_shrink, key=lambda place: widths[place])] -= 1
    return widths


def _stacked(rows: Sequence[Sequence[str]], titles: Sequence[str], width: int) -> list[str]:
    lines = []
    for row in rows:
        lines += wrap_line(row[0], width)
        for place in range(1, len(row)):
            if row[place]:
                label = f"{titles[place]}: " if titles else ""
                lines += wrap_line(f"    {label}{row[place]}".replace("\n", " "), width)
    return lines


def _wrap_cell(cell: str, width: int) -> list[str]:
    lines = []
    for line in cell.split("\n"):
        lines += [line] if columns(line) <= width else _fill(_words(line, width), width, indent="")
    return lines


def _words(painted: str, width: int) -> list[str]:
    """The pieces that stay on one line, each with the spaces before it."""
    words = []
    for word in _WORD.findall(painted):
        if columns(word.strip()) <= width or "`" in word:
            words.append(word)
        else:
            words += _LIST_PART.findall(word)
    return words


def _fill(words: Sequence[str], width: int, indent: str) -> list[str]:
    """Puts as many words on each line as fit. A colour is closed at a line's end and opened again on the next."""
    lines = []
    line = ""
    used = 0
    colour = ""
    for word in words:
        if used and used + columns(word) > width:
            lines.append(line + _RESET if colour else line)
            line = indent + colour
            used = len(indent)
            word = word.lstrip(" ")
        line += word
        used += columns(word)
        for code in _COLOUR.findall(word):
            colour = "" if code == _RESET else code
    return [*lines, line]
