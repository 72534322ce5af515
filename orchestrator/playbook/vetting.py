"""Compiles every template before connecting, and finds the variables that Ansible would define and orch would not."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.inventory import textfile
from orchestrator.inventory.mistakes import Mistakes, quoted
from orchestrator.inventory.model import Node
from orchestrator.inventory.yamlfile import Item
from orchestrator.playbook import templating
from orchestrator.playbook.model import Unsupported
from orchestrator.text import suggestion

FACTS = """architecture cmdline distribution distribution_major_version distribution_release distribution_version env
hostname kernel machine memtotal_mb nodename os_family pkg_mgr processor_nproc processor_vcpus python_version system
user_dir user_gid user_id user_shell user_uid""".split()
BECOME_VARIABLES = ("ansible_become", "ansible_become_user", "ansible_become_method", "ansible_become_password")
_OTHERS = "check_mode diff_mode facts host managed play_batch play_hosts play_hosts_all play_name port user"
_PROVIDED = {f"ansible_{name}" for name in (*FACTS, *_OTHERS.split())}
_MAGIC = re.compile(r"ansible_\w+|inventory_(dir|file)|play_hosts|role_\w+|template_(host|uid|\w*path|run_date)|vars")
_CONNECTION = re.compile(r"ansible_(host|user|port|connection|password|\w+_interpreter|(ssh|shell|become|private)_\w+)")


def check_variable_name(name: str) -> None:
    if not name.isidentifier() or not name.isascii() or name.lower() in ("true", "false", "none", "not"):
        raise InputError(f"{quoted(name)} cannot name a variable", "Use letters, digits and underscores.")
    if _CONNECTION.fullmatch(name) and name not in BECOME_VARIABLES:
        raise Unsupported(f"setting {name} outside the inventory")


def read_template(path: Path) -> str:
    """Unlike a playbook, a template keeps a byte order mark: it is part of what the node gets."""
    text = textfile.read(path)
    return "\ufeff" + text if path.read_bytes().startswith(b"\xef\xbb\xbf") else text


class Vetting:
    def __init__(self) -> None:
        self._used: dict[str, str] = {}  # name -> the first place that reads it
        self._defined: set[str] = set()

    def define(self, name: str) -> None:
        check_variable_name(name)
        self._defined.add(name)

    def reads(self, name: str) -> bool:
        return name in self._used

    def value(self, item: Item) -> Any:
        """The item as data, its templates checked."""
        if isinstance(item.value, str):
            self.data(item.value, item.place)
        else:
            for inner in item.value.values() if isinstance(item.value, dict) else item.value:
                self.value(inner)
        return item.typed()

    def data(self, value: Any, place: str) -> None:
        for text in templating.templates_in(value):
            self._note(templating.inline, text, lambda line: place)

    def expression(self, text: str, place: str) -> None:
        self._note(templating.expression, text, lambda line: place)

    def file(self, path: Path) -> None:
        self._note(templating.whole_file, read_template(path), lambda line: f"{path}:{line}")

    def finish(self, nodes: Iterable[Node]) -> None:
        """The inventory's variables count only as far as the playbook reads them."""
        inventory: dict[str, list[tuple[str, Any]]] = {}
        for node in nodes:
            for name, value in node.vars.items():
                inventory.setdefault(name, []).append((node.name, value))
        self._defined.update(inventory)
        with Mistakes() as mistakes:
            while wanted := sorted(inventory.keys() & self._used.keys()):
                for name in wanted:
                    with mistakes.noted():
                        for host, value in inventory.pop(name):
                            self.data(value, f"the inventory's {name} for {host}")
            for name, place in self._used.items():
                with mistakes.noted():
                    if _MAGIC.fullmatch(name) and name not in {*_PROVIDED, *self._defined, *BECOME_VARIABLES}:
                        raise Unsupported(f"the variable {name}", suggestion(name, _PROVIDED)).at(place)

    def _note(self, compile: Callable[[str], templating.PlayTemplate], text: str, place: Callable[[int], str]) -> None:
        try:
            template = compile(text)
        except templating.BadTemplate as error:
            raise InputError(f"{place(error.line)}: {error.message}", error.fix) from None
        for name in sorted(template.names | template.facts):
            line = text.count("\n", 0, max(0, text.find(name.removeprefix("ansible_")))) + 1
            self._used.setdefault(name, place(line))
