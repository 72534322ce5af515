"""Knows the files that travel only when the user names them: `.env` files, saved passwords and private keys."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress

from .secrets import looks_like_token

RULES_VERSION = 1  # raise it with each new rule, so that files which passed the old ones are looked at again
_LONGEST = 1 << 16  # bytes; a longer file is judged by its name alone
_EXAMPLE_WORDS = {"example", "examples", "sample", "template", "tmpl", "tpl", "dist", "default", "defaults", "schema"}
_BETWEEN_WORDS = re.compile(r"[._-]")
_PASSWORD_FILES = (
    *("/.netrc", "/.git-credentials", "/.pypirc", "/.pgpass", "/.s3cfg", "/.aws/credentials", "/.docker/config.json"),
    *("/huggingface/token", "/huggingface/stored_tokens", "/kaggle.json"),
)
_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?([^\s"']+)""")
# A password in an Ansible inventory, unless it comes from a variable or the vault.
_ANSIBLE_PASSWORD = re.compile(
    rb"""(?m)^[^#\n]*\bansible_(ssh_|become_|sudo_)?pass(word)?[ \t]*[=:][ \t]*["']?[^\s"'{!]"""
)
# PEM, OpenSSH and PGP, with the headers that an encrypted key has; and PuTTY.
_KEY = re.compile(
    rb"(?:-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----\s+(?:[\w-]+: [^\n]*\n\s*){0,5}|Private-Lines: \d+\s+)"
    rb"([A-Za-z0-9+/]{40}[A-Za-z0-9+/=\s]*)"
)


def is_private(place: str) -> bool:
    """True if the file is private, under its own name or under that of the file that it links to."""
    content = read_if_small(place)
    if os.path.islink(place) and looks_private(os.path.realpath(place), content):
        return True
    return looks_private(place, content)


def looks_private(path: str, content: bytes) -> bool:
    name = path.rpartition("/")[2].lower()
    if f"/{path}".endswith(_PASSWORD_FILES) or keys_in(content):
        return True
    return _sets_secrets(name, content) and _EXAMPLE_WORDS.isdisjoint(_BETWEEN_WORDS.split(name))


def _sets_secrets(name: str, content: bytes) -> bool:
    """True for an environment file, and for an Ansible inventory with a password."""
    if name == ".env" or name.startswith((".env.", ".env-", ".env_", ".env~")):
        return True
    if name.endswith((".env", ".envrc")):  # `nccl.env` may hold mere settings, which the job needs
        assignments = _ASSIGNMENT.findall(content.decode(errors="replace"))
        return any(looks_like_token(variable, value) for variable, value in assignments)
    if b"ansible_" in content and os.path.splitext(name)[1] in ("", ".ini", ".yml", ".yaml"):
        return bool(_ANSIBLE_PASSWORD.search(content))
    return False


def keys_in(content: bytes) -> set[bytes]:
    """Finds the private keys in a text, also in a JSON string. Each is given as its base64, without white space."""
    if b"PRIVATE KEY" not in content and b"Private-Lines" not in content:
        return set()
    text = content.replace(b"\\r", b"").replace(b"\\n", b"\n")
    return {b"".join(key.split()) for key in _KEY.findall(text)}


def if_small(content: bytes) -> bytes:
    """Returns what `read_if_small` would for a file with this content."""
    return content if len(content) <= _LONGEST else b""


def read_if_small(place: str) -> bytes:
    """Returns a file's content, or nothing where the file is large or cannot be read."""
    with suppress(OSError):
        status = os.stat(place)
        if stat.S_ISREG(status.st_mode) and status.st_size <= _LONGEST:
            with open(place, "rb", buffering=0) as file:
                return file.readall()
    return b""
