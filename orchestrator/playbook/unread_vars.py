"""Refuses a playbook that depends on the group_vars or host_vars beside it.

Ansible reads those, and orch reads only the inventory's. The playbook would run with the wrong values.
"""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from orchestrator.inventory import formats
from orchestrator.inventory.ansible.tree import Tree
from orchestrator.inventory.model import Cluster
from orchestrator.playbook.model import Play, Unsupported
from orchestrator.playbook.vetting import BECOME_VARIABLES, Vetting


def refuse(plays: Iterable[Play], cluster: Cluster, vetting: Vetting, extra_vars: Collection[str]) -> None:
    """Raises InputError for the first such variable that matters. One that `-e` sets does not."""
    owners = {
        "group_vars": dict.fromkeys(["all", "ungrouped", *cluster.groups]),
        "host_vars": dict.fromkeys(node.name for node in cluster.nodes),
    }
    for folder in sorted({play.folder.resolve() for play in plays} - {_folder_already_read(cluster)}):
        for kind, names in owners.items():
            for _, variables in Tree(str(folder)).variable_files(str(folder), kind, names):
                for name, variable in variables.items():
                    if name not in extra_vars and (vetting.reads(name) or name in BECOME_VARIABLES):
                        fix = f"Set {name} in the inventory or in the play's `vars`, and take it out of this file."
                        raise Unsupported(f"setting {name} in {kind} beside the playbook", fix).at(variable.item.place)


def _folder_already_read(cluster: Cluster) -> Path | None:
    if not formats.is_ansible(cluster.source):
        return None
    folder = cluster.source if os.path.isdir(cluster.source) else os.path.dirname(cluster.source)
    return Path(folder).resolve()
