"""The shell line that gives Ansible a playbook which orch refuses, with the same inventory and flags."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.inventory import formats
from orchestrator.inventory.load import load

_EXPORT = "orch-export.yml"


def advice(playbook: Path, inventory: str | None, limit: str | None, flags: Sequence[str], needs_facts: bool) -> str:
    """Ansible reads an inventory of its own as it is: an export would lose the precedence of its groups."""
    own = None
    with suppress(InputError):  # the line's first command will say what is wrong with the inventory
        cluster = load(inventory, limit=limit)
        own = cluster.source if not needs_facts and formats.is_ansible(cluster.source) else None
        if limit and "[" in limit:  # a range, which Ansible takes for a subscript
            limit = ",".join(node.name for node in cluster.nodes)
    line = shlex.join(["ansible-playbook", "-i", own or _EXPORT, *_given("--limit", limit), *flags, str(playbook)])
    if not own:
        export = ["orch", "inventory", *_given("-i", inventory), "--export", "ansible"]
        line = f"{shlex.join(export if needs_facts else [*export, '--no-facts'])} > {_EXPORT} && {line}"
    return (
        f"`orch play` is a small subset of Ansible. This runs the playbook with Ansible, on the same nodes:\n  {line}"
    )


def _given(flag: str, value: str | None) -> list[str]:
    return [flag, value] if value else []
