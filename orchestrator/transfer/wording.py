"""Words for the messages about files."""

from collections.abc import Sequence

_SHOWN = 3


def some(paths: Sequence[str]) -> str:
    """Names the first few paths, and counts the rest."""
    shown = ", ".join(paths[:_SHOWN])
    if len(paths) > _SHOWN:
        return f"{shown} and {len(paths) - _SHOWN} more"
    return shown
