"""The kinds of value that keys take. Each reads source text into a value, and describes itself as JSON Schema."""

import ipaddress
import itertools
import re
import shlex
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from orchestrator import hosts
from orchestrator.errors import InputError
from orchestrator.inventory import folding
from orchestrator.inventory.mistakes import Mistakes, choose_from, located, lookalike, quoted
from orchestrator.inventory.yamlfile import Item
from orchestrator.shell_text import without_continuations
from orchestrator.text import seconds_in

_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_IDENTIFIER_FIX = "Use letters, digits and _, and do not start with a digit."
_SCALAR = {"type": ["string", "number", "boolean"]}
_MAX_SHELL_WORDS = 65_536


class Kind(NamedTuple):
    read: Callable[[Item, str], Any]  # the item, and its key for messages
    schema: dict[str, Any]


def wrong(item: Item, key: str, wanted: str, fix: str) -> InputError:
    written = item.text(key)
    return item.mistake(f"{key} must be {wanted}, not {quoted(written)}", lookalike(written) or fix)


def matching(pattern: str, wanted: str, fix: str) -> Kind:
    def read(item: Item, key: str) -> str:
        text = item.text(key).strip(" ")
        if not re.fullmatch(pattern, text) or not text.isprintable() or lookalike(text):
            raise wrong(item, key, wanted, fix)
        return text

    return Kind(read, {"type": ["string", "integer"]})


def whole_number(low: int, high: int) -> Kind:
    def read(item: Item, key: str) -> int:
        text = item.text(key).strip()
        if not (text.isdecimal() and len(text) < 20 and low <= int(text) <= high):
            raise wrong(item, key, f"a whole number from {low} to {high}", "Correct it, or leave it out.")
        return int(text)

    return Kind(read, {"type": "integer", "minimum": low, "maximum": high})


def one_of(*choices: str) -> Kind:
    def read(item: Item, key: str) -> str:
        if item.text(key) not in choices:
            raise wrong(item, key, f"{', '.join(choices[:-1])} or {choices[-1]}", choose_from(item.text(key), choices))
        return item.text(key)

    return Kind(read, {"enum": list(choices)})


def list_of(kind: Kind, split: Callable[[str], list[str]] = lambda text: [text]) -> Kind:
    """A single value stands for a list, which `split` makes of it."""

    def read(item: Item, key: str) -> tuple[Any, ...]:
        items = [item._replace(value=part) for part in split(item.value)] if isinstance(item.value, str) else None
        return tuple(kind.read(one, key) for one in (item.sequence(key) if items is None else items))

    return Kind(read, {"anyOf": [kind.schema, {"type": "array", "items": kind.schema}]})


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def shell_words(item: Item, key: str) -> tuple[str, ...]:
    if not isinstance(item.value, str):
        return tuple(word.text(f"each word of {key}") for word in item.sequence(key, "Put the text in quotes."))
    if len(item.value) > _MAX_SHELL_WORDS:
        raise item.mistake(f"{key} is longer than {_MAX_SHELL_WORDS:,} characters", "Write it as a list of words.")
    text = folding.shell_text(item, key, only_arguments=True)
    try:
        return tuple(shlex.split(without_continuations(text)))
    except ValueError as error:
        raise item.mistake(f"{key}: {str(error).lower()}", "Close the quote, or write a list of words.") from None


def is_name(text: str) -> bool:
    """A host's or a group's name in any script: one path component that no program takes for an option."""
    if not text or text[0] in ".-" or len(text.encode(errors="replace")) > hosts.MAX_NAME:
        return False
    rest = re.sub(r"[A-Za-z0-9_.+-]", "", text)
    if ":" in rest:
        return bool(re.fullmatch(r"[\w:.%-]+", text, re.ASCII)) and _parses(ipaddress.IPv6Address, text)
    return all(unicodedata.category(letter)[0] in "LMN" for letter in rest)


def _parses(parser: Callable[[str], object], text: str) -> bool:
    try:
        parser(text)
    except ValueError:
        return False
    return True


def _host(item: Item, key: str) -> str:
    text = item.text(key).strip()
    text = text[1:-1] if re.fullmatch(r"\[.*:.*:.*\]", text) else text
    if not is_name(text):
        raise wrong(item, key, "a host name or an address", "Leave out any user and port; they have keys of their own.")
    return text


def _hosts(item: Item, key: str) -> tuple[str, ...]:
    text = item.text(key)
    if "[" not in text[1:]:
        return (_host(item, key),)
    with located(item.place):
        names = hosts.expand(text)
    return tuple(_host(item._replace(value=name), key) for name in names)


def _group(item: Item, key: str) -> str:
    if not is_name(item.text(key)):
        raise wrong(item, key, "names", "Use letters, digits, _, . and -.")
    return item.text(key)


def _nic(item: Item, key: str) -> str:
    text = item.text(key)
    if "/" in text and not _parses(ipaddress.ip_interface, text) or not re.fullmatch(r"[\w.:@/*?+-]+", text, re.ASCII):
        raise wrong(item, key, "a NIC's name or a CIDR", "Write it as eth0 or 10.0.0.0/24.")
    return text


