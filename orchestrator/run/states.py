"""What the supervisors' reports mean for the run as a whole.

A State is a supervisor's report (see node/supervisor.py), to which the controller adds the node's clock `offset`,
and `unreachable` with the reason while it has no connection.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

State = dict[str, Any]
FINAL = ("succeeded", "failed", "stopped")
ACTIVE = ("arming", "armed", "running", "stopping")
ON_PURPOSE = ("down", "restart")
DOWN: dict[str, Any] = {"kind": "down", "node": None}


def unreachable(last: State, reason: str) -> State:
    return last if last["state"] in FINAL else {**last, "state": "unknown", "unreachable": reason}


def moment(state: State, key: str) -> float | None:
    """One of the state's times, on the controller's clock."""
    return float(state[key] - state.get("offset", 0.0)) if state.get(key) else None


def first_cause(states: Mapping[str, State]) -> dict[str, Any] | None:
    """Why the gang was stopped: `kind` is failed, lost, hang, signal, expired, down or restart."""
    stopped = [state for state in states.values() if state.get("cause")]
    if stopped:
        return dict(min(stopped, key=lambda state: moment(state, "stopped_at") or float("inf"))["cause"])
    return next(({"kind": "failed", "node": name} for name, s in states.items() if s["state"] == "failed"), None)


def run_state(states: Mapping[str, State]) -> str:
    kinds = {state["state"] for state in states.values()}
    cause = first_cause(states)
    if not kinds:
        return "starting"
    if kinds == {"succeeded"}:
        return "succeeded"
    if kinds.intersection(ACTIVE):
        return "stopping" if cause else "running" if any("started" in s for s in states.values()) else "starting"
    if cause and cause["kind"] not in ON_PURPOSE:
        return "failed"
    if not cause and any(state.get("lost") and not state.get("processes") for state in states.values()):
        return "failed"
    return "unknown" if "unknown" in kinds else "stopped"


def most_missed(states: Mapping[str, State], key: str = "silent") -> list[str]:
    """The nodes that the others do not hear. A node that is cut off hears nobody, so its word counts for less."""
    votes = Counter(name for state in states.values() if "unreachable" not in state for name in state.get(key, ()))
    return [name for name in states if votes[name] and votes[name] == max(votes.values())]


def trained_alone(states: Mapping[str, State]) -> bool:
    """Every node has loaded PyTorch, and none has ever talked to another."""
    return len(states) > 1 and all(state.get("torch") and not state.get("joined") for state in states.values())
