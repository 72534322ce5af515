"""What a whole checkpoint of a template's framework looks like. Pure."""

from __future__ import annotations

import re
from typing import Callable, Iterable, NamedTuple

WEIGHTS = re.compile(r"(adapter_model|model|pytorch_model)([-_][\w-]+)?\.(safetensors|bin)")
_NUMBERED = re.compile(r"-\d+-of-(\d+)\.\w+$")


class Layout(NamedTuple):
    marker: str  # rank 0 writes it last
    lacks: Callable[[set[str], int], str]  # all nodes' files, the world size -> what is missing
    unneeded: str  # files that no other node has to have


def _trainer_lacks(files: set[str], world_size: int) -> str:
    weights = [name for name in files if WEIGHTS.fullmatch(name)]
    shards = [name for name in files if re.fullmatch(r"global_step\d+/.*zero_pp_rank_.*optim_states\.pt", name)]
    if "latest" in files or shards:  # DeepSpeed
        if len(shards) != world_size:
            return f"it has optimizer shards for {len(shards)} processes, and the job has {world_size}"
        return "" if "latest" in files else "DeepSpeed did not finish writing it"
    numbered = [int(found[1]) for name in weights if (found := _NUMBERED.search(name))]
    if numbered and len(numbered) < max(numbered):
        return f"it has {len(numbered)} of {max(numbered)} weight files"
    return "" if weights or any(name.endswith("/.metadata") for name in files) else "it has no weights"


def _megatron_lacks(files: set[str], world_size: int) -> str:
    if any(re.fullmatch(r"iter_\d+/\.metadata", name) for name in files):
        return ""
    return "it has no Megatron state, as when saved with --no_save_optim"


LAYOUTS = {
    "trainer": Layout("trainer_state.json", _trainer_lacks, r"rng_state.*"),
    "megatron": Layout("latest_checkpointed_iteration.txt", _megatron_lacks, r".*\.safetensors"),
}


def flaw(layout: Layout, files: set[str], promised: Iterable[str], world_size: int) -> str:
    if lost := sorted(set(promised) - files):
        return f"no node has {lost[0]}" + (f" and {len(lost) - 1} more of its shards" if lost[1:] else "")
    return layout.lacks(files, world_size)


def lacks_optimizer(files: Iterable[str]) -> bool:
    return not any(re.search(r"optim|^iter_", name) for name in files)
