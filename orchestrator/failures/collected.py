"""A folder that `orch logs --out` has written, as evidence. Beside each node's log, it tells how the node has ended."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.failures.model import NodeEvidence

_ENDED = ("succeeded", "failed", "stopped")


def is_collection(path: Path) -> bool:
    return (path / "merged.log").is_file() and (path / "nodes").is_dir()


def with_outcomes(nodes: list[NodeEvidence], folder: Path) -> list[NodeEvidence]:
    """Return the nodes with their states and exit codes, as far as the folder's status.json has them."""
    outcomes = _outcomes(folder)
    completed = []
    for node in nodes:
        if node.name in outcomes:
            state, exit_code = outcomes[node.name]
            node = replace(node, state=state, exit_code=exit_code)
        completed.append(node)
    return completed


def _outcomes(folder: Path) -> dict[str, tuple[str, int | None]]:
    outcomes: dict[str, tuple[str, int | None]] = {}
    with suppress(OSError, ValueError, KeyError, TypeError):  # the logs alone will do
        status = json.loads((folder / "status.json").read_bytes())
        # The status is of the last attempt. After `--attempt`, the logs may be of another.
        if status["attempt"] > 1 and not (folder / f"attempt-{status['attempt'] - 1}").is_dir():
            return {}
        for node in status["nodes"]:
            if node["state"] in _ENDED and isinstance(node["exit_code"], int):
                outcomes[node["name"]] = (node["state"], node["exit_code"])
    return outcomes
