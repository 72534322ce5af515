"""A playbook, once read. Imports are flattened, and each task holds what it inherits."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError

Result = dict[str, Any]
NOT_SUPPORTED = "is not supported"  # marks an Unsupported, once it is placed, joined with others or a task's result


class Unsupported(InputError):
    """Ansible may have this, and orch does not. Whoever knows the place puts it in front."""

    def __init__(self, what: str, hint: str = "") -> None:
        super().__init__(f"{what} {NOT_SUPPORTED}", hint)

    def at(self, place: str) -> InputError:
        return InputError(f"{place}: {self.message}", self.fix)


@dataclass(frozen=True)
class Task:
    name: str
    place: str
    module: str
    args: dict[str, Any]
    vars: dict[str, Any] = field(default_factory=dict)
    tags: frozenset[str] = frozenset()
    when: tuple[str | bool, ...] = ()
    changed_when: tuple[str | bool, ...] = ()
    failed_when: tuple[str | bool, ...] = ()
    loop: list[Any] | str | None = None
    register: str | None = None
    environment: tuple[dict[str, Any] | str, ...] = ()  # the later wins
    # Each of these may be a template. None leaves it to the command line.
    become: bool | str | None = None
    become_user: str | None = None
    check_mode: bool | str | None = None
    ignore_errors: bool | str = False
    run_once: bool | str = False


@dataclass(frozen=True)
class Play:
    name: str
    place: str
    folder: Path
    hosts: list[Any] | str
    vars: dict[str, Any]
    tasks: tuple[Task, ...]


@dataclass(frozen=True)
class PlayOptions:
    check: bool = False
    diff: bool = False
    become: bool = False
    extra_vars: dict[str, Any] = field(default_factory=dict, repr=False)
    tags: frozenset[str] = frozenset()
    skip_tags: frozenset[str] = frozenset()
    limit: str | None = None

    def selects(self, task: Task) -> bool:
        tags = task.tags or {"untagged"}
        only, skip, usual = self.tags or {"all"}, self.skip_tags, "never" not in tags
        wanted = "always" in tags or tags & only or (usual and ("all" in only or (task.tags and "tagged" in only)))
        if "all" in skip:
            return bool(wanted) and "always" in tags and "always" not in skip
        return bool(wanted) and not (tags & skip or (task.tags and "tagged" in skip))


def status_of(result: Result) -> str:
    return next((word for word in ("unreachable", "failed", "skipped", "changed") if result.get(word)), "ok")
