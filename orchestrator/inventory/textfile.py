"""Reads a text file as people save it: any Unicode encoding, any line ends."""

from __future__ import annotations

import codecs
import os
import re

from orchestrator.errors import InputError
from orchestrator.text import size, suggestion

MAX_BYTES = 4 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COMMENT = re.compile(rb"(?:^|(?<=[ \t]))#[^\r\n]*|^;[^\r\n]*", re.MULTILINE)


def read(path: str | os.PathLike[str]) -> str:
    """The text, with `\\n` line ends and no byte order mark."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file", similar_file(name) or "Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name}: this is a folder", "Name a file in it.") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}", "Check the path and its permissions.") from None
    except ValueError:
        raise InputError(f"{name!r} cannot be the name of a file") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{name}: larger than the limit of {size(MAX_BYTES)}", "Check that this is the right file.")
    text = _decode(data, name).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}:{line}: a NUL byte, so this is not a text file", "Save it as plain UTF-8 text.")
    return text


def similar_file(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        return suggestion(name, os.listdir(folder or "."))
    except (OSError, ValueError):
        return ""


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) * 4 > len(data[:400]) and min(even, odd) * 4 < max(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _decode(data: bytes, name: str) -> str:
    encoding = _encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise InputError(f"{name}: damaged {encoding.upper()} text", "Save it as UTF-8.") from error
    # A legacy code page cannot be told from its bytes. That does not matter where only comments use it.
    try:
        return _COMMENT.sub(_readable_comment, data).decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}:{line}: this line is not UTF-8 text", "Save the file as UTF-8.") from None


def _readable_comment(comment: re.Match[bytes]) -> bytes:
    if b'"' in comment[0] or b"'" in comment[0]:  # the "#" may be inside a quoted value
        starts_line = not comment.string[comment.string.rfind(b"\n", 0, comment.start()) + 1 : comment.start()].strip()
        if not starts_line:
            return comment[0]
    return comment[0].decode(errors="replace").encode()