def _boolean(item: Item, key: str) -> bool:
    text = item.text(key).strip().lower()
    if text not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise wrong(item, key, "true or false", f"Write `{key}: true`.")
    return text in ("true", "yes", "on", "1")


def _duration(item: Item, key: str) -> float | None:
    text = item.text(key).strip().lower()
    if text in ("off", "false"):  # a YAML 1.1 tool that rewrites the file turns off into false
        return None
    seconds = seconds_in(text)
    if seconds is None:
        raise wrong(item, key, "a time", "Write seconds, 90s, 10m, 2h, 7d or off.")
    return seconds


def _timeout(item: Item, key: str) -> float | None:
    seconds = _duration(item, key)
    if seconds == 0:
        raise item.mistake(f"a {key} of 0 would stop every run at once", "Write off for no limit.")
    return seconds


def _filled(item: Item, key: str) -> str:
    if not item.text(key).strip():
        raise item.mistake(f"{key} is empty", "Give it a value, or leave it out.")
    return item.text(key)


def _path(item: Item, key: str) -> str:
    if "\n" in _filled(item, key):
        raise wrong(item, key, "one line", "Write it on the line of its key.")
    return item.text(key)


def _shell_text(item: Item, key: str) -> str:
    """Text copied from a web page has no-break spaces, at which a shell does not part words."""
    text = folding.shell_text(item, key)
    if "\u00a0" in text and "\u00a0" in re.sub(r"'[^']*'|\"[^\"]*\"|#.*", "", text):
        raise item.mistake(f"{key} has a character that only looks like a space", lookalike("\u00a0"))
    return text


def _command(item: Item, key: str) -> str | tuple[str, ...]:
    if not isinstance(item.value, str):
        return shell_words(item, key)
    _filled(item, key)
    return _shell_text(item, key)


def _secret(item: Item, key: str) -> str:
    if not isinstance(item.value, str) or not re.fullmatch(_IDENTIFIER, item.value):  # it may be the secret itself
        example = "[HF_TOKEN]" if key == "secrets" else "HOOK_URL"
        raise item.mistake(f"{key} takes only names of variables", f"Write {example}, and export it where orch runs.")
    return item.value


def _uncut(entries: dict[str, Item], key: str) -> dict[str, Item]:
    """To YAML, `{A: x,y}` is A and an empty y."""
    for (name, before), (_, after) in itertools.pairwise(entries.items()):
        if before.line and before.line == after.line and after.plain and not after.value and before.plain:
            fix = "Inside { }, put quotes around a value that holds commas, and write an empty one as ''."
            raise after.mistake(f"a comma cuts {key}.{name} short", fix)
    return entries


def _environment(item: Item, key: str) -> dict[str, str]:
    env = {}
    with Mistakes() as mistakes:
        for name, value in _uncut(item.mapping(key, "Write `env: {NAME: value}`."), key).items():
            with mistakes.noted():
                if not re.fullmatch(_IDENTIFIER, name):
                    shown = re.sub(r"(?<=[=:]).+", "…", name)
                    fix = lookalike(name) or ("Write `NAME: value`." if shown != name else _IDENTIFIER_FIX)
                    raise value.mistake(f"{quoted(shown)} cannot be the name of a variable", fix)
                env[name] = value.text(f"{key}.{name}")
                if name.endswith("PATH") and re.search(rf"\$\{{?{name}\b", env[name]):
                    fix = f"To extend it, write `export {name}=…:${name}` in `setup`."
                    raise value.mistake(f"{key}.{name} would hold the text ${name}, since values are literal", fix)
    return env


def _parameters(item: Item, key: str) -> dict[str, Any]:
    return {name: value.source() for name, value in _uncut(item.mapping(key), key).items() if not value.is_null}


def _variables(item: Item, key: str) -> dict[str, Any]:
    return {name: value.typed() for name, value in item.mapping(key).items()}


_WORDS = {"type": ["string", "array"], "items": _SCALAR}
_TIME = {"type": ["number", "string", "boolean"], "minimum": 0, "pattern": r"^(off|([0-9.]+ ?[dhms]? ?){1,4})$"}

SHELL_TEXT = Kind(_shell_text, {"type": "string"})
PATH = Kind(_path, {"type": "string"})
HOST = Kind(_host, {"type": "string"})
HOSTS = Kind(_hosts, {"type": "string"})
GROUP = Kind(_group, {"type": ["string", "integer"]})
NIC = Kind(_nic, {"type": "string"})
PORT = whole_number(1, 65535)
BOOLEAN = Kind(_boolean, {"type": "boolean"})
DURATION = Kind(_duration, _TIME)
TIMEOUT = Kind(_timeout, _TIME)
COMMAND = Kind(_command, _WORDS)
ARGUMENTS = Kind(shell_words, _WORDS)
SECRET = Kind(_secret, {"type": "string", "pattern": f"^{_IDENTIFIER}$"})
PARAMETERS = Kind(_parameters, {"type": "object"})
VARIABLES = Kind(_variables, {"type": "object"})
ENVIRONMENT = Kind(
    _environment,
    {
        "type": "object",
        "propertyNames": {"pattern": f"^{_IDENTIFIER}$"},
        "additionalProperties": {"type": ["string", "number", "boolean", "null"]},
    },
)
